import json
from functools import partial

import pytest

from benchmarks.models import SMOL
from tests.harness.site import ENDLESS, FAKE_MODEL, HELLO, events, post_events, text_of, unique, until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GREEDY = {"temperature": 0, "max_tokens": 8}
COUNTING = {"prompt": "one, two, three,", "temperature": 0}


def complete(client, **body):
    reply = client.post(COMPLETIONS, content=json.dumps(body))
    assert reply.status_code == 200, reply.text
    return reply.json()


def stream(client, route, **body):
    return post_events(client, route, body)


@pytest.mark.real_model
def test_the_openai_client_gets_a_real_answer_and_the_record_has_it(ana):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    raw = ana.openai().chat.completions.with_raw_response.create(
        model=SMOL, messages=question, temperature=0, user="visitor", extra_headers={"X-Request-Id": "mine"}
    )
    reply = raw.parse()
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, raw.headers["X-Request-Id"]) == ("stop", reply.id)

    record = ana.record(reply.id)
    times = [record.pop(name) for name in ("created_at", "started_at", "first_token_at", "finished_at")]
    assert times == sorted(times)
    assert [event["kind"] for event in record.pop("events")] == ["queued", "running", "completed"]
    assert record.pop("key").startswith("key-")
    tokens = reply.usage.completion_tokens
    assert record.pop("cached_tokens") == reply.usage.prompt_tokens_details.cached_tokens
    assert record == {
        "blanked_at": None,
        "carried_at": None,
        "counts_estimated": False,
        "id": reply.id,
        "label": "mine",
        "user": "ana",
        "end_user": "visitor",
        "model": SMOL,
        "endpoint": "chat",
        "transport": "http",
        "background": False,
        "status": "completed",
        "prompt_tokens": reply.usage.prompt_tokens,
        "completion_tokens": tokens,
        "abort_reason": None,
        "abort_via": None,
        "aborted_by": None,
        "abort_note": "",
        "error": None,
        "attempts": 1,
        "session": None,
        "reasoning_tokens": 0,
        "omitted_tools": None,
        "omitted_fields": None,
        **dict.fromkeys(["batch", "custom_id", "conversation", "team", "cost", "queue_position"]),
        "accepted_prediction_tokens": reply.usage.completion_tokens_details.accepted_prediction_tokens,
        "rejected_prediction_tokens": reply.usage.completion_tokens_details.rejected_prediction_tokens,
        "weights": ana.site.engine()["weights"],
        "input": {"model": SMOL, "messages": question, "temperature": 0, "user": "visitor"},
        "choices": [
            {
                "index": 0,
                "text": choice.message.content,
                "completion_tokens": tokens,
                "finish_reason": "stop",
                "weight_versions": [{"version": "default", "start": 0, "end": tokens}],
            }
        ],
    }


def test_the_openai_clients_stream_helper_agrees_with_the_plain_reply(ana):
    chat = ana.openai().chat.completions
    with chat.stream(model=FAKE_MODEL, messages=[{"role": "user", "content": "Say hello."}], temperature=0) as streamed:
        final = streamed.get_final_completion()
    plain = chat.create(model=FAKE_MODEL, messages=[{"role": "user", "content": "Say hello."}], temperature=0)
    assert final.choices[0].message.content == plain.choices[0].message.content != ""


@pytest.mark.both_databases
def test_a_stream_has_the_shape_that_clients_rely_on(ana):
    body = {"messages": HELLO, "n": 2, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with ana.stream("POST", CHAT, json=body | GREEDY, headers={"Accept": "text/event-stream"}) as response:
        *chunks, usage, done = events(response)
    assert response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    assert {(chunk["id"], type(chunk["created"])) for chunk in chunks} == {(response.headers["X-Request-Id"], int)}
    for index in (0, 1):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert own[0]["delta"]["role"] == "assistant"
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["length"]
    record = ana.record(usage["id"])
    assert (usage["choices"], done, record["transport"]) == ([], "[DONE]", "sse")
    assert usage["usage"].pop("prompt_tokens_details") == {"cached_tokens": record["cached_tokens"]}
    assert usage["usage"].pop("completion_tokens_details") == {
        "reasoning_tokens": 0,
        "accepted_prediction_tokens": 0,
        "rejected_prediction_tokens": 0,
    }
    assert usage["usage"] == {"prompt_tokens": 36, "completion_tokens": 16, "total_tokens": 52}
    assert (record["prompt_tokens"], record["completion_tokens"]) == (36, 16)


@pytest.mark.real_model
def test_characters_that_span_tokens_are_the_same_streamed_plain_and_recorded(ana, tokenizer):
    pieces = tokenizer.encode("🦩").ids
    body = {"prompt": "🦩" * 12, "temperature": 0, "logit_bias": dict.fromkeys(pieces, 50)}
    body["max_tokens"] = 4 * len(pieces) + 1  # The last character is cut off after its first token.
    chunks = stream(ana, COMPLETIONS, **body)
    text = text_of(chunks)
    assert [len(character.encode()) for character in text] == [4] * 4
    assert text == complete(ana, **body)["choices"][0]["text"] == ana.record(chunks[0]["id"])["choices"][0]["text"]


@pytest.mark.real_model
def test_a_prediction_changes_no_output_and_its_tokens_are_counted(ana):
    def counted():
        lines = ana.site.operator.get("/metrics").text.splitlines()
        return [sum(float(line.split()[-1]) for line in lines if line.startswith(f"reins_{name}")) for name in names]

    names = "accepted_prediction_tokens", "rejected_prediction_tokens"
    question = [{"role": "user", "content": "Tell me about the sea."}]
    chat = partial(ana.openai().chat.completions.create, model=SMOL, messages=question, seed=1, max_tokens=24)
    text, before = chat().choices[0].message.content, counted()
    parts = [
        {"type": "text", "text": text[: len(text) // 2] + " but no more of that" * 9000}
    ]  # longer than the context
    *chunks, last = chat(
        prediction={"type": "content", "content": parts}, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    accepted, rejected = counts = [getattr(last.usage.completion_tokens_details, name) for name in names]
    assert accepted >= 5 and rejected >= 1
    assert [ana.record(last.id)[name] for name in names] == counts
    assert counted() == [before[0] + accepted, before[1] + rejected]


@pytest.mark.parametrize("prediction", ["text", {}, {"type": "image", "content": "a"}, {"content": [7]}], ids=str)
def test_a_prediction_of_the_wrong_shape_is_refused(ana, prediction):
    reply = ana.post(CHAT, json={"messages": HELLO, "prediction": prediction})
    assert (reply.status_code, reply.json()["error"]["param"][:10]) == (400, "prediction")


@pytest.mark.real_model
def test_a_stop_string_across_tokens_is_never_sent(ana):
    chunks = stream(ana, COMPLETIONS, **COUNTING, stop=["never", "ve, si"])
    assert (text_of(chunks), chunks[-2]["choices"][0]["finish_reason"]) == (" four, fi", "stop")


def test_prompts_may_be_strings_or_token_ids_and_each_gets_its_own_choices(ana, tokenizer):
    prompts = ["one, two, three,", "Monday, Tuesday,"]
    alone = [complete(ana, prompt=prompt, **GREEDY)["choices"][0]["text"] for prompt in prompts]
    together = complete(ana, prompt=[prompts[0], tokenizer.encode(prompts[1]).ids], n=2, **GREEDY)
    assert [choice["text"] for choice in together["choices"]] == [alone[0], alone[0], alone[1], alone[1]]
    assert together["usage"]["prompt_tokens"] == sum(len(tokenizer.encode(prompt).ids) for prompt in prompts)


@pytest.mark.real_model
def test_a_seed_repeats_an_output_and_no_seed_does_not(ana):
    def texts(**seed):
        reply = complete(ana, prompt="A word:", temperature=1.5, n=2, max_tokens=6, ignore_eos=True, **seed)
        return [choice["text"] for choice in reply["choices"]]

    assert texts(seed=7) == texts(seed=7) != texts(seed=8)
    assert len({*texts(), *texts(seed=-1), *texts(seed=-1)}) == 6


@pytest.mark.real_model
def test_a_repeated_prompt_gets_other_samples_unless_there_is_a_seed_and_its_exported_seed_repeats_them(ana):
    def made(copies, **seed):
        reply = complete(ana, prompt=["A word:"] * copies, temperature=2, max_tokens=8, ignore_eos=True, **seed)
        return reply["id"], [choice["text"] for choice in reply["choices"]]

    public_id, texts = made(3)
    assert len(set(texts)) == 3
    lines = map(json.loads, ana.get("/api/rollouts/export.jsonl", params={"q": public_id}).text.splitlines())
    assert [made(2, seed=line["sampling"]["seed"])[1] for line in lines] == [[text] * 2 for text in texts]


@pytest.mark.parametrize(
    ("limits", "tokens"), [({}, 16), ({"max_tokens": 3}, 3), ({"max_tokens": 9, "max_completion_tokens": 2}, 2)]
)
def test_the_token_limit(ana, limits, tokens):
    assert complete(ana, **COUNTING, ignore_eos=True, **limits)["usage"]["completion_tokens"] == tokens


@pytest.mark.slow
def test_a_limit_beyond_the_context_is_cut_to_it(own_site):
    client = own_site.serve_fake("--max-model-len", "40", "--served-model-name", "short").operator
    for limit in (-1, 10**30):
        reply = complete(client, prompt=[5] * 10, model="short", max_tokens=limit, ignore_eos=True)
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (30, "length")


@pytest.mark.parametrize(
    "extra",
    [
        dict.fromkeys(
            ["model", "n", "stop", "seed", "stream", "stream_options", "tools", "logit_bias", "user", "top_p"]
        ),
        {"stop": [], "tools": [], "tool_choice": "auto", "logprobs": False, "response_format": {"type": "text"}},
        {"stop": "", "store": False, "made_up": {"a": 1}},
        {"temperature": 1e-40},
        {"temperature": 1, "top_p": 0, "top_k": 0, "seed": 2**63},
        {"temperature": 2, "top_p": 1, "top_k": 1, "seed": -1},
        {"temperature": 1, "min_p": 1, "top_k": -1},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}], "made_up": 1}]},
    ],
    ids=str,
)
@pytest.mark.real_model
def test_these_all_mean_the_same_greedy_call(ana, extra):
    plain, varied = (ana.post(CHAT, json={"messages": HELLO} | GREEDY | more).json() for more in ({}, extra))
    assert varied["choices"] == plain["choices"]


def test_text_parts_and_tool_turns_are_all_kept(ana):
    def prompt_tokens(*messages):
        return ana.post(CHAT, json={"messages": messages, "max_tokens": 1}).json()["usage"]["prompt_tokens"]

    parts = [{"type": "text", "text": "one two"}, {"type": "text", "text": "three four"}]
    assert prompt_tokens({"role": "user", "content": parts}) == prompt_tokens(
        {"role": "user", "content": "one two\nthree four"}
    )
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "content": None, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": "4"}
    assert prompt_tokens(*HELLO, turn, result) > prompt_tokens(*HELLO, result) > prompt_tokens(*HELLO)


@pytest.mark.parametrize(
    ("route", "content_type", "encoding"),
    [
        (COMPLETIONS, "application/json; charset=utf-8", "utf-8"),
        (COMPLETIONS, "application/x-www-form-urlencoded", "utf-8"),
        (COMPLETIONS, "application/json; charset=iso-8859-1", "latin-1"),
        (COMPLETIONS + "/", "application/json", "utf-8-sig"),
        ("/api/requests", "text/plain", "utf-16"),
    ],
)
def test_a_body_is_read_however_it_is_wrapped(ana, route, content_type, encoding):
    body = json.dumps({"prompt": "café & 100%", "max_tokens": 1}, ensure_ascii=False).encode(encoding)
    reply = ana.post(route, content=body, headers={"Content-Type": content_type})
    assert ana.ended(reply.json()["id"])["input"]["prompt"] == "café & 100%"


@pytest.mark.parametrize(("sent", "label"), [("Åland".encode(), "Åland"), (b"caf\xe9", "caf\\xe9")])
def test_a_header_is_read_as_utf_8_and_loses_no_byte(ana, sent, label):
    reply = ana.post(COMPLETIONS, json={"prompt": "Once", "max_tokens": 1}, headers={"X-Request-Id": sent})
    assert ana.record(reply.json()["id"])["label"] == label


@pytest.mark.both_databases
def test_nul_and_half_a_surrogate_pair_are_served_and_recorded(ana, tokenizer):
    odd, [nul] = "a\0b\ud83d", tokenizer.encode("\0").ids
    reply = complete(ana, prompt=odd, request_id=odd, user=odd, stop=[odd], logit_bias={nul: 100}, max_tokens=2)
    record = ana.record(reply["id"])
    assert record["label"] == record["end_user"] == record["input"]["prompt"] == odd
    assert reply["choices"][0]["text"] == record["choices"][0]["text"] == "\0\0"


@pytest.mark.parametrize(("route", "body"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hi"})])
def test_a_queued_stream_has_its_headers_and_is_kept_alive_by_empty_deltas(ana, fill_engine, route, body):
    fill_engine()
    with ana.stream("POST", route, json=body | {"stream": True}) as response:
        chunks = events(response)
        waiting = [next(chunks) for _ in range(3)]
        assert (text_of(waiting), len(waiting[-1]["choices"])) == ("", 1)
        assert ana.record(response.headers["X-Request-Id"])["status"] == "queued"


def test_the_lower_priority_number_leaves_the_queue_first(site, ana, fill_engine):
    blocker = fill_engine()
    ids = [ana.background(priority=priority, n=8, max_tokens=2) for priority in (2, 1, 3)]
    site.ben.abort(blocker)
    assert sorted(ids, key=lambda request_id: ana.ended(request_id)["finished_at"]) == [ids[1], ids[0], ids[2]]


def test_a_timeout_aborts_a_request_and_tells_its_client(ana):
    reply = ana.post(COMPLETIONS, json=COUNTING | ENDLESS | {"timeout": 0.3})
    assert (reply.status_code, reply.json()["error"]["code"]) == (410, "request_aborted")
    record = ana.record(reply.headers["X-Request-Id"])
    assert (record["abort_reason"], record["abort_via"], record["aborted_by"]) == ("timeout", "system", None)


@pytest.mark.real_model
def test_a_background_list_is_answered_at_once_and_runs_without_its_client(ana):
    label = unique()
    bodies = [{"messages": HELLO, "max_tokens": 3}, COUNTING | {"max_tokens": 2}]
    reply = ana.post("/api/requests/", json=bodies, headers={"X-Request-Id": label})
    assert reply.status_code == 202
    assert [(r["endpoint"], r["background"]) for r in reply.json()["results"]] == [
        ("chat", True),
        ("completions", True),
    ]
    until(lambda: len(ana.rows(label=label, status="completed")) == 2)
    assert ana.record(reply.json()["results"][1]["id"])["choices"][0]["text"] == " four,"
