"""Ollama's routes that generate and embed."""

from dataclasses import replace
from typing import Any

from django.http import HttpResponse

from requests_app.admission.calls import Call
from requests_app.api.base import ApiView, GenerationView
from requests_app.api.ollama.bodies import OllamaChatBody, OllamaEmbedBody, OllamaGenerateBody
from requests_app.api.ollama.protocols import ChatProtocol, EmbeddingProtocol, EmbedProtocol, GenerateProtocol
from requests_app.api.pooling.views import PoolingView
from requests_app.api.schemas import BOOLEAN, HELLO, INTEGER, NUMBER, OBJECT, TEXT, array, named, obj, operation
from requests_app.models.fields import compact_json

_LINES = ("application/x-ndjson",)
_COUNTS = dict.fromkeys(["total_duration", "load_duration", "prompt_eval_count"], INTEGER)
_ENDING = _COUNTS | dict.fromkeys(["prompt_eval_duration", "eval_count", "eval_duration"], INTEGER)
_ENDING |= {"done_reason": TEXT, "logprobs": array(named("Logprob"))}
_CALL = obj(id=TEXT, function=obj(index=INTEGER, name=TEXT, arguments=OBJECT))
_MESSAGE = obj({"thinking": TEXT, "tool_calls": array(_CALL)}, role=TEXT, content=TEXT)
_HEAD = {"model": TEXT, "created_at": TEXT, "done": BOOLEAN}
_BRIEF = {"stream": False, "options": {"num_predict": HELLO["max_tokens"]}}


def ollama_operation(name: str, *described: Any, **more: Any) -> operation:
    return replace(operation(f"ollama_{name}", *described, **more), error="OllamaError")


class _NothingToDo(Exception):
    """It has the reply to a call that loads a model which is loaded already."""


class _LoadingView(ApiView):
    async def read_call(self, protocol: Any) -> Call:
        call = await super().read_call(protocol)
        if not (call.requests or call.error):
            kind = protocol.stream_type if protocol.streams else "application/json"
            raise _NothingToDo(HttpResponse(f"{compact_json(protocol.idle_reply())}\n", kind))
        return call

    def handle_exception(self, error: Exception) -> Any:
        return error.args[0] if isinstance(error, _NothingToDo) else super().handle_exception(error)


@ollama_operation(
    "chat",
    "Complete a chat",
    obj(_ENDING, **_HEAD, message=_MESSAGE),
    OllamaChatBody,
    {"messages": HELLO["messages"]} | _BRIEF,
    streams=_LINES,
    admits=True,
)
class ChatView(_LoadingView, GenerationView):
    protocol = ChatProtocol


@ollama_operation(
    "generate",
    "Answer a prompt",
    obj(_ENDING | {"thinking": TEXT, "context": array(INTEGER)}, **_HEAD, response=TEXT),
    OllamaGenerateBody,
    {"prompt": "Hello"} | _BRIEF,
    streams=_LINES,
    admits=True,
)
class GenerateView(_LoadingView, GenerationView):
    protocol = GenerateProtocol


@ollama_operation(
    "embed",
    "Embed texts",
    obj(_COUNTS, model=TEXT, embeddings=array(array(NUMBER))),
    OllamaEmbedBody,
    {"input": "Hello"},
    admits=True,
)
class EmbedView(_LoadingView, PoolingView):
    protocol = EmbedProtocol


@ollama_operation(
    "embeddings", "Embed one text", obj(embedding=array(NUMBER)), OllamaEmbedBody, {"prompt": "Hello"}, admits=True
)
class EmbeddingsView(_LoadingView, PoolingView):
    protocol = EmbeddingProtocol
