"""Ollama's API on the fake backend, mostly through Ollama's own Python client."""

import json
import os
import signal

import ollama
import pytest

from benchmarks import fake
from benchmarks.services import until
from requests_app.api.ollama import contexts
from tests.harness.schemas import CITY, WEATHER
from tests.harness.site import FAKE_MODEL, HELLO, unique
from tests.harness.templates import qwen_call

pytestmark = pytest.mark.both_databases
TAGGED = f"{FAKE_MODEL}:latest"
BRIEF = {"num_predict": 6, "temperature": 0}
FOR_EVER = [{"role": "user", "content": fake.script(None)}]


@pytest.fixture
def client(ana):
    return ana.ollama()


def lines(client, path, **body):
    with client.stream("POST", path, json=body) as reply:
        assert (reply.status_code, reply.headers["Content-Type"]) == (200, "application/x-ndjson"), reply.read()
        return reply.headers["X-Request-Id"], [json.loads(line) for line in reply.iter_lines()]


def test_a_chat_says_what_the_chat_route_says_streamed_or_not(client, ana):
    theirs = ana.openai().chat.completions.create(model=FAKE_MODEL, messages=HELLO, max_tokens=6, temperature=0)
    whole, parts = (
        client.chat(TAGGED, HELLO, options=BRIEF),
        list(client.chat(TAGGED, HELLO, options=BRIEF, stream=True)),
    )
    assert whole.message.content == "".join(part.message.content for part in parts) == theirs.choices[0].message.content
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    for last in whole, parts[-1]:
        assert (last.model, last.done_reason) == (TAGGED, "length")
        assert (last.prompt_eval_count, last.eval_count) == (theirs.usage.prompt_tokens, 6)
        assert last.total_duration >= last.eval_duration > 0


def test_a_call_streams_unless_told_not_to_and_is_recorded(ana, site):
    request_id, sent = lines(ana, "/api/chat", messages=HELLO, options=BRIEF)
    record = ana.record(request_id)
    assert (record["endpoint"], record["transport"], record["model"]) == ("ollama_chat", "ndjson", FAKE_MODEL)
    assert record["choices"][0]["text"] == "".join(each["message"]["content"] for each in sent)
    assert site.ben.get(f"/api/requests/{request_id}/").status_code == 404


def test_options_reach_the_sampler_and_those_for_loading_are_passed_over(ana, site):
    options = {"num_predict": 3, "temperature": 0.5, "top_k": 7, "repeat_penalty": 1.2, "seed": 5, "stop": ["zz"]}
    request_id, _ = lines(ana, "/api/chat", messages=HELLO, options=options | {"num_ctx": 2048, "num_gpu": 9})
    expected = {"max_tokens": 3, "temperature": 0.5, "top_k": 7, "repetition_penalty": 1.2, "seed": 5, "stop": ["zz"]}
    of_request = f"SELECT id FROM requests_app_request WHERE public_id = '{request_id}'"
    [[params]] = site.query(f"SELECT params FROM requests_app_body WHERE request_id = ({of_request})")
    assert expected.items() <= json.loads(params).items()


def test_a_format_holds_the_answer(client):
    assert json.loads(client.chat(FAKE_MODEL, HELLO, format=CITY).message.content)["city"] in ("Paris", "Zürich")
    assert isinstance(json.loads(client.generate(FAKE_MODEL, "Hi", format="json").response), dict)


def test_logprobs_come_with_each_token(client):
    asked = {"options": BRIEF, "logprobs": True, "top_logprobs": 2}
    whole = client.chat(FAKE_MODEL, HELLO, **asked)
    streamed = [each for part in client.chat(FAKE_MODEL, HELLO, stream=True, **asked) for each in part.logprobs or ()]
    assert whole.logprobs == streamed and {len(each.top_logprobs) for each in streamed} == {2}
    assert "".join(each.token for each in streamed) == whole.message.content


@pytest.mark.qwen_template
@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking(client, stream):
    def turn():
        reply = client.chat(FAKE_MODEL, messages, tools=[WEATHER], think=True, stream=stream)
        parts = [each.message for each in (reply if stream else [reply])]
        thinking, content = ("".join(each.get(name) or "" for each in parts) for name in ("thinking", "content"))
        return thinking, content, [call for each in parts for call in each.tool_calls or ()]

    replies = f"Ask.\n</think>\n\n{qwen_call('weather', city='Paris')}", "Tell.\n</think>\n\nIt is mild."
    messages = [{"role": "user", "content": fake.script(*replies)}]
    thinking, content, [call] = turn()
    assert (thinking.strip(), content, call.function.name) == ("Ask.", "", "weather")
    assert call.function.arguments == {"city": "Paris"}
    messages.append({"role": "assistant", "thinking": thinking, "tool_calls": [call]})
    messages.append({"role": "tool", "tool_name": "weather", "content": "17"})
    thinking, content, calls = turn()
    assert (thinking.strip(), content, calls) == ("Tell.", "It is mild.", [])


@pytest.mark.qwen_template
def test_think_false_turns_thinking_off(client):
    assert "thinking" in client.show(FAKE_MODEL).capabilities
    on, off = (client.chat(FAKE_MODEL, HELLO, think=think, options=BRIEF).message for think in (True, False))
    assert on.thinking and not on.content and off.content and not off.thinking


def test_generate_continues_from_its_context_as_a_chat_would(client, site):
    first = client.generate(FAKE_MODEL, "Où est la mer?", system="Be brief.", options=BRIEF)
    *_, last = parts = list(
        client.generate(FAKE_MODEL, "And?", system="Be brief.", context=first.context, options=BRIEF, stream=True)
    )
    turns = contexts.as_messages(["Où est la mer?", first.response, "And?"])
    expected = client.chat(FAKE_MODEL, [{"role": "system", "content": "Be brief."}, *turns], options=BRIEF)
    assert "".join(part.response for part in parts) == expected.message.content
    assert contexts.unpack(last.context) == ["Où est la mer?", first.response, "And?", expected.message.content]
    [row] = [row for row in site.ana.rows(page_size=2) if row["endpoint"] == "ollama_generate"]
    with site.admin() as browser:
        assert "Où est la mer?" in browser.get(f"/admin/requests_app/request/{row['id']}/change/").text


def test_a_context_keeps_the_latest_turns_that_fit():
    old, recent = ["a" * contexts.MOST_CHARACTERS, "b"], ["\ud800 é", ""]
    assert contexts.unpack(contexts.pack(old + recent)) == recent
    assert contexts.pack(old) is None


def test_a_raw_prompt_gets_no_template(client, ana):
    theirs = ana.openai().completions.create(model=FAKE_MODEL, prompt="The sea", max_tokens=6, temperature=0)
    for plain in {"raw": True}, {"template": "{{ .Prompt }}"}:
        reply = client.generate(FAKE_MODEL, "The sea", options=BRIEF, **plain)
        assert (reply.response, reply.prompt_eval_count, reply.context) == (theirs.choices[0].text, 2, None)


def test_a_call_that_only_loads_a_loaded_model_is_no_request(site):
    client = (own := site.operator.new_key(unique())).ollama()
    assert client.generate(FAKE_MODEL).done_reason == client.chat(FAKE_MODEL).done_reason == "load"
    assert [part.done_reason for part in client.generate(FAKE_MODEL, keep_alive=0, stream=True)] == ["unload"]
    assert own.rows() == [] and [each.model for each in client.ps().models] == [TAGGED]


def test_the_models_are_listed_described_and_never_changed(client):
    [listed] = client.list().models
    shown = client.show(listed.model)
    assert (listed.model, shown.capabilities) == (TAGGED, ["completion", "tools"])
    assert "<|im_start|>" in shown.template and shown.modelinfo["unknown.context_length"] == 2**17
    assert client.pull(FAKE_MODEL).status == "success"
    for call in client.show, client.pull, client.generate:
        with pytest.raises(ollama.ResponseError, match=f"no model .other.*{FAKE_MODEL}") as raised:
            call("other")
        assert raised.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="cannot change them"):
        client.delete(FAKE_MODEL)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("chat", {"messages": "Hi"}, "`messages`"),
        ("chat", {"prompt": "Hi"}, "Send it to /api/generate"),
        ("generate", {"messages": HELLO}, "Send it to /api/chat"),
        ("chat", {"messages": [{"role": "user", "content": 5}]}, "`messages[0].content` must be a string"),
        ("chat", {"messages": [{"role": "king", "content": "Hi"}]}, "`messages[0].role`"),
        ("chat", {"messages": [HELLO[0] | {"images": ["aGk="]}]}, "`messages[0].images[0]` is an image"),
        ("chat", {"messages": HELLO, "options": {"temperature": "hot"}}, "`options.temperature`"),
        ("chat", {"messages": HELLO, "options": {"typical_p": 0.5}}, "`options.typical_p` is not supported"),
        ("chat", {"messages": HELLO, "format": "yaml"}, '`format` must be "json" or a JSON schema'),
        ("chat", {"messages": HELLO, "think": "hard"}, "`think` must be true, false or"),
        ("generate", {"prompt": "Hi", "context": [1, 2, 3]}, "`context` must be that of an earlier reply"),
        ("generate", {"prompt": "Hi", "template": "[INST] {{ .Prompt }}"}, "no Go templates"),
        ("generate", {"prompt": "Hi", "raw": True, "system": "Be brief."}, "`system` cannot be sent with `raw`"),
        ("generate", {"prompt": "def f(", "suffix": "):"}, "can fill in the middle"),
        ("embed", {"input": "Hi"}, "cannot embed"),
    ],
)
def test_a_bad_call_is_refused_in_ollamas_form_and_recorded(ana, path, body, cause):
    reply = ana.post(f"/api/{path}", json=body)
    assert reply.status_code == 400 and cause in reply.json()["error"]
    assert ana.record(reply.headers["X-Request-Id"])["status"] == "rejected"


def test_a_client_that_leaves_aborts_its_request(client, ana):
    next(stream := client.chat(FAKE_MODEL, FOR_EVER, stream=True))
    [row] = ana.rows(status="running")
    stream.close()
    assert ana.ended(row["id"])["abort_reason"] == "disconnect"


def test_an_operators_abort_is_an_error_and_the_record_has_what_was_sent(client, ana, site):
    text = next(stream := client.chat(FAKE_MODEL, FOR_EVER, stream=True)).message.content
    [row] = ana.rows(status="running")
    site.operator.abort(row["id"])
    with pytest.raises(ollama.ResponseError, match="aborted by an operator"):
        for part in stream:
            assert not part.done
            text += part.message.content
    assert ana.record(row["id"])["choices"][0]["text"] == text


def test_a_queued_stream_is_kept_open_with_lines_that_the_client_can_read(client, fill_engine, site):
    filling = fill_engine()
    stream = client.chat(FAKE_MODEL, HELLO, options=BRIEF, stream=True)
    assert next(stream).message.content == ""
    site.operator.abort(filling)
    assert list(stream)[-1].eval_count == 6


def test_quotas_and_budgets_apply(site):
    limited = site.operator.new_key(unique(), requests_per_minute=1).ollama()
    limited.chat(FAKE_MODEL, HELLO, options=BRIEF)
    with pytest.raises(ollama.ResponseError) as raised:
        limited.chat(FAKE_MODEL, HELLO, options=BRIEF)
    assert raised.value.status_code == 429
    with pytest.raises(ollama.ResponseError, match="price"):
        site.operator.new_key(unique(), budget_per_month="1").ollama().chat(FAKE_MODEL, HELLO)


@pytest.mark.slow
def test_a_stream_outlives_its_engine(own_site):
    site = own_site.serve_fake()
    client, options = site.operator.ollama(), {"num_predict": 300, "temperature": 0}
    text = next(stream := client.chat(FAKE_MODEL, FOR_EVER, options=options, stream=True)).message.content
    os.kill(site.child("engine").pid, signal.SIGKILL)
    text += "".join(part.message.content for part in stream)
    assert text == client.chat(FAKE_MODEL, FOR_EVER, options=options).message.content
    assert until(lambda: site.operator.rows())[-1]["completion_tokens"] == 300


def test_the_client_needs_no_key_where_there_is_a_local_user(site, keyless):
    reply = ollama.Client(str(keyless.base_url), trust_env=False).generate(FAKE_MODEL, "Hi", options=BRIEF)
    assert reply.eval_count == site.operator.rows(user="lee")[0]["completion_tokens"]
    with pytest.raises(ollama.ResponseError, match="key") as raised:
        ollama.Client(site.url, trust_env=False).list()
    assert raised.value.status_code == 401
    assert keyless.post("/api/generate", json={}, headers={"Origin": "https://app.example"}).status_code == 401
