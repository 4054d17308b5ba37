"""Reads Ollama's calls, and writes their replies: one JSON object, or a stream with one on each line."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
from django.utils import timezone

from requests_app.admission import catalog
from requests_app.admission.calls import Call
from requests_app.admission.requests import GenerationRequest, PoolingRequest, RequestContext
from requests_app.api import replies
from requests_app.api.event_streams import build
from requests_app.api.ollama import contexts
from requests_app.api.ollama.bodies import OllamaBody, OllamaChatBody, OllamaEmbedBody, OllamaGenerateBody, ReplyOptions
from requests_app.api.openai import shapes
from requests_app.api.pooling.views import PoolingProtocol
from requests_app.api.protocol import Json, Protocol
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs, vectors
from requests_app.lifecycle.outputs import OutputDelta, Piece
from requests_app.models import Process, Request
from requests_app.models.fields import compact_json
from requests_app.reporting.models import model_states
from requests_app.streaming.broker import ChoiceUpdate, FinalState, Subscription

_ANY_TEXT = "\0"
_NOT_LOADED = (Process.State.UNLOADED, Process.State.LOADING)


class OllamaProtocol(Protocol):
    """A call with no input only loads its model. It becomes a request only if there is a model to load."""

    endpoint: str
    _body_model: type[OllamaBody | OllamaEmbedBody]

    def __init__(self) -> None:
        self._started = time.monotonic_ns()
        self._asked_for: str | None = None
        self._load_reason: str | None = None  # "load" or "unload", for a call with no input

    @staticmethod
    def encode_error(error: Json) -> Json:
        return {"error": error["message"], "code": error["code"], "param": error["param"]}

    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        context = context.with_body(body, f"ollama-{secrets.token_hex(12)}", self.endpoint)
        self._asked_for = context.model
        return context

    def add_requests(self, call: Call, context: RequestContext) -> None:
        request = self.parse(call.context)
        if self._load_reason:
            model = catalog.resolve(call.context.model, request.task)
            catalog.require_allowed(context.caller, model.name)
            self._model, known = self._name(model.name), model_states().get(model.name)
            if self._load_reason == "unload" or model.card.forwards or not (known and known.state in _NOT_LOADED):
                return
        call.add(request)

    @abstractmethod
    def idle_reply(self) -> Json:
        """The reply to a call that has become no request."""

    def _read(self, context: RequestContext) -> Any:
        body = self._body_model.read(context.body)
        self._load_reason = ("load" if body.keep_alive else "unload") if body.only_loads else None
        return body

    def _name(self, model: str | None) -> str | None:
        """A reply names the model that answered. It has the tag if the call had."""
        return self._asked_for if self._asked_for == f"{model}{catalog.LATEST}" else model


class GeneratingProtocol(OllamaProtocol):
    stream_type = "application/x-ndjson"
    filler = b" "  # Clients refuse an empty line, and this only indents the next one.

    _is_silent = False  # The call asks for no tokens, and a chat upstream gives one all the same.
    _first_token_at: int | None = None

    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        streams = isinstance(body, dict) and body.get("stream") is not False
        transport = Request.Transport.NDJSON if streams else Request.Transport.HTTP
        return replace(super().identify(context, body), transport=transport)

    def parse(self, context: RequestContext) -> GenerationRequest:
        options = ReplyOptions.read(context.body)
        self.streams, self._has_logprobs = options.stream, options.logprobs
        body = self._read(context)
        self._is_silent = body.options.get("max_tokens") == 0
        return body.translate(context)

    def idle_reply(self) -> Json:
        self._created_at = _timestamp(timezone.now())
        return self._object(OutputDelta()) | {"done": True, "done_reason": self._load_reason}

    def begin(self, request: Request) -> list[str]:
        self._public_id, self._model = request.public_id, self._name(request.model)
        self._created_at = _timestamp(request.created_at)
        return []

    def encode(self, subscription: Subscription, updates: list[ChoiceUpdate]) -> list[str]:
        output = OutputDelta.of(self._pieces(updates))
        if not (self.around_text or self.repeats_output or self._is_silent or self._first_token_at is None):
            before, _, after = _line(self._object(OutputDelta(_ANY_TEXT))).rpartition(compact_json(_ANY_TEXT))
            self.around_text = before.encode(), after.encode()
        # Clients take a line to be either thinking or the answer.
        parts = [OutputDelta(reasoning=output.reasoning)] if output.reasoning else []
        if output.text or output.refusal or output.calls or output.logprobs:
            parts.append(replace(output, reasoning=""))
        return [_line(self._object(each)) for each in parts]

    def keep_alive(self) -> list[str]:
        return [_line(self._object(OutputDelta()))]

    def finish(self, subscription: Subscription) -> list[str]:
        final = subscription.result()
        error = self.encode_error(final.error) if final.error else {}
        return [_line(self._object(OutputDelta()) | self._ending(final) | error)]

    async def reply(self, request: Request, subscription: Subscription) -> Json:
        self.begin(request)
        pieces: list[Piece] = []
        async for updates in subscription.updates():
            for text, marks in self._pieces(updates):  # Logprobs take far more memory, so they are read back instead.
                pieces.append((text, marks and {name: marks[name] for name in marks if name != "logprobs"}))
        final = subscription.result()
        reply = await build(len(pieces), lambda: self._object(OutputDelta.of(pieces)) | self._ending(final))
        if self._has_logprobs and pieces and not final.error:
            reply["logprobs"] = partial(_stored_logprobs, request.pk)
        return reply

    @abstractmethod
    def _content(self, output: OutputDelta) -> Json: ...

    def _pieces(self, updates: list[ChoiceUpdate]) -> list[Piece]:
        pieces = [piece for update in updates for piece in update.pieces]
        if pieces and self._first_token_at is None:
            self._first_token_at = time.monotonic_ns()
        return [] if self._is_silent else pieces

    def _object(self, output: OutputDelta) -> Json:
        logprobs = {"logprobs": shapes.logprobs(output.logprobs)} if output.logprobs else {}
        return {"model": self._model, "created_at": self._created_at, **self._content(output), "done": False} | logprobs

    def _ending(self, final: FinalState) -> Json:
        """An error is not `done`, so that no client takes the output for a whole one. Durations are nanoseconds."""
        now, [reason] = time.monotonic_ns(), final.finish_reasons
        first = self._first_token_at or now
        done = {"done": True, "done_reason": self._load_reason or ("stop" if reason == "tool_calls" else reason)}
        return ({} if final.error else done) | {
            "total_duration": now - self._started,
            "load_duration": 0,
            "prompt_eval_count": final.prompt_tokens,
            "prompt_eval_duration": first - self._started,
            "eval_count": final.completion_tokens,
            "eval_duration": max(1, now - first),  # Clients divide by it.
        }


class ChatProtocol(GeneratingProtocol):
    endpoint, _body_model = Request.Endpoint.OLLAMA_CHAT, OllamaChatBody

    def _content(self, output: OutputDelta) -> Json:
        message: Json = {"role": "assistant", "content": output.text + output.refusal}
        if output.reasoning:
            message["thinking"] = output.reasoning
        if output.calls:
            message["tool_calls"] = list(map(self._call, output.calls))
        return {"message": message}

    def _call(self, call: Json) -> Json:
        function = {"index": call["index"], "name": call["name"], "arguments": shapes.parsed(call["arguments"])}
        return {"id": shapes.call_id(self._public_id, 0, call), "function": function}


class GenerateProtocol(GeneratingProtocol):
    endpoint, _body_model = Request.Endpoint.OLLAMA_GENERATE, OllamaGenerateBody

    def _read(self, context: RequestContext) -> Any:
        body = super()._read(context)
        # The reply's `context` repeats the conversation, for as long as that is short enough to keep.
        self.repeats_output = body.is_chat and not body.only_loads and len(body.prompt) < contexts.MOST_CHARACTERS
        self._turns, self._answer = body.turns if self.repeats_output else [], ""
        self.repeated_size = sum(map(len, self._turns)) // 100
        return body

    def _content(self, output: OutputDelta) -> Json:
        text = output.text + output.refusal
        if self.repeats_output and len(self._answer) < contexts.MOST_CHARACTERS:
            self._answer += text
        return {"response": text} | ({"thinking": output.reasoning} if output.reasoning else {})

    def _ending(self, final: FinalState) -> Json:
        context = self.repeats_output and not final.error and contexts.pack([*self._turns, self._answer])
        return super()._ending(final) | ({"context": context} if context else {})


class EmbedProtocol(OllamaProtocol, PoolingProtocol):
    endpoint, field, _body_model = Request.Endpoint.OLLAMA_EMBED, "embeddings", OllamaEmbedBody

    def parse(self, context: RequestContext) -> PoolingRequest:
        body = self._read(context)
        self._count = len(body.texts)
        return body.translate(context)

    def idle_reply(self) -> Json:
        return {"model": self._model, self.field: []}

    def head(self, tokens: int) -> Json:
        return {"total_duration": time.monotonic_ns() - self._started, "load_duration": 0, "prompt_eval_count": tokens}

    def whole(self, request: Request, tokens: int, meter: Meter) -> Iterator[str]:
        yield replies.opening({"model": self._name(request.model)} | self.head(tokens), self.field)
        yield from replies.joined([text] for text in self.results(request, meter))
        yield "}"

    def results(self, request: Request, meter: Meter) -> Iterator[str]:
        """Ollama's vectors have a length of 1, whatever the model gives."""
        for some in vectors.read(request, self._count):
            meter.count(6 * some.nbytes)  # so a large reply is known before it is built
            for row in some / np.maximum(np.linalg.norm(some, axis=1, keepdims=True), 1e-12):
                yield compact_json(row.tolist())


class EmbeddingProtocol(EmbedProtocol):
    """The older route, which takes one text, and gives its vector as the model does."""

    field = "embedding"

    def whole(self, request: Request, tokens: int, meter: Meter) -> Iterator[str]:
        found = next(vectors.read(request, min(1, self._count)), None)
        yield compact_json({self.field: [] if found is None else found[0].tolist()})


def _stored_logprobs(request: int, meter: Meter) -> Iterator[str]:
    [choice] = outputs.stored_choices([request])[request]
    return replies.json_list(map(shapes.logprobs, outputs.logprobs_in(outputs.each_piece(choice, False, meter))), meter)


def _timestamp(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def _line(fields: Json) -> str:
    return f"{compact_json(fields)}\n"
