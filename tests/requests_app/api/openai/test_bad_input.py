import json

import pytest

from tests.harness.site import FAKE_MODEL, HELLO, unique

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOO_LONG = "word " * 140_000
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def error_of(reply, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [*HELLO, 5]}, "messages[1]"),
        ({"messages": [{"role": ["user"], "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "messages[0].tool_calls[0]"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.1}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"n": 0}, "n"),
        ({"n": True}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stream": "false"}, "stream"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"stop": [1]}, "stop"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"timeout": 0}, "timeout"),
        ({"priority": 2**40}, "priority"),
        ({"request_id": "x" * 256}, "request_id"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"logprobs": 1}, "logprobs"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_chat_field_is_named(ana, change, param):
    error = error_of(ana.post(CHAT, json={"messages": HELLO} | change))
    assert error["param"] == param
    assert f"`{param}`" in error["message"]


@pytest.mark.parametrize(
    ("prompt", "param"),
    [
        *[(bad, "prompt") for bad in (None, "", [], 5, [49152], [1, -1], [10**30])],
        *[(["fine", bad], "prompt[1]") for bad in ("", [], [49152], [True], None)],
    ],
    ids=str,
)
def test_a_bad_prompt_is_named(ana, prompt, param):
    assert error_of(ana.post(COMPLETIONS, json={"prompt": prompt}))["param"] == param


@pytest.mark.parametrize("route", [CHAT, "/api/requests/", "/v1/abort_requests"])
@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"\xff\xfe\xfd", b"null", b"[]", b'{"a": NaN}', b'{"a": 1e999}', b"9" * 5000, b"[" * 100_000],
    ids=lambda body: str(body[:12]),
)
def test_a_body_that_is_not_a_json_object_is_a_400(ana, route, body):
    assert error_of(ana.post(route, content=body))["code"] in ("invalid_json", "invalid_value")


def test_a_body_past_a_limit_is_refused(ana):
    deep = '{"prompt": "a", "extra": ' + "[" * 70 + "]" * 70 + "}"
    assert "64 levels" in error_of(ana.post(COMPLETIONS, content=deep))["message"]
    assert error_of(ana.post(COMPLETIONS, json={"prompt": "x" * 2**24}), 413)["code"] == "body_too_large"
    assert "4096" in error_of(ana.post(COMPLETIONS, json={"prompt": ["a"] * 50, "n": 100}))["message"]


def test_a_too_long_prompt_is_refused_before_any_stream_and_recorded(ana):
    reply = ana.post(COMPLETIONS, json={"prompt": TOO_LONG, "stream": True})
    error = error_of(reply)
    assert error["code"] == "context_length_exceeded"
    assert "131072" in error["message"]
    assert "140001" in error["message"]
    record = ana.record(reply.headers["X-Request-Id"])
    assert (record["status"], record["error"], record["choices"]) == ("rejected", error, [])
    assert len(json.dumps(record["input"])) < 2100


def test_an_unknown_model_is_a_404_with_the_known_names(ana):
    error = error_of(ana.post(CHAT, json={"model": "gpt-4", "messages": HELLO}), 404)
    assert (error["code"], FAKE_MODEL in error["message"]) == ("model_not_found", True)


def test_a_wrong_route_or_method_has_the_same_shape(ana):
    assert error_of(ana.post("/v1/moderations", json={}), 404)["code"] == "not_found"
    assert "POST" in error_of(ana.get(CHAT), 405)["message"]
    assert error_of(ana.delete("/api/requests/"), 405)["code"] == "method_not_allowed"


@pytest.mark.parametrize("kind", ["strings", "token ids", "chats"])
def test_a_batch_with_one_bad_item_runs_nothing_and_leaves_no_orphans(site, ana, tokenizer, kind):
    texts = ["one, two, three,", "Monday, Tuesday,", TOO_LONG, "A, B, C,"]
    common = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}

    def send(texts, label):
        if kind == "chats":
            bodies = [common | {"messages": [{"role": "user", "content": text}]} for text in texts]
            return ana.post("/api/requests/", json=bodies, headers={"X-Request-Id": label})
        prompts = texts if kind == "strings" else [tokenizer.encode(text).ids for text in texts]
        return ana.post(COMPLETIONS, json=common | {"prompt": prompts, "request_id": label})

    def outputs(reply):
        if kind == "chats":
            return [ana.ended(record["id"])["choices"][0]["text"] for record in reply.json()["results"]]
        return [choice["text"] for choice in reply.json()["choices"]]

    label = unique()
    assert error_of(send(texts, label))["param"] == ("[2].messages" if kind == "chats" else "prompt[2]")
    assert [(row["status"], row["started_at"]) for row in ana.rows(label=label)] == [("rejected", None)]
    assert site.operator.abort(stop_all=True)["aborted"] == []

    del texts[2]
    assert outputs(send(texts, unique())) == [outputs(send([text], unique()))[0] for text in texts]
