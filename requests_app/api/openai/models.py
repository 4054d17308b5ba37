"""What callers can ask about a model: OpenAI's /v1/models, and vLLM's /tokenize, /detokenize and /tokenizer_info."""

from typing import Annotated, Any

from django.http import HttpResponse, HttpResponseBase
from pydantic import Field
from rest_framework.response import Response

from requests_app.admission import catalog
from requests_app.admission.prepare import prompt_errors
from requests_app.api.base import ApiView
from requests_app.api.openai.bodies import OpenAIBody, TemplateVariables, template_variables
from requests_app.api.openai.messages import Messages
from requests_app.api.openai.tools import Tools
from requests_app.api.schemas import INTEGER, TEXT, array, literal, named, nullable, obj, operation
from requests_app.api.validation import Body, Length, ShortText
from requests_app.core import database, json_text, limits
from requests_app.core.errors import ApiError, invalid, too_long

SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")


class TokenizeBody(OpenAIBody):
    model: ShortText = ""
    prompt: Annotated[str, Length(limits.TOKENIZED_LENGTH)] | None = None
    add_special_tokens: bool | None = None
    messages: Messages = None
    tools: Tools = []
    chat_template_kwargs: TemplateVariables = {}
    reasoning_effort: ShortText = ""


class DetokenizeBody(Body):
    model: ShortText = ""
    tokens: list[int] = Field(max_length=limits.TOKENIZED_LENGTH, fail_fast=True)


class ModelsView(ApiView):
    @operation("list_models", "List the models", obj(object=literal("list"), data=array(named("Model"))))
    def get(self, request: Any) -> Response:
        return Response({"object": "list", "data": [_describe(model) for model in catalog.served()]})


class ModelView(ApiView):
    @operation("read_model", "Describe a model", named("Model"))
    def get(self, request: Any, name: str) -> Response:
        return Response(_describe(catalog.resolve(name)))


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
        body = TokenizeBody.read(self.read_body())
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("missing_field", "Send either `prompt` or `messages`.", "prompt")
        encoder, text = catalog.resolve(body.model or None).encoder, body.prompt or ""
        if body.messages:
            with prompt_errors("messages"):
                variables = template_variables(body.reasoning_effort, body.chat_template_kwargs)
                text = encoder.render(body.messages, variables, body.tools)
            if len(text) > limits.TOKENIZED_LENGTH:
                raise too_long("messages", text, limits.TOKENIZED_LENGTH)
        add_special_tokens = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        tokens = encoder.tokens(text, add_special_tokens, is_prompt=False)
        return _reply({"count": len(tokens), "max_model_len": encoder.card.max_length, "tokens": tokens})


class DetokenizeView(ApiView):
    ends_with_client = True

    @operation("detokenize", "Decode token ids", obj(prompt=TEXT), DetokenizeBody)
    def post(self, request: Any) -> HttpResponseBase:
        body = DetokenizeBody.read(self.read_body())
        encoder = catalog.resolve(body.model or None).encoder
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
        card = catalog.resolve(request.query_params.get("model") or None).encoder.card
        special = {name: card.special_tokens.get(name) for name in SPECIAL_TOKENS}
        return Response(special | {"chat_template": card.chat_template})


def _reply(content: dict[str, Any]) -> HttpResponseBase:
    return HttpResponse(json_text.dumps(content), "application/json")


def _describe(model: catalog.ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.created_at.timestamp()),
        "owned_by": "reins",
        "max_model_len": model.encoder.card.max_length,
    }
