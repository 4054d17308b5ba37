"""What callers can ask about a model: OpenAI's /v1/models, and vLLM's /tokenize, /detokenize and /tokenizer_info."""

from typing import Annotated, Any

from django.http import HttpResponse, HttpResponseBase
from django.utils import timezone
from pydantic import Field
from rest_framework.response import Response

from inference.interface.card import UNKNOWN_LENGTH
from requests_app.admission import catalog
from requests_app.admission.counting import chat_tokens
from requests_app.admission.prepare import prompt_errors
from requests_app.admission.requests import Chat
from requests_app.admission.tools import ToolSet
from requests_app.api.base import ApiView
from requests_app.api.openai.bodies import EndingFields, OpenAIBody, TemplateVariables, template_variables
from requests_app.api.openai.messages import Messages
from requests_app.api.openai.tools import Tools
from requests_app.api.schemas import INTEGER, TEXT, array, literal, named, nullable, obj, operation
from requests_app.api.validation import Body, Length, ShortText
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text, limits
from requests_app.core.errors import ApiError, invalid
from requests_app.reporting.models import model_states

ANTHROPIC = "Anthropic-Version"  # Its clients send this header, and expect other fields in a model.
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")


class TokenizeBody(EndingFields, OpenAIBody):
    harmless = OpenAIBody.harmless | {"with_pieces": [False], "parse_special": [True]}

    model: ShortText = ""
    prompt: Annotated[str, Length(limits.TOKENIZED_LENGTH)] | None = None
    content: Annotated[str, Length(limits.TOKENIZED_LENGTH)] | None = None  # This and the next are llama.cpp's.
    add_special: bool = False
    add_special_tokens: bool | None = None
    messages: Messages = None
    tools: Tools = Field(default_factory=ToolSet)
    chat_template_kwargs: TemplateVariables = {}
    reasoning_effort: ShortText = ""


class DetokenizeBody(Body):
    model: ShortText = ""
    tokens: list[int] = Field(max_length=limits.TOKENIZED_LENGTH, fail_fast=True)


class ModelsView(ApiView):
    @operation("list_models", "List the models", obj(object=literal("list"), data=array(named("Model"))))
    def get(self, request: Any) -> Response:
        models = describe_models(request, self.caller)
        ends = {"first_id": models[0]["id"], "last_id": models[-1]["id"]} if models else {}
        paging = {"has_more": False, **ends} if ANTHROPIC in request.headers else {}
        return Response({"object": "list", "data": models} | paging)


class ModelView(ApiView):
    @operation("read_model", "Describe a model", named("Model"))
    def get(self, request: Any, name: str) -> Response:
        if found := next((entry for entry in describe_models(request, self.caller) if entry["id"] == name), None):
            return Response(found)
        _resolve(self.caller, name)  # It raises with the cause, unless the model has appeared meanwhile.
        raise ApiError("model_unavailable", f"{name} has only just started. Try again.", "model")


class TokenizeView(ApiView):
    ends_with_client = True

    @operation(
        "tokenize",
        "Tokenize a text or a chat",
        obj(count=INTEGER, max_model_len=INTEGER, tokens=array(INTEGER)),
        TokenizeBody,
        {"prompt": "Hello"},
    )
    def post(self, request: Any) -> HttpResponseBase:
        body = TokenizeBody.read(sent := self.read_body())
        text = body.content if body.prompt is None else body.prompt
        if (text is None) == (body.messages is None):
            raise ApiError("missing_field", "Send either `prompt` or `messages`.", "prompt")
        encoder, text = _resolve(self.caller, body.model).encoder, text or ""
        usually = body.add_special or body.prompt is not None
        is_special = usually if body.add_special_tokens is None else body.add_special_tokens
        if body.messages:
            variables = template_variables(body.reasoning_effort, body.chat_template_kwargs)
            chat = Chat(body.messages, variables, ending=body.ending(sent["messages"][-1]))
            tokens = chat_tokens(
                chat, body.tools.for_template, encoder, self.caller, limits.TOKENIZED_LENGTH, is_special
            )
        else:
            tokens = encoder.tokens(text, is_special, is_prompt=False)
        return _reply({"count": len(tokens), "max_model_len": encoder.card.max_length, "tokens": tokens})


class DetokenizeView(ApiView):
    ends_with_client = True

    @operation("detokenize", "Decode token ids", obj(prompt=TEXT), DetokenizeBody, {"tokens": [100, 200]})
    def post(self, request: Any) -> HttpResponseBase:
        body = DetokenizeBody.read(self.read_body())
        encoder = _resolve(self.caller, body.model).encoder
        with prompt_errors("tokens"):
            encoder.check_tokens(body.tokens)
        length = 0
        for some in database.in_batches(body.tokens):
            if (length := length + len(encoder.decode(list(some)))) > limits.DETOKENIZED_LENGTH:
                raise invalid("tokens", f"may stand for at most {limits.DETOKENIZED_LENGTH} characters")
        return _reply({"prompt": encoder.decode(body.tokens)})


class TokenizerInfoView(ApiView):
    @operation(
        "tokenizer_info",
        "Give the special tokens and the chat template",
        obj(**dict.fromkeys([*SPECIAL_TOKENS, "chat_template"], nullable(TEXT))),
        query={"model": TEXT},
    )
    def get(self, request: Any) -> Response:
        card = _resolve(self.caller, request.query_params.get("model")).encoder.card
        special = {name: card.special_tokens.get(name) for name in SPECIAL_TOKENS}
        return Response(special | {"chat_template": card.chat_template})


def _reply(content: dict[str, Any]) -> HttpResponseBase:
    return HttpResponse(json_text.dumps(content), "application/json")


def _resolve(caller: Caller, name: str | None) -> catalog.ServedModel:
    model = catalog.resolve(name or None)
    catalog.require_allowed(caller, model.name)
    return model


def describe_models(request: Any, caller: Caller) -> list[dict[str, Any]]:
    """An entry for each model and adapter, and then one for each alias. One that has never loaded has no card."""
    served, entries, aliases = {model.name: model for model in catalog.served()}, [], []
    states = model_states()
    states |= {name: states[each.base]._replace(aliases=None) for name, each in served.items() if each.base in states}
    for name, own in states.items():
        if not catalog.is_allowed(caller, name):
            continue
        model = served.get(name)
        if not model and (own.aliases is None or own.state == "stopped"):
            continue
        length = model.card.max_length if model and model.card.max_length != UNKNOWN_LENGTH else None
        created_at = model.created_at if model else timezone.now()
        entry = {"id": name, "object": "model", "created": int(created_at.timestamp()), "owned_by": "reins"}
        entry |= {"max_model_len": length, "root": name, "state": own.state, "tasks": model.card.tasks if model else []}
        entry |= {"parent": model.base} if model and model.base else {}
        entry |= {"error": own.error} if own.error and caller.can("view_engine") else {}
        if ANTHROPIC in request.headers:
            entry |= {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}
            entry["max_input_tokens"] = length
        entries.append(entry)
        aliases += [entry | {"id": alias} for alias in own.aliases or ()]
    return entries + aliases
