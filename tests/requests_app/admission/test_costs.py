"""Calls whose fields are each within their limits, and which cost too much as a whole."""

import json

import pytest

from tests.harness.site import HELLO, unique

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MANY = {"prompt": ["a"] * 32, "n": 128}
WIDE = {"type": "object", "properties": {f"p{number}": {} for number in range(2000)}}
BIASES = dict.fromkeys(range(49_000), 1)


def called_with(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (COMPLETIONS, MANY | {"response_format": {"type": "json_schema", "schema": WIDE}}, "33554432 bytes of schema"),
        (COMPLETIONS, MANY | {"logit_bias": BIASES}, "8388608 `logit_bias` entries"),
        ("/api/requests/", [{"prompt": "a", "n": 128, "logit_bias": BIASES}] * 2, "8388608 `logit_bias` entries"),
        (COMPLETIONS, MANY | {"stop": ["x" * 1000] * 64}, "8388608 characters of `stop`"),
        (COMPLETIONS, {"prompt": "word " * 30_000, "n": 128, "echo": True}, "16777216 echoed characters"),
        (COMPLETIONS, {"prompt": [5] * 500, "n": 128, "echo": True, "logprobs": 20}, "1048576 logprobs"),
        (CHAT, {"messages": [called_with("[" + "[]," * 300_000 + "0]")] * 2}, "500000 strings"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"a": "x" * 2**21}}, "2097152 bytes"),
        (CHAT, {"messages": HELLO, "extra": "\x7f" * 6_000_000}, "33554432 bytes"),
        (RESPONSES, {"input": "a", "metadata": {"a": "x" * 2**19}}, "524288 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_call_is_refused_with_its_limit_and_queues_nothing(ana, route, body, words):
    label = unique()
    reply = ana.post(route, content=json.dumps(body, ensure_ascii=False), headers={"X-Request-Id": label})
    assert reply.status_code in (400, 413)
    assert words in reply.json()["error"]["message"]
    assert [row["status"] for row in ana.rows(label=label)] == ["rejected"]


def test_references_cannot_make_a_small_body_huge(ana):
    earlier = ana.post(RESPONSES, json={"input": "a", "max_output_tokens": 200, "ignore_eos": True}).json()
    reference = {"type": "item_reference", "id": earlier["output"][0]["id"]}
    assert ana.post(RESPONSES, json={"input": [reference] * 2, "max_output_tokens": 1}).status_code == 200
    refused = ana.post(RESPONSES, json={"input": [reference] * 90_000})
    assert "earlier responses past 16777216 bytes" in refused.json()["error"]["message"]


def test_a_coding_agents_call_is_served_over_http_and_the_websocket(ana):
    properties = {f"option{n}": {"type": "string", "description": "What it is for. " * 10} for n in range(10)}
    function = {"description": "-" * 1000, "parameters": {"type": "object", "properties": properties}}
    tools = [{"type": "function", "name": f"tool{n}", "strict": False} | function for n in range(100)]
    items = []
    for number in range(300):  # The history is mostly indentation, as a megabyte of words would not fit the context.
        call = {"type": "function_call", "call_id": str(number), "name": "tool1", "arguments": '{"option1": "a"}'}
        items += [call, {"type": "function_call_output", "call_id": str(number), "output": f"{' ' * 400}[],\n" * 9}]
    body = {"tools": tools, "input": items, "max_output_tokens": 1, "background": True}
    assert len(json.dumps(items)) > 2**20
    reply = ana.post(RESPONSES, json=body).json()
    assert (reply["status"], reply["tools"]) == ("queued", tools)
    assert ana.get(f"{RESPONSES}/{reply['id']}").json()["tools"] == tools

    with ana.websocket() as socket:
        socket.send("generate", ref="large", tools=tools, messages=[{"role": "user", "content": " " * 2**16}])
        socket.send("abort", ref="large")
        assert socket.expect("done", id=socket.expect("accepted", ref="large")["id"])["status"] == "aborted"


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (RESPONSES, {"input": "a", "max_tokens": 5}, "max_tokens"),
        (CHAT, {"messages": HELLO, "max_output_tokens": 5}, "max_output_tokens"),
        (CHAT, {"messages": HELLO, "regex": "a+"}, "regex"),
        (CHAT, {"messages": HELLO, "repeat_penalty": 1.1}, "repeat_penalty"),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
        (COMPLETIONS, {"prompt": "a", "add_special_tokens": False}, "add_special_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_would_change_the_answer_is_not_ignored(ana, route, body, param):
    error = ana.post(route, json=body).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported_feature", param)


def test_such_a_field_may_ask_for_nothing(ana):
    neutral = {"repeat_penalty": 1.0, "mirostat": 0, "add_special_tokens": False, "store": True}
    assert ana.post(CHAT, json={"messages": HELLO, "max_tokens": 1} | neutral).status_code == 200
