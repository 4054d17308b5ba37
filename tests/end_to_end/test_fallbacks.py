"""`fallbacks`, from a chat upstream and from a model that cannot load to models on the fake backend."""

import pytest
from anthropic import Anthropic

from benchmarks import fake
from benchmarks.services import until
from reins.supervisor import config
from tests.harness import scripted_upstream as script
from tests.harness.site import HELLO, Site

pytestmark = pytest.mark.both_databases

LONG = [{"role": "user", "content": "word " * 200}]
FINE = [*script.deltas("Hi"), *script.end_chat()]


@pytest.fixture(scope="module")
def upstream():
    with script.ScriptedUpstream() as server:
        yield server


@pytest.fixture(scope="module")
def site(tmp_path_factory, upstream):
    folder = tmp_path_factory.mktemp("fallbacks")
    with Site(folder, **fake.variables(), HOSTED_KEY=script.KEY, REINS_END_USER_HEADER="X-Person") as site:
        hosted = {"upstream": upstream.url, "upstream_api": "chat", "upstream_key_env": "HOSTED_KEY"}
        site.serve_config(
            {"model": "hosted", "fallbacks": ["broken", "little", "large"], **hosted},
            {"model": str(folder / "missing"), "served_model_name": "broken", "fallbacks": ["small"]},
            {"model": "small", "aliases": ["little"], "max_model_len": 128, "fallbacks": ["large"]},
            {"model": "large", "aliases": ["big:latest"]},
            {"model": "first", "fallbacks": ["hosted"], **hosted},
        )
        until(
            lambda: (
                site.states() == dict.fromkeys(["hosted", "small", "large", "first"], "ready") | {"broken": "failed"}
            )
        )
        for model, price in ("hosted", "9"), ("small", "1"):
            site.operator.post("/api/prices/", json={"model": model, "input": price, "output": price})
        yield site


def chat(client, model, messages=HELLO):
    return client.post("/v1/chat/completions", json={"model": model, "messages": messages, "max_tokens": 2})


def answerer(client, model, messages=HELLO):
    reply = chat(client, model, messages)
    if reply.status_code != 200:
        return reply.json()["error"]["code"]
    assert client.record(reply.json()["id"])["model"] == reply.json()["model"]
    return reply.json()["model"]


def test_a_model_that_cannot_load_or_hold_the_prompt_is_answered_for(site):
    client = site.operator
    assert [answerer(client, "broken"), answerer(client, "small"), answerer(client, "small", LONG)] == [
        "small",
        "small",
        "large",
    ]
    assert answerer(client, "broken", LONG) == "model_unavailable"  # the fallback's own fallbacks are not followed
    assert client.post("/v1/completions", json={"model": "small", "prompt": [5] * 200}).status_code == 400


def test_an_ollama_call_falls_back_and_names_the_model_that_answered(site, upstream):
    upstream.answer(lambda body: script.refusal(429, retry_after="0"))
    *_, last = site.operator.ollama().chat("hosted:latest", HELLO, options={"num_predict": 2}, stream=True)
    assert (last.model, last.eval_count) == ("small", 2)


def test_a_request_that_falls_back_still_shares_no_prefix_with_another_person(site, upstream):
    def cached(person):
        body = {"model": "hosted", "messages": [{"role": "user", "content": "sea " * 40}], "max_tokens": 1}
        reply = site.operator.post("/v1/chat/completions", json=body, headers={"X-Person": person}).json()
        return reply["model"], reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    upstream.answer(lambda body: script.refusal(429, retry_after="0"))
    assert [cached(person) for person in ("ida", "ida", "jo")] == [("small", False), ("small", True), ("small", False)]


def test_the_tag_latest_may_be_added_to_a_name_or_left_out(site):
    names = ["little:latest", "big", "big:latest", "little:1b"]
    assert [answerer(site.operator, name) for name in names] == ["small", "large", "large", "model_not_found"]


def test_a_fallback_obeys_the_callers_models_and_budget(site):
    narrow, budgeted = site.operator.new_key("ana", models=["small"]), site.operator.new_key("bo", budget_per_month="1")
    assert [answerer(each, "small", LONG) for each in (narrow, budgeted)] == ["context_length_exceeded"] * 2
    assert answerer(narrow, "broken") == "permission_denied"


def test_a_request_that_waits_for_an_engine_moves_when_that_is_paused(site):
    client = site.operator
    [engine] = [each["id"] for each in site.engines() if each["model"] == "small"]
    client.pause(engine=engine)
    try:
        assert answerer(client, "small") == "large"
    finally:
        client.resume(engine=engine)
    assert answerer(client, "small") == "small"


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_that_its_upstream_turns_away_is_charged_at_its_fallbacks_price(site, upstream, status):
    client = site.operator
    until(lambda: site.states()["hosted"] == "ready")
    upstream.answer(lambda body: script.refusal(status, retry_after="1"))
    reply = chat(client, "hosted").json()
    record = client.record(reply["id"])
    assert (reply["model"], record["model"], record["counts_estimated"]) == ("small", "small", False)
    assert float(record["cost"]) == reply["usage"]["total_tokens"] / 1e6
    assert [event["kind"] for event in record["events"]][-3:] == ["queued", "running", "completed"]
    assert record["events"][-3]["cause"] == "hosted could not answer, so the request went to small."
    assert answerer(client, "hosted", LONG) == "large"


def test_each_apis_stream_names_the_model_that_answered(site, upstream):
    upstream.answer(lambda body: script.refusal(429, retry_after="0"))
    openai = site.operator.openai()
    anthropic = Anthropic(base_url=site.url, api_key=openai.api_key, max_retries=0)
    chunks = openai.chat.completions.create(model="hosted", messages=HELLO, max_tokens=2, stream=True)
    assert {chunk.model for chunk in chunks} == {"small"}
    events = openai.responses.create(model="hosted", input="Hi", max_output_tokens=16, stream=True)
    assert {event.response.model for event in events if hasattr(event, "response")} == {"small"}
    with anthropic.messages.stream(model="hosted", messages=HELLO, max_tokens=2) as stream:
        assert stream.get_final_message().model == "small"


def test_what_an_upstream_has_begun_or_has_found_wrong_is_not_moved(site, upstream):
    upstream.answer(lambda body: script.deltas("Hel"))
    until(lambda: answerer(site.operator, "hosted") == "upstream_error")
    upstream.answer(lambda body: script.refusal(400, "No such parameter."))
    refused = chat(site.operator, "hosted")
    assert (refused.status_code, "No such parameter" in refused.text) == (400, True)


def test_a_caller_with_no_fallback_gets_the_upstreams_own_refusal(site, upstream):
    upstream.answer(lambda body: script.refusal(402, "No balance."))
    refused = chat(site.operator.new_key("cy", models=["hosted", "broken"]), "hosted")
    assert (refused.json()["model"], "No balance" in refused.json()["error"]["message"]) == ("hosted", True)


@pytest.mark.parametrize("status", [400, 402])
def test_a_request_that_no_fallback_takes_goes_back_to_wait_for_its_own_model(site, upstream, status):
    upstream.play(script.refusal(429, retry_after="0"), script.refusal(status), FINE)
    assert answerer(site.operator, "first") == "first"
    assert [body["model"] for body in upstream.bodies] == ["first", "hosted", "first"]


def test_the_last_fallback_is_waited_for_and_its_refusal_is_not_the_callers_error(site, upstream):
    upstream.play(script.refusal(402), script.refusal(429, retry_after="0"), FINE)
    assert answerer(site.operator, "first") == "hosted"
    upstream.answer(lambda body: script.refusal(402, f"{body['model']} has no balance."))
    assert "first has no balance" in chat(site.operator, "first").json()["error"]["message"]


def test_a_websocket_names_the_model_that_answered(site, upstream):
    upstream.answer(lambda body: script.refusal(402))
    with site.operator.websocket() as socket:
        done = socket.expect("done", id=socket.generate(model="hosted", messages=HELLO, max_tokens=2))
    assert done["model"] == "small"


@pytest.mark.parametrize("names", ['["a"]', '["c"]', '"b"'])
def test_a_fallback_must_be_another_model_of_the_file(tmp_path, names):
    (path := tmp_path / "reins.toml").write_text(f'[[models]]\nmodel="a"\nfallbacks={names}\n[[models]]\nmodel="b"')
    with pytest.raises(config.ConfigError, match="model 1: `fallbacks`"):
        config.read(path)
