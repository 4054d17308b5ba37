"""Anthropic's Messages API, through the `anthropic` client."""

import itertools
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from benchmarks import fake
from benchmarks.services import until
from requests_app.admission.tools import ToolSet
from requests_app.api.anthropic.conversation import read_messages, read_system
from tests.harness.schemas import CITY
from tests.harness.site import FAKE_MODEL, HELLO, events, unique
from tests.harness.templates import qwen_call

pytestmark = pytest.mark.qwen_template
PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": CITY}


def asking(*replies, **more):
    return {
        "model": FAKE_MODEL,
        "max_tokens": 9999,
        "messages": [{"role": "user", "content": fake.script(*replies)}],
    } | more


@pytest.fixture
def client(site):
    with anthropic.Anthropic(base_url=site.url, api_key=site.ana.key, _strict_response_validation=True) as client:
        yield client


@pytest.mark.both_databases
def test_a_tool_loop_with_thinking_is_the_same_streamed_and_comes_from_the_cache(site, client):
    calls = qwen_call("weather", city="Paris") + qwen_call("weather", city="Zürich")
    asked = asking(
        f"Hm.</think>I will look.{calls}", "So.</think>Sunny.", tools=[WEATHER], thinking={"type": "adaptive"}
    )
    asked |= {"system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]}
    first = client.messages.create(**asked, metadata={"user_id": "visitor"})
    with client.messages.stream(**asked) as stream:
        kinds = [event.type for event in stream if event.type.startswith(("message", "content"))]
        streamed = stream.get_final_message()
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        "message_start",
        *block * 4,
        "message_delta",
        "message_stop",
    ]
    for message in first, streamed:
        thinking, text, *uses = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "I will look.", "tool_use")
        assert ([use.input["city"] for use in uses], thinking.signature) == (["Paris", "Zürich"], message.id)

    record = site.ana.record(first.id)
    assert (record["endpoint"], record["end_user"], first._request_id) == ("messages", "visitor", first.id)
    assert (record["prompt_tokens"], record["completion_tokens"]) == (
        first.usage.input_tokens + first.usage.cache_read_input_tokens,
        first.usage.output_tokens,
    )
    counted = client.messages.count_tokens(**{name: asked[name] for name in asked.keys() - {"max_tokens"}})
    assert counted.input_tokens == record["prompt_tokens"]

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Sun"} for use in first.content[2:]]
    asked["messages"] += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    with client.messages.stream(**asked) as stream:
        second = stream.get_final_message()
    assert (second.content[1].text, second.stop_reason) == ("Sunny.", "end_turn")
    assert second.usage.cache_read_input_tokens > record["prompt_tokens"] - 16
    assert (
        second.usage.input_tokens + second.usage.cache_read_input_tokens == site.ana.record(second.id)["prompt_tokens"]
    )


def test_each_way_to_end_has_its_stop_reason(client):
    asked = asking("One, two, three.", stop_sequences=["four", " thr"])
    with client.messages.stream(**asked) as stream:
        for message in stream.get_final_message(), client.messages.create(**asked):
            assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
                "One, two,",
                "stop_sequence",
                " thr",
            )
    assert client.messages.create(**asked | {"max_tokens": 2}).stop_reason == "max_tokens"


def test_a_last_assistant_turn_is_continued(client):
    asked = asking(" four")
    asked["messages"].append({"role": "assistant", "content": "one, two, three,"})
    assert [block.text for block in client.messages.create(**asked).content] == [" four"]


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


def test_a_forced_tool_a_strict_tool_and_a_format_are_held_and_a_hosted_tool_is_left_out(site, client):
    tools = [WEATHER | {"strict": True}, {"type": "web_search_20250305", "name": "web_search"}]
    single = {"disable_parallel_tool_use": True}
    for choice in {"type": "any"} | single, {"type": "tool", "name": "weather"}, {"type": "auto"} | single:
        message = client.messages.create(**asking(qwen_call("weather", city="Oz"), tools=tools, tool_choice=choice))
        assert [use.input["city"] in ("Paris", "Zürich") for use in message.content] == [True]
    assert site.ana.record(message.id)["omitted_tools"] == ["web_search_20250305"]
    assert isinstance(client.messages.parse(**asking("No."), output_format=Place).parsed_output, Place)
    assert [model.display_name for model in client.models.list()] == [FAKE_MODEL]


def test_a_queued_stream_gets_pings_and_leaving_aborts_it(site, fill_engine):
    fill_engine()
    with site.ana.stream("POST", f"{PATH}?beta=true", json=asking(None, stream=True)) as response:
        start, *pings = itertools.islice(stream := events(response), 3)  # Dropping the stream would close it.
        assert (pings, site.ana.record(start["message"]["id"])["status"]) == ([{"type": "ping"}] * 2, "queued")
        stream.close()
    assert site.ana.ended(start["message"]["id"])["abort_reason"] == "disconnect"


@pytest.mark.both_databases
def test_a_session_is_found_and_aborted_and_someone_elses_abort_is_an_error(site, client, meanwhile):
    session, texts = unique(), []
    asked = asking(None, extra_headers={"X-Claude-Code-Session-Id": session})

    def read():
        with client.messages.stream(**asked) as stream:
            texts.extend(stream.text_stream)

    other, calls = site.ana.start_endless(), [meanwhile(read), meanwhile(client.messages.create, **asked)]
    until(lambda: sum(row["completion_tokens"] > 0 for row in site.operator.rows(session=session)) == 2)
    assert site.ben.abort(session=session)["aborted"] == site.ben.rows(session=session) == []
    assert len(site.operator.abort(session=session)["aborted"]) == 2
    for call in calls:
        with pytest.raises(anthropic.APIStatusError, match="aborted by an operator") as raised:
            call.result()
        assert (raised.value.body["type"], raised.value.body["error"]["code"]) == ("error", "request_aborted")
    [streamed] = (row for row in site.ana.rows(session=session) if row["transport"] == "sse")
    assert "".join(texts) == site.ana.record(streamed["id"])["choices"][0]["text"] != ""
    assert (len(site.ana.rows(session=session)), site.ana.record(other)["status"]) == (2, "running")


def test_the_owners_abort_ends_the_message(site):
    with anthropic.Anthropic(base_url=site.url, auth_token=site.ana.key).messages.stream(**asking(None)) as stream:
        next(stream.text_stream)
        [stopped] = site.ana.abort(stream.current_message_snapshot.id)["aborted"]
        message = stream.get_final_message()
    assert (message.stop_reason, message.usage.output_tokens) == ("abort", stopped["output_token_count"])


@pytest.mark.slow
def test_a_stream_whose_engine_is_killed_loses_nothing(site, client):
    words = " one two" * 150
    asked = asking(f"Hm.</think>Well{words}{qwen_call('weather', city='Paris')}", thinking={"type": "adaptive"})
    with client.messages.stream(**asked, tools=[WEATHER | {"strict": True}]) as stream:
        next(stream.text_stream)
        site.child("engine").kill()
        message = stream.get_final_message()
    assert (message.content[1].text, message.content[2].input) == (f"Well{words}", {"city": "Paris"})
    undisturbed = client.messages.create(**asked, tools=[WEATHER])
    assert message.usage.output_tokens_details == undisturbed.usage.output_tokens_details
    assert site.ana.record(message.id)["attempts"] == 2


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "messages[0].content[0].tool_use_id"),
        ({"system": 3}, "system"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice"),
        ({"thinking": {"type": "much"}}, "thinking.type"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "text"}}}}, "output_config.format"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_a_400_that_names_it_and_is_recorded(qwen_site, fields, param):
    reply = qwen_site.ana.post(PATH, json={"max_tokens": 5, "messages": HELLO} | fields)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    error = reply.json()["error"]
    assert (error["type"], f"`{param}`" in error["message"]) == ("invalid_request_error", True), error
    assert qwen_site.ana.record(reply.headers["Request-Id"])["status"] == "rejected"


def test_other_errors_have_anthropics_shape_too(site):
    site.operator.pause(user="ben")
    body = {"max_tokens": 5, "messages": HELLO}
    replies = {
        "authentication_error": site.ana.post(PATH, json=body, headers={"Authorization": "Bearer wrong"}),
        "not_found_error": site.ana.post(f"{PATH}/batches", json=body),
        "request_too_large": site.ana.post(PATH, content=b" " * (2**24 + 1)),
        "overloaded_error": site.ben.post(PATH, json=body),
        "invalid_request_error": site.ana.post(PATH, json=body | {"system": "word " * 2**18}),
    }
    for kind, reply in replies.items():
        assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", kind)
    assert reply.json()["error"]["message"].startswith("prompt is too long")


def test_blocks_become_turns_in_their_order_and_the_billing_header_is_left_out():
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b"}
    assert read_system([header, {"type": "text", "text": "Be brief."}]) == [{"role": "system", "content": "Be brief."}]
    assert read_system(f"{header['text']}\nBe brief.") == read_system("Be brief.")
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    failure = {
        "type": "tool_result",
        "tool_use_id": "1",
        "is_error": True,
        "content": [{"type": "text", "text": "No."}],
    }
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}}
    sent = [
        {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
        {"role": "user", "content": [document]},
        {"role": "user", "content": [failure, {"type": "text", "text": "Why?"}]},
        {"role": "system", "content": [addition]},
    ]
    assert read_messages(sent, tools := ToolSet()) == [
        {"role": "tool", "tool_call_id": "1", "content": "Error: No."},
        {"role": "user", "content": "Notes\n\nBuy milk.\n\nWhy?"},
        {"role": "system", "content": "The tool weather is now available."},
    ]
    assert list(tools.by_name) == ["weather"]


def test_a_history_with_anthropics_own_tools_becomes_ordinary_calls(client):
    call = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "sea"}}
    found = {"type": "web_search_result", "title": "Sea", "url": "https://example.org", "encrypted_content": "x" * 99}
    result = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]}
    turn = [call, result, {"type": "text", "text": "It is wet."}, call | {"id": "paused"}]
    history = [*HELLO, {"role": "assistant", "content": turn}]
    _, asked, answer, said = read_messages(history, ToolSet())
    assert (asked["tool_calls"][0]["function"]["name"], said) == (
        "web_search",
        {"role": "assistant", "content": "It is wet."},
    )
    assert (answer["tool_call_id"], "Sea" in answer["content"], "xxx" in answer["content"]) == ("s", True, False)
    reply = client.messages.create(**asking("Yes.") | {"messages": history + asking("Yes.")["messages"]})
    assert reply.content[0].text == "Yes."


def test_max_tokens_of_0_warms_the_cache(client):
    asked = asking("Hello", system=f"{unique()} " * 10)
    warm = client.messages.create(**asked | {"max_tokens": 0})
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    assert client.messages.create(**asked).usage.cache_read_input_tokens > warm.usage.input_tokens // 2
