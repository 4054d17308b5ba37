"""Reins in front of three upstreams: a scripted one, a second Reins and, if LLAMA_GGUF is set, llama.cpp's server."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import jsonschema
import pytest

from benchmarks import fake
from benchmarks.models import SMOL
from benchmarks.services import TIMEOUT, until
from tests.harness.llama import Llama
from tests.harness.schemas import WEATHER, digits, schema_format
from tests.harness.scripted_upstream import KEY, WAIT, ScriptedUpstream, finish, refusal, text
from tests.harness.site import ENDLESS, HELLO, PASSWORD, Client, Site, events, post_events, text_of

CHAT = "/v1/chat/completions"
SCRIPTED = {"model": "scripted", "messages": HELLO}


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("front"), REINS_STALL_SECONDS="4") as site:
        key = site.new_key("olga", "--operator")
        _, site.url = site.start_web()
        site.operator = Client(site, key)
        yield site
        assert KEY not in site.log and "Traceback" not in site.log


def forward(front, name, model, url, key=""):
    front.start_engine(model, f"--served-model-name={name}", f"--upstream={url}", REINS_UPSTREAM_KEY=key)
    until(lambda: state(front, name) == "ready")


def state(front, name):
    return next(engine["state"] for engine in front.engines() if engine["model"] == name)


@pytest.fixture(scope="module")
def scripted(front, tmp_path_factory):
    """A scripted upstream for a model that thinks. Its folder has a tokenizer and a configuration, and no weights."""
    folder = tmp_path_factory.mktemp("thinker")
    for path in fake.tokenizer_folder().glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template + "{# </think> #}")
    with ScriptedUpstream("llamacpp") as upstream:
        forward(front, "scripted", str(folder), upstream.url, KEY)
        yield upstream
        upstream.shutdown()


@pytest.fixture(
    scope="module", params=[*(pytest.param(name, marks=pytest.mark.slow) for name in ("reins", "reins-tiny")), "llama"]
)
def real(request, front, tmp_path_factory):
    """A real server as the upstream: Reins on the fake backend, Reins on a tiny model, or llama.cpp's server."""
    if request.param != "llama":
        with Site(tmp_path_factory.mktemp("upstream")) as site:
            if request.param == "reins":
                model, client = SMOL, site.serve_fake().operator
            else:
                model = request.getfixturevalue("tiny_model")
                client = site.serve(model, "--dtype=float32", "--kv-cache-tokens=131072").operator
            forward(front, request.param, model, site.url, client.key)
            yield SimpleNamespace(
                name=request.param,
                client=client,
                restart=lambda: site.child("web").kill(),
                is_idle=lambda: not client.rows(status="running"),
            )
        return
    llama = Llama()
    llama.start()
    forward(front, "llama", SMOL, llama.url)
    yield llama
    llama.process.kill()


def test_text_counts_and_logprobs_are_the_upstreams_own(front, real):
    body = {"prompt": "One flamingo 🦩, two flamingos 🦩🦩, three", "temperature": 0, "max_tokens": 24, "logprobs": 2}
    direct = real.client.post("/v1/completions", json=body).json()
    reply = front.operator.post("/v1/completions", json=body | {"model": real.name}).json()
    [choice], [expected] = reply["choices"], direct["choices"]
    assert (choice["text"].rstrip(), choice["finish_reason"]) == (
        expected["text"].rstrip(" \ufffd"),
        expected["finish_reason"],
    )
    assert reply["usage"]["total_tokens"] == direct["usage"]["total_tokens"]
    assert choice["logprobs"]["token_logprobs"][0] == max(choice["logprobs"]["top_logprobs"][0].values())
    assert front.operator.record(reply["id"])["counts_estimated"] is False

    body |= {"echo": True, "max_tokens": 0}
    echoed = front.operator.post("/v1/completions", json=body | {"model": real.name})
    if real.name == "llama":
        assert (echoed.status_code, echoed.json()["error"]["param"]) == (400, "echo")
    else:
        assert echoed.json()["choices"] == real.client.post("/v1/completions", json=body).json()["choices"]


def test_an_abort_closes_the_upstreams_call_and_the_count_is_exact(front, real):
    body = {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True}
    request_id = front.operator.start_endless(model=real.name, **body)
    front.operator.grows(request_id, by=10)
    record = front.operator.post(f"/api/requests/{request_id}/abort/").json()
    until(real.is_idle)
    direct = real.client.post("/v1/completions", json=body | {"max_tokens": record["completion_tokens"]}).json()
    assert (record["choices"][0]["text"], record["counts_estimated"]) == (direct["choices"][0]["text"], False)


def test_a_killed_upstream_is_a_pause_in_text_and_in_json(front, real, meanwhile):
    schema, length = {"reins": (digits(250), 750), "reins-tiny": (digits(800), 2000), "llama": (digits(30), 80)}[
        real.name
    ]
    chat = {"model": real.name, "messages": HELLO, "temperature": 0}
    bodies = chat | ENDLESS | {"max_tokens": length}, chat | schema_format(schema)
    streams = [meanwhile(post_events, front.operator, CHAT, body) for body in bodies]
    until(lambda: sum(row["completion_tokens"] > 10 for row in front.operator.rows(status="running")) == 2)
    real.restart()

    plain, held = (stream.result() for stream in streams)
    jsonschema.validate(json.loads(text_of(held)), schema)
    for chunks in plain, held:
        record = front.operator.record(chunks[0]["id"])
        assert (record["status"], record["choices"][0]["text"]) == ("completed", text_of(chunks))
        assert "upstream" in record["events"][2]["cause"]
    assert front.operator.record(plain[0]["id"])["completion_tokens"] == length


def test_llama_cpp_penalizes_only_the_output_and_is_held_to_a_pattern(front, real, tokenizer):
    if real.name != "llama":
        pytest.skip("it is about llama.cpp")
    prompt, output = tokenizer.encode("one two three one two three one two three one two").ids, []
    for _ in range(12):  # one token at a time, with the penalty worked out here
        biases = {token: -0.75 * count for token, count in Counter(output).items()}
        step = {
            "prompt": prompt + output,
            "n_predict": 1,
            "temperature": 0,
            "logit_bias": biases,
            "return_tokens": True,
        }
        output += real.client.post("/completion", json=step).json()["tokens"]
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 12, "frequency_penalty": 0.75}
    texts = [
        client.post("/v1/completions", json=body | {"model": "llama"}).json()["choices"][0]["text"]
        for client in (front.operator, real.client)
    ]
    assert texts[0] == tokenizer.decode(output) != texts[1]

    chat = {"model": "llama", "messages": HELLO, "temperature": 0, "max_tokens": 60}
    reply = front.operator.post(CHAT, json=chat | schema_format({"type": "string", "pattern": r"^\d{3}$"})).json()
    assert json.loads(reply["choices"][0]["message"]["content"]).isdigit()


def test_thinking_and_unforced_calls_are_told_apart_on_every_route(front, scripted):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    script = text("<think>", "\nHm.\n</th", "ink>\n\nI will look.\n", call[:40], call[40:], "\n", call) + finish(15)
    scripted.play(script, script)
    reply = front.operator.post(CHAT, json=SCRIPTED | {"tools": [WEATHER]}).json()
    [choice] = reply["choices"]
    message = choice["message"]
    assert (message["reasoning"], message["content"], len(message["tool_calls"])) == ("Hm.", "I will look.", 2)
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("tool_calls", 15)

    tools = [{"type": "function"} | WEATHER["function"]]
    with front.operator.openai().responses.stream(model="scripted", input="Hi", tools=tools) as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
    assert (output[0].content[0].text, output[2].arguments) == ("Hm.", '{"city": "Paris"}')


@pytest.mark.parametrize(("counted", "tokens"), [(True, 4), (False, 2)])
def test_an_aborted_count_is_called_an_estimate_if_the_upstream_reports_none(front, scripted, counted, tokens):
    scripted.play([*text("One", " two sto", counted=counted), WAIT])
    request_id = front.operator.background(model="scripted", stop="stop")
    until(lambda: front.operator.record(request_id)["completion_tokens"] == tokens)
    record = front.operator.post(f"/api/requests/{request_id}/abort/").json()
    assert (record["choices"][0]["text"], record["counts_estimated"]) == ("One two sto", not counted)
    assert scripted.hang_ups.get(timeout=TIMEOUT)


def test_silence_and_errors_requeue_with_the_cause_and_the_text_goes_on(front, scripted, tokenizer):
    error = {"error": {"message": "out of memory"}}
    scripted.play([*text("One"), WAIT], 500, [*text(" two"), error], text(" three", counted=False) + finish(3))
    chunks = post_events(front.operator, CHAT, SCRIPTED | {"max_tokens": 50})
    record = front.operator.record(chunks[0]["id"])
    assert (text_of(chunks), record["completion_tokens"], record["counts_estimated"]) == ("One two three", 7, False)
    causes = [event["cause"] for event in record["events"] if "cause" in event]
    assert [cause.partition("which ")[2] for cause in causes] == [
        "was silent for 4 s.",
        "answered 500: No, Bearer [key].",
        "sent an error: out of memory.",
    ]
    last = scripted.bodies[-1]
    assert (last["model"], last["max_tokens"]) == ("its-own-name", 46)
    assert tokenizer.decode(last["prompt"]).endswith("assistant\nOne two")


def test_a_refusal_or_json_that_is_not_repeated_fails_with_the_cause(front, scripted):
    scripted.play(400, text('{"a'), text('{"b'))
    for more, cause in ({}, "answered 400: No, Bearer [key]"), ({"response_format": {"type": "json_object"}}, "repeat"):
        reply = front.operator.post(CHAT, json=SCRIPTED | more)
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], cause in error["message"]) == (502, "upstream_error", True)


def test_a_setting_that_the_upstream_cannot_honour_is_refused_at_admission(front, scripted):
    reply = front.operator.post(CHAT, json=SCRIPTED | {"presence_penalty": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "presence_penalty")
    assert front.operator.record(reply.headers["X-Request-Id"])["status"] == "rejected"


def test_a_stream_outlasts_refusals_which_its_record_shows_and_ends_with_an_error_if_it_does_not_match(front, scripted):
    scripted.play(*[refusal(429, Retry_After="0")] * 5, text("7") + finish(2))
    body = SCRIPTED | schema_format({"type": "integer", "multipleOf": 5})
    *chunks, last, _ = post_events(front.operator, CHAT, body)
    assert last["error"]["code"] == "upstream_error" and "7 is not a multiple of 5" in last["error"]["message"]
    assert {choice["finish_reason"] for chunk in chunks for choice in chunk["choices"]} == {None, "error"}
    record = front.operator.record(chunks[0]["id"])
    causes = [event["cause"] for event in record["events"] if "cause" in event]
    assert (record["status"], ["answered 429" in cause for cause in causes]) == ("failed", [True] * 5)


@pytest.mark.slow
def test_what_an_upstream_quotes_is_shown_only_with_the_texts(front, scripted):
    secret = "a-private-phrase"
    scripted.play(refusal(500, f"Cannot do {secret}"), refusal(400, f"Cannot do {secret}"))
    reply = front.operator.post(CHAT, json=SCRIPTED)
    request_id, watcher = reply.headers["X-Request-Id"], front.operator.new_key("watcher")
    grant = f"""
user = User.objects.get(username="watcher")
user.user_permissions.set(Permission.objects.filter(codename="view_request"))
user.is_staff = True
user.set_password({PASSWORD!r})
user.save()
"""
    assert front.run("shell", "-c", grant).returncode == 0
    paths = [f"/api/requests/{request_id}/", "/api/requests/", "/api/requests/export.csv"]
    paths += [f"/api/requests/export.{kind}?texts=true" for kind in ("csv", "jsonl")]

    def shows_secret(client):
        pages = [client.get(path).text for path in paths]
        assert all("answered 400" in page for page in pages)
        return {secret in page for page in pages}

    assert secret in reply.text and (shows_secret(front.operator), shows_secret(watcher)) == ({True}, {False})
    with front.admin("watcher") as browser:
        page = browser.get(f"/admin/requests_app/request/{request_id}/change/").text
        assert "answered 500" in page and secret not in page
    assert front.run("prune", "--older-than=0").returncode == 0
    assert shows_secret(front.operator) == {False} and secret not in front.log


def test_an_engine_whose_upstream_is_down_says_so_and_takes_no_work(front, scripted):
    scripted.play(text("Back") + finish(2))
    scripted.is_down = True
    until(lambda: scripted.refused_probes > 1 and state(front, "scripted") == "loading")
    with front.operator.stream("POST", CHAT, json=SCRIPTED | {"stream": True}) as response:
        assert front.operator.record(response.headers["X-Request-Id"])["attempts"] == 0
        scripted.is_down = False
        assert text_of(events(response)) == "Back"


@pytest.mark.slow
def test_a_bad_upstream_is_refused_at_the_start_in_one_line(front, scripted):
    done = front.run("engine", f"--model={SMOL}", "--upstream=http://olga:hunter2@127.0.0.1")
    assert (done.returncode, "REINS_UPSTREAM_KEY" in done.stderr, "hunter2" in done.stderr) == (2, True, False)
    done = front.run("engine", f"--model={SMOL}", f"--upstream={scripted.url}", REINS_UPSTREAM_KEY="wrong")
    assert (done.returncode, "answered 401" in done.stderr.splitlines()[-1]) == (3, True)
    done = front.run("engine", f"--model={SMOL}", f"--upstream={scripted.url}")
    assert (done.returncode, "has no key for it" in done.stderr.splitlines()[-1]) == (3, True)
