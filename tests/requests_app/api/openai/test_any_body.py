"""Whatever JSON a caller sends becomes a request or an ApiError, and never another exception."""

import json
from contextlib import suppress
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from requests_app.admission.requests import RequestContext
from requests_app.api.anthropic.bodies import MessageBody
from requests_app.api.anthropic.views import MessagesProtocol
from requests_app.api.openai.bodies import ChatBody, CompletionBody
from requests_app.api.openai.choices import ChatProtocol, CompletionProtocol
from requests_app.api.openai.responses.input import ResponseBody
from requests_app.api.openai.responses.views import ResponsesProtocol
from requests_app.api.pooling.bodies import EmbeddingBody, RerankBody
from requests_app.api.pooling.views import EmbeddingProtocol, RerankProtocol
from requests_app.api.websocket.frames import WebSocketProtocol
from requests_app.core.errors import ApiError

NAMES = ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "id", "call_id", "effort"]
WORDS = ["user", "assistant", "tool", "text", "function_call", "function_call_output", "reasoning", "abort", "{}", ""]
NAMES += ["tools", "custom", "format", "input", "mode", "thinking", "tool", "source", "input_schema", "function_call"]
WORDS += ["system", "custom", "namespace", "allowed_tools", "additional_tools", "custom_tool_call", "tool_search_call"]
WORDS += ["tool_search", "thinking", "tool_use", "tool_result", "tool_addition", "document", "json_schema"]
NAMES += ["image_url", "url"]
WORDS += ["image", "image_url", "input_image", "base64", "data:,"]
SCALARS = st.sampled_from([None, True, False, 0, 1, -1, 0.5, 10**30, *WORDS])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner), max_leaves=8
)
ITEMS = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(WORDS[:3])}, optional=dict.fromkeys(NAMES[1:5], VALUES))
)
BODIES = ChatBody, CompletionBody, ResponseBody, MessageBody, EmbeddingBody, RerankBody
FIELDS = sorted({"type", "ref", "id"}.union(*(body.model_fields for body in BODIES)))
CHANGES = st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2)
ROUTES = [(ChatProtocol, "messages"), (CompletionProtocol, "prompt"), (ResponsesProtocol, "input")]
ROUTES += [(MessagesProtocol, "messages"), (EmbeddingProtocol, "input"), (RerankProtocol, "documents")]


@settings(settings.get_profile("seeded"), max_examples=150)
@given(st.sampled_from(ROUTES), ITEMS | VALUES, CHANGES)
def test_any_body(route, content, changes):
    protocol, field = route
    changes.pop("previous_response_id", None)  # it would read the database
    body = {field: content} | ({"max_tokens": 1} if protocol is MessagesProtocol else {}) | changes
    with mock.patch("requests_app.admission.catalog.resolve", side_effect=ApiError("model_not_found", "None.")):
        call = protocol().read_call(RequestContext(None), lambda: body, "a key")
    assert len(call.requests) == (0 if call.error else 1)


@settings(settings.get_profile("seeded"), max_examples=60)
@given(ITEMS, CHANGES)
def test_any_frame(messages, changes):
    text = json.dumps({"type": "generate", "messages": messages} | changes)
    call = (protocol := WebSocketProtocol(text)).read_generate(RequestContext(None))
    assert len(call.requests) == (0 if call.error else 1)
    if call.error:
        assert json.loads(*protocol.refusal(call.error))["ref"] == changes.get("ref")
    with suppress(ApiError):
        WebSocketProtocol(text).read_abort()
