"""/tokenize, /detokenize and /tokenizer_info, in vLLM's form."""

from typing import Any

from rest_framework.response import Response

from inference.text.template import render_chat
from requests_app.admission import catalog
from requests_app.admission.bodies import TemplateVariables
from requests_app.admission.drafts import about
from requests_app.admission.fields import Boolean, StrictSerializer, Text, TokenIds
from requests_app.admission.messages import Messages
from requests_app.admission.tools import Tools
from requests_app.admission.unsupported import refuse_unsupported
from requests_app.api.base import ApiView
from requests_app.core import limits
from requests_app.core.errors import ApiError, too_long


class TokenizeBody(StrictSerializer):
    model = Text(limits.NAME_LENGTH)
    prompt = Text(limits.TOKENIZED_LENGTH)
    add_special_tokens = Boolean()
    messages = Messages()
    tools = Tools()
    chat_template_kwargs = TemplateVariables()


class DetokenizeBody(StrictSerializer):
    model = Text(limits.NAME_LENGTH)
    tokens = TokenIds(limits.TOKENIZED_LENGTH, required=True)


class TokenizeView(ApiView):
    def post(self, request: Any) -> Response:
        asked = TokenizeBody.read(body := self.read_body())
        refuse_unsupported(body, TokenizeBody)
        if ("prompt" in asked) == ("messages" in asked):
            raise ApiError("missing_field", "Send either `prompt` or `messages`.", "prompt")
        encoder, text = catalog.resolve(asked.get("model") or None).encoder, asked.get("prompt", "")
        if "messages" in asked:
            with about("messages"):
                variables, tools = asked.get("chat_template_kwargs", {}), asked.get("tools", [])
                text = render_chat(encoder.card, asked["messages"], variables, tools)
            if len(text) > limits.TOKENIZED_LENGTH:
                raise too_long("messages", text, limits.TOKENIZED_LENGTH)
        tokens = encoder.tokens(text, asked.get("add_special_tokens", "prompt" in asked), is_prompt=False)
        return Response({"count": len(tokens), "max_model_len": encoder.card.max_length, "tokens": tokens})


class DetokenizeView(ApiView):
    def post(self, request: Any) -> Response:
        asked = DetokenizeBody.read(self.read_body())
        encoder = catalog.resolve(asked.get("model") or None).encoder
        with about("tokens"):
            encoder.check_tokens(asked["tokens"])
        return Response({"prompt": encoder.decode(asked["tokens"])})


class TokenizerInfoView(ApiView):
    def get(self, request: Any) -> Response:
        card = catalog.resolve(request.query_params.get("model") or None).encoder.card
        special = {name: card.special_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token")}
        return Response(special | {"chat_template": card.chat_template})
