"""What Reins does not read of a chat upstream's reply reaches the caller, and goes back in the next turn."""

import json

import pytest

from requests_app.api import opaque
from tests.harness import batches
from tests.harness.scripted_upstream import deltas, end_chat
from tests.harness.site import HELLO

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
SIGNED = {"google": {"thought_signature": "c2ln+/=="}}
BLOCK = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
SECRET = {"type": "reasoning.encrypted", "data": "c2VjcmV0", "id": "theirs", "index": 1}
DETAILS = [BLOCK | {"text": "Hm, hm, hm.", "signature": "sig"}, SECRET]
CITED = {"url": "https://example.com/a", "title": "A", "start_index": 0, "end_index": 5}
ANNOTATIONS = [{"type": "url_citation", "url_citation": CITED}]
CALL = {"index": 0, "id": "theirs", "function": {"name": "weather", "arguments": "{}"}, "extra_content": SIGNED}

THINKING = [{"reasoning": each, "reasoning_details": [BLOCK | {"text": each}]} for each in ("Hm,", " hm,", " hm.")]
CALLING = deltas(*THINKING, {"reasoning_details": [BLOCK | {"signature": "sig"}]}, "Wait.", {"tool_calls": [CALL]})
CALLING += [*deltas({"reasoning_details": [SECRET]}), *end_chat("tool_calls")]
CITING = [*deltas("Hello", {"annotations": ANNOTATIONS, "new": "field"})]
CITING += [{"choices": [{"delta": {}, "verdict": "safe"}], "citations": ["a"], "service_tier": "flex"}, *end_chat()]
REFUSING = [*deltas({"refusal": "I will"}, {"refusal": " not."}), *end_chat()]

both_ways = pytest.mark.parametrize("streams", [False, True])


def chat(client, streams, **body):
    if not streams:
        return client.openai().chat.completions.create(model="large", **body)
    with client.openai().chat.completions.stream(model="large", **body) as stream:
        return stream.get_final_completion()


def respond(client, streams, **body):
    if not streams:
        return client.openai().responses.create(model="large", **body)
    with client.openai().responses.stream(model="large", **body) as stream:
        return stream.get_final_response()


def message(claude, streams, **body):
    if not streams:
        return claude.create(model="large", max_tokens=99, **body)
    with claude.stream(model="large", max_tokens=99, **body) as stream:
        return stream.get_final_message()


def assert_came_back(body, details=DETAILS):
    _, turn, result = body["messages"]
    function = {"name": "weather", "arguments": "{}"}
    assert turn.pop("tool_calls") == [
        {"id": "theirs", "type": "function", "function": function, "extra_content": SIGNED}
    ]
    assert (turn.pop("reasoning_details", None), result["tool_call_id"]) == (details, "theirs")
    assert turn["content"] == "Wait." and turn.keys() <= {"role", "content", "reasoning_content", "reasoning"}


@both_ways
def test_a_chats_second_turn_has_the_signatures_of_the_first(ana, upstream, streams):
    upstream.answer(lambda body: CALLING)
    tools = [{"type": "function", "function": FUNCTION}]
    said = chat(ana, streams, messages=HELLO, tools=tools).choices[0].message
    [call] = said.tool_calls
    assert (call.extra_content, said.reasoning_details) == (SIGNED, DETAILS)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Cold."}
    chat(ana, streams, messages=[*HELLO, said.model_dump(), result], tools=tools)
    assert_came_back(upstream.bodies[1])

    bare = {"id": call.id, "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    chat(ana, streams, messages=[*HELLO, {"role": "assistant", "content": "Wait.", "tool_calls": [bare]}, result])
    assert_came_back(upstream.bodies[2], details=None)


@both_ways
def test_a_messages_second_turn_has_them(claude, upstream, streams):
    upstream.answer(lambda body: CALLING)
    said = message(claude, streams, messages=HELLO, tools=[{"name": "weather", "input_schema": SCHEMA}]).content
    assert [block.type for block in said] == ["thinking", "text", "redacted_thinking", "tool_use"]
    result = {"type": "tool_result", "tool_use_id": said[-1].id, "content": "Cold."}
    message(
        claude,
        streams,
        messages=[*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": [result]}],
    )
    assert_came_back(upstream.bodies[1])


@pytest.mark.both_databases
@both_ways
@pytest.mark.parametrize("way", ["items", "references", "previous", "conversation"])
def test_a_responses_second_turn_has_them(ana, upstream, streams, way):
    upstream.answer(lambda body: CALLING)
    more = {"conversation": ana.openai().conversations.create().id} if way == "conversation" else {}
    first = respond(ana, streams, input=HELLO, tools=[{"type": "function", **FUNCTION}], store=way != "items", **more)
    before = {"items": [*HELLO, *first.output], "references": [*HELLO, *({"id": item.id} for item in first.output)]}
    more |= {"previous_response_id": first.id} if way == "previous" else {}
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Cold."}
    second = respond(ana, streams, input=[*before.get(way, []), result], **more)
    assert_came_back(upstream.bodies[1])
    if way == "previous":  # Now the first turn comes from a stored transcript.
        respond(ana, streams, input="And?", previous_response_id=second.id)
        assert_came_back({"messages": upstream.bodies[2]["messages"][:3]})


@both_ways
def test_citations_and_unknown_fields_reach_the_caller_and_return(ana, claude, upstream, streams):
    upstream.answer(lambda body: CITING)
    reply = chat(ana, streams, messages=HELLO)
    said = reply.choices[0].message
    assert ([each.to_dict() for each in said.annotations], said.new) == (ANNOTATIONS, "field")
    if streams:  # The client's helper keeps only the message.
        *_, reply = ana.openai().chat.completions.create(model="large", messages=HELLO, stream=True)
    assert (reply.choices[0].verdict, reply.citations, reply.service_tier) == ("safe", ["a"], "flex")
    response = respond(ana, streams, input=HELLO)
    assert response.output[0].content[0].annotations[0].to_dict() == CITED | {"type": "url_citation"}
    assert (response.output_text, response.citations, response.service_tier) == ("Hello", ["a"], "flex")
    content = message(claude, streams, messages=HELLO).content
    assert (content[0].text, content[0].citations[0].url) == ("Hello", CITED["url"])

    chat(ana, streams, messages=[*HELLO, said.model_dump(), *HELLO])
    respond(ana, streams, input=[*HELLO, *response.output, *HELLO])
    message(claude, streams, messages=[*HELLO, {"role": "assistant", "content": content}, *HELLO])
    turn = {"role": "assistant", "content": "Hello", "annotations": ANNOTATIONS, "new": "field"}
    assert [body["messages"] for body in upstream.bodies[-3:]] == [[*HELLO, turn, *HELLO]] * 3


@both_ways
def test_a_refusal_is_an_answer_even_under_a_schema(ana, claude, upstream, streams):
    upstream.answer(lambda body: REFUSING)
    named = {"name": "place", "schema": SCHEMA}
    reply = chat(ana, streams, messages=HELLO, response_format={"type": "json_schema", "json_schema": named})
    assert (reply.choices[0].message.refusal, reply.choices[0].message.content or None) == ("I will not.", None)
    assert ana.record(reply.id)["choices"][0]["refusal"] == "I will not."
    response = respond(ana, streams, input="Hi", text={"format": {"type": "json_schema", **named}})
    assert (response.status, response.output[0].content[0].refusal) == ("completed", "I will not.")
    said = message(claude, streams, messages=HELLO, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert (said.stop_reason, said.content[0].text) == ("refusal", "I will not.")


def test_the_record_the_websocket_and_a_batch_have_the_parts_until_they_are_erased(gateway, ana, upstream):
    upstream.answer(lambda body: CITING[:-3] + CALLING)
    with ana.websocket() as socket:
        socket.expect("done", id=(request_id := socket.generate(messages=HELLO)))
        frames = socket.deltas(request_id)
    [choice] = ana.record(request_id)["choices"]
    assert choice["extra"]["message"] == {"annotations": ANNOTATIONS, "new": "field", "reasoning_details": DETAILS}
    assert opaque.of_message([frame.get("extra", {}) for frame in frames]) == choice["extra"]["message"]
    assert (frames[-1]["tool_calls"], choice["tool_calls"][0]["extra_content"]) == (choice["tool_calls"], SIGNED)

    _, output, _ = batches.results(ana, batches.start(ana, [{"messages": HELLO}], "/v1/chat/completions"))
    reply = output["line-0"]["response"]["body"]
    assert (reply["citations"], reply["choices"][0]["message"]["reasoning_details"]) == (["a"], DETAILS)

    assert gateway.operator.post("/api/erase/", json={"req_ids": [request_id]}).status_code == 200
    assert SECRET["data"] not in json.dumps(gateway.operator.record(request_id))


def test_another_providers_signatures_are_passed_on_and_a_damaged_one_is_refused(ana, upstream):
    def send(signature):
        turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": signature}]}
        return ana.post("/v1/messages", json={"messages": [*HELLO, turn, *HELLO], "max_tokens": 9})

    assert send("ErUB").status_code == 200
    assert upstream.bodies[0]["messages"][1]["reasoning_details"][0]["signature"] == "ErUB"
    assert send(opaque.pack({"a": "long enough"})[:-4]).json()["error"]["param"] == "messages[1].content[0].signature"
    hidden = {"content_parts": [{"type": "image_url", "image_url": {"url": upstream.url}}]}
    assert (send(opaque.pack(hidden)).status_code, len(upstream.bodies)) == (400, 1)


def test_fragments_are_joined_but_labels_and_finished_blocks_are_not():
    parts = [BLOCK | {"text": "a"}, BLOCK | {"text": "a", "signature": "s"}, BLOCK | {"text": "b"}, SECRET, SECRET]
    whole = [BLOCK | {"text": "aa", "signature": "s"}, BLOCK | {"text": "b"}, SECRET, SECRET]
    assert opaque.merged({"list": [part], "label": "x", "n": 1} for part in parts) == {
        "list": whole,
        "label": "x",
        "n": 1,
    }
