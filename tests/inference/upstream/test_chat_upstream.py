"""`--upstream-api chat`, through the whole stack, in front of scripted servers."""

import base64
import json
import struct

import psutil
import pytest

from benchmarks.services import until
from tests.harness.llama import Llama
from tests.harness.scripted_upstream import KEY, WAIT, ScriptedUpstream, deltas, end_chat, refusal
from tests.harness.site import HELLO, Site, events, post_events, text_of

PICTURE = "data:image/png;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "", "parameters": SCHEMA}}
FINE = [*deltas("Hello", " there"), *end_chat()]


def call(index, **function):
    return {"tool_calls": [{"index": index, "function": function}]}


CALLING = [*deltas({"reasoning_content": "Hm."}, call(0, name="weather"), call(0, arguments='{"city":'))]
CALLING += [*deltas(call(0, arguments='"Oslo"}')), *end_chat("tool_calls")]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    upstream, first, second = (ScriptedUpstream() for _ in range(3))
    with Site(tmp_path_factory.mktemp("chat"), THEIR_KEY=KEY, REINS_UPSTREAM_KEY="another-providers-key") as site:
        common = {"upstream_api": "chat", "upstream_key_env": "THEIR_KEY"}
        site.serve_config(
            {"model": "large:7b", "upstream": upstream.url, "upstream_model": "its-own-name", "aliases": ["default"]}
            | common,
            {"model": "pair", "upstream": [first.url, second.url], "upstream_model": ["one", "two"]} | common,
            {"model": "keyless", "upstream": upstream.url, "upstream_api": "chat"},
        )
        site.upstream, site.pair, site.ana = upstream, (first, second), site.operator.new_key("ana")
        yield site
        assert KEY not in site.log + site.operator.get("/api/requests/export.jsonl").text
        assert "Traceback" not in site.log
    for each in upstream, first, second:
        each.shutdown()


def chat(site, *scripts, **body):
    site.upstream.play(*scripts)
    return site.ana.post("/v1/chat/completions", json={"messages": HELLO} | body)


def test_only_what_the_caller_set_is_sent_and_the_counts_are_the_upstreams(site):
    details = {"prompt_tokens_details": {"cached_tokens": 3}, "completion_tokens_details": {"reasoning_tokens": 5}}
    reply = chat(site, [*deltas({"reasoning": "Hm."}, "Hi"), *end_chat(**details)], top_p=0.5, max_tokens=9).json()
    assert len(site.upstream.bodies[0].pop("cache_salt")) == 64
    assert site.upstream.bodies == [
        {"model": "its-own-name", "messages": HELLO, "top_p": 0.5, "max_tokens": 9, "stream": True}
        | {"stream_options": {"include_usage": True}}
    ]
    message, record = reply["choices"][0]["message"], site.operator.record(reply["id"])
    assert (message["content"], message["reasoning"], reply["usage"]["total_tokens"]) == ("Hi", "Hm.", 18)
    counts = [record[f"{name}_tokens"] for name in ("prompt", "completion", "cached", "reasoning")]
    assert (counts, record["counts_estimated"], record["weights"]) == ([11, 7, 3, 5], False, "upstream its-own-name")


def test_an_upstream_is_not_sent_the_key_of_another(site):
    assert "needs a key" in site.operator.get("/v1/models/keyless").json()["error"]


def test_images_tools_and_reasoning_pass_through_from_each_api(site):
    import anthropic

    site.upstream.answer(lambda body: CALLING)
    image = {"type": "image_url", "image_url": {"url": PICTURE}}
    sent = [{"role": "user", "content": [{"type": "text", "text": "Where?"}, image]}]
    client, model = site.ana.openai(), "large:7b"
    reply = client.chat.completions.create(model=model, messages=sent, tools=[TOOL], reasoning_effort="low")
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"city":"Oslo"}'

    parts = [{"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": PICTURE}]
    tools, effort = [{"type": "function", **TOOL["function"]}], {"effort": "low"}
    reply = client.responses.create(
        model=model, input=[{"role": "user", "content": parts}], tools=tools, reasoning=effort
    )
    assert [item.type for item in reply.output] == ["reasoning", "function_call"]

    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    with anthropic.Anthropic(base_url=site.url, api_key=site.ana.key).messages.stream(
        model=model,
        max_tokens=50,
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "Where?"}, {"type": "image", "source": source}]}
        ],
        tools=[{"name": "weather", "input_schema": SCHEMA}],
        thinking={"type": "adaptive"},
        output_config=effort,
    ) as stream:
        message = stream.get_final_message()
    assert (message.content[0].thinking, message.content[1].input) == ("Hm.", {"city": "Oslo"})
    assert (message.stop_reason, message.usage.input_tokens) == ("tool_use", 11)

    with site.ana.websocket() as socket:
        socket.expect("done", id=socket.generate(messages=sent, tools=[TOOL], reasoning_effort="low"))
    passed = [(body["messages"], body["tools"], body["reasoning_effort"]) for body in site.upstream.bodies]
    assert passed == [(sent, [TOOL], "low")] * 4


def test_a_tools_image_follows_its_result(site):
    site.upstream.play(FINE)
    picture = {"type": "image", "source": {"type": "url", "url": PICTURE}}
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "look", "input": {"at": "é"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": [picture]}]},
    ]
    assert site.ana.post("/v1/messages", json={"messages": messages, "max_tokens": 9}).status_code == 200
    [body] = site.upstream.bodies
    _, asked, result, shown = body["messages"]
    assert asked["tool_calls"][0]["function"]["arguments"] == '{"at": "é"}' and "reasoning_effort" not in body
    assert (result["content"], shown["content"][0]["image_url"]["url"]) == ("[image]", PICTURE)


def test_a_schema_is_sent_as_written_and_the_answer_is_checked(site):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "strict": True, "schema": SCHEMA}}
    assert chat(site, [*deltas('{"city": "Oslo"}'), *end_chat()], response_format=wanted).status_code == 200
    assert site.upstream.bodies[0]["response_format"] == wanted
    assert chat(site, FINE, response_format=wanted).json()["error"]["code"] == "schema_mismatch"


@pytest.mark.parametrize(
    ("script", "body", "status", "code"),
    [
        (FINE, {"tools": [TOOL], "tool_choice": "required"}, 502, "upstream_error"),
        ([*deltas(call(0, name="weather", arguments="{no")), *end_chat()], {}, 502, "upstream_error"),
        ([{"choices": [{"delta": {"content": 7}}]}], {}, 502, "upstream_error"),
        (refusal(400, "This model's maximum context length is 8."), {}, 400, "context_length_exceeded"),
        (refusal(400, "Unknown field."), {}, 400, "invalid_value"),
        ((429, {"error": {"code": "insufficient_quota"}}), {}, 502, "upstream_error"),
        (401, {}, 502, "upstream_error"),
        (404, {}, 502, "upstream_error"),
    ],
)
def test_what_another_call_would_not_mend_fails_at_once(site, script, body, status, code):
    reply = chat(site, script, **body)
    assert (reply.status_code, reply.json()["error"]["code"], len(site.upstream.bodies)) == (status, code, 1)
    assert KEY not in reply.text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/tokenize", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": HELLO, "continue_final_message": True}),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "file:///a"}]}]},
        ),
    ],
)
def test_what_cannot_be_forwarded_is_refused(site, path, body):
    assert site.ana.post(path, json=body).json()["error"]["code"] == "unsupported_feature"


def test_choices_get_calls_and_seeds_of_their_own_and_each_prompt_is_counted(site):
    reply = chat(site, FINE, FINE, n=2, seed=4).json()
    assert sorted(body["seed"] for body in site.upstream.bodies) == [4, 5]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (22, 14)


def test_the_newer_name_of_the_limit_is_used_once_the_upstream_asks_for_it(site):
    cause = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    for each in site.pair:
        each.answer(lambda body: refusal(400, cause) if "max_tokens" in body else FINE)
    assert chat(site, model="pair", max_tokens=5).status_code == 200
    assert [body.get("max_completion_tokens") for each in site.pair for body in each.bodies] == [None, 5]


@pytest.mark.parametrize("ending", ["abort", "disconnect"])
def test_an_abort_or_a_disconnect_closes_the_call_and_the_counts_are_estimates(site, ending):
    site.upstream.play([*deltas("One", " two"), WAIT])
    with site.ana.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "stream": True}) as response:
        request_id = response.headers["X-Request-Id"]
        until(lambda: site.ana.record(request_id)["completion_tokens"] == 2)
        if ending == "abort":
            site.ana.abort(request_id)
    assert site.upstream.hang_ups.get(timeout=120)
    record = site.ana.ended(request_id)
    assert (record["status"], record["counts_estimated"], record["choices"][0]["text"]) == ("aborted", True, "One two")


def test_a_refusal_before_the_first_token_is_waited_out(site):
    reply = chat(site, refusal(429, Retry_After="1"), 500, FINE).json()
    assert reply["choices"][0]["message"]["content"] == "Hello there"
    assert site.upstream.times[1] - site.upstream.times[0] >= 1


def test_a_request_that_one_upstream_refuses_goes_to_the_other(site):
    def first_refuses(body):
        return FINE if sum(len(each.bodies) for each in site.pair) > 1 else refusal(503, Retry_After="3000")

    for each in site.pair:
        each.answer(first_refuses)
    reply = chat(site, model="pair").json()
    assert [len(each.bodies) for each in site.pair] == [1, 1]
    last = max(site.pair, key=lambda each: each.times[0])
    assert site.ana.record(reply["id"])["weights"] == f"upstream {last.bodies[0]['model']}"


def test_a_broken_stream_fails_with_its_text_and_is_not_repeated(site):
    site.upstream.play(deltas("One", " two"), FINE)
    chunks = post_events(site.ana, "/v1/chat/completions", {"messages": HELLO})
    assert (text_of(chunks), chunks[-2]["error"]["code"]) == ("One two", "upstream_error")
    assert (site.ana.record(chunks[0]["id"])["choices"][0]["text"], len(site.upstream.bodies)) == ("One two", 1)


def test_a_stream_whose_engine_dies_is_not_repeated(site):
    site.upstream.play([*deltas("One"), WAIT], FINE)
    body = {"messages": HELLO, "stream": True, "request_id": "dies"}
    with site.ana.stream("POST", "/v1/chat/completions", json=body) as response:
        site.ana.generating("dies")
        psutil.Process(next(each["pid"] for each in site.engines() if each["model"] == "large:7b")).kill()
        chunks = list(events(response))
    assert (text_of(chunks), chunks[-2]["error"]["code"], len(site.upstream.bodies)) == ("One", "upstream_error", 1)


def test_embeddings_and_reranks_are_forwarded_in_slices(site):
    def answer(body):
        if "query" in body:
            return 200, {"results": [{"index": 1, "relevance_score": 0.5}, {"index": 0, "relevance_score": 0.25}]}
        packed = (base64.b64encode(struct.pack("<2f", int(text), 1)).decode() for text in body["input"])
        data = [{"index": index, "embedding": each} for index, each in enumerate(packed)]
        return 200, {"data": data[::-1], "usage": {"prompt_tokens": 3 * len(data)}}

    site.upstream.answer(answer)
    reply = site.ana.openai().embeddings.create(model="default", input=[str(number) for number in range(100)])
    assert [item.embedding for item in reply.data] == [[number, 1] for number in range(100)]
    assert (reply.usage.prompt_tokens, site.ana.record(reply.id)["counts_estimated"]) == (300, False)
    assert [len(body["input"]) for body in site.upstream.bodies] == [64, 36]
    assert "gave 2" in site.ana.post("/v1/embeddings", json={"input": "1", "dimensions": 1}).text

    ranked = site.ana.post("/rerank", content=json.dumps({"query": "q", "documents": ["a", "b"]})).json()
    assert [each["document"]["text"] for each in ranked["results"]] == ["b", "a"]
    assert site.ana.record(ranked["id"])["counts_estimated"]


def test_in_front_of_llama_cpp(own_site, request):
    (llama := Llama("--embeddings", "--pooling", "mean")).start()
    request.addfinalizer(lambda: llama.process.kill())
    client = own_site.serve("large", f"--upstream={llama.url}/v1", "--upstream-api=chat").operator
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    llama.client.post("/v1/chat/completions", json=body)  # llama.cpp rounds differently once it has cached a prompt
    direct, reply = (each.post("/v1/chat/completions", json=body).json() for each in (llama.client, client))
    assert reply["choices"][0]["message"]["content"] == direct["choices"][0]["message"]["content"]
    assert reply["usage"]["total_tokens"] == direct["usage"]["total_tokens"]
    assert len(reply["choices"][0]["logprobs"]["content"]) == 12 and not client.record(reply["id"])["counts_estimated"]

    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    wanted = {"format": {"type": "json_schema", "name": "place", "schema": schema | {"additionalProperties": False}}}
    assert json.loads(client.openai().responses.create(model="large", input="Where?", text=wanted).output_text)["city"]
    direct, reply = (
        each.post("/v1/embeddings", json={"input": ["a", "b c"]}).json() for each in (llama.client, client)
    )
    assert reply["data"][1]["embedding"] == pytest.approx(direct["data"][1]["embedding"], abs=1e-3)
    assert reply["usage"] == direct["usage"]
    too_long = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "word " * 9000}]})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"

    endless = {"messages": HELLO, "ignore_eos": True, "stream": True, "request_id": "endless"}
    with client.stream("POST", "/v1/chat/completions", json=endless):
        request_id = client.generating("endless")
        assert not llama.is_idle()
    until(llama.is_idle)
    assert client.ended(request_id)["counts_estimated"]
    with client.stream("POST", "/v1/chat/completions", json=endless | {"request_id": "broken"}) as response:
        client.generating("broken")
        llama.restart()
        chunks = list(events(response))
    assert text_of(chunks) and chunks[-2]["error"]["code"] == "upstream_error"
    assert client.post("/v1/chat/completions", json=body).status_code == 200
