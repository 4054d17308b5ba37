"""The events that the protocols make of several pieces at once."""

import json
from types import SimpleNamespace

import pytest
from django.utils import timezone
from hypothesis import example, given
from hypothesis import strategies as st

from requests_app.admission.requests import RequestContext
from requests_app.api.anthropic.views import MessagesProtocol
from requests_app.api.openai.choices import ChatProtocol, CompletionProtocol
from requests_app.streaming.subscription import ChoiceUpdate, Subscription

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def begun(protocol, body):
    protocol.parse(RequestContext(None, body=body | {"stream": True}))
    fields = {"public_id": "id", "model": "\0", "weights": "w", "choice_count": 1, "prompt_tokens": 1}
    protocol.begin(SimpleNamespace(created_at=timezone.now(), **fields))
    return lambda pieces: protocol.encode(Subscription("id", [0]), [ChoiceUpdate(0, pieces, len(pieces), None)])


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        (ChatProtocol, CHAT | {"stream_options": {"include_usage": True}}),
        (CompletionProtocol, {"prompt": "Hi", "logprobs": 1, "return_token_ids": True}),
    ],
)
@given(texts=st.lists(st.text(st.characters()), max_size=3))
@example(texts=["\0"])
def test_plain_text_gets_the_same_event_by_the_short_way_as_by_the_general_one(protocol, body, texts):
    encode = begun(protocol(), body)
    assert encode([(text, None) for text in texts]) == encode([(text, {"reasoning": ""}) for text in texts])


def test_a_message_has_one_event_for_each_run_of_plain_text():
    encode = begun(MessagesProtocol(), CHAT | {"model": "m", "max_tokens": 9})
    frames = encode([("a", None), ("b", None), ("", {"reasoning": "c"}), ("d", None), ("e", None)])
    deltas = [json.loads(frame.partition("data: ")[2]).get("delta", {}) for frame in frames]
    assert [text for delta in deltas if (text := delta.get("text") or delta.get("thinking"))] == ["ab", "c", "de"]
