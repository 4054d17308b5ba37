"""Idempotency-Key, over real connections."""

import pytest

from tests.harness.site import ENDLESS, events, text_of, unique

PROMPT = {"prompt": "Once"}
ONCE = PROMPT | {"max_tokens": 5}


@pytest.fixture
def key():
    return {"Idempotency-Key": unique()}


@pytest.mark.both_databases
def test_a_repeated_call_gets_the_same_reply_and_runs_once(ana, key, meanwhile):
    body = ONCE | {"request_id": unique()}
    calls = [meanwhile(ana.post, "/v1/completions", json=body, headers=key) for _ in range(8)]
    replies = [call.result().json() for call in calls] + [ana.post("/v1/completions", json=body, headers=key).json()]
    assert all(reply == replies[0] for reply in replies)
    assert [row["id"] for row in ana.rows(label=body["request_id"])] == [replies[0]["id"]]


def test_a_repeated_stream_is_replayed_from_its_start(ana, key):
    body = ONCE | {"stream": True, "stream_options": {"include_usage": True}}
    first, second = (list(events(ana.post("/v1/completions", json=body, headers=key))) for _ in range(2))
    assert (text_of(first), first[-2]) == (text_of(second), second[-2])


@pytest.mark.parametrize("body", [ONCE, [ONCE, ONCE]], ids=["one", "a list"])
def test_a_repeated_background_call_gets_the_same_records(ana, key, body):
    first, second = (ana.post("/api/requests/", json=body, headers=key).json() for _ in range(2))
    assert [r["id"] for r in first.get("results", [first])] == [r["id"] for r in second.get("results", [second])]


def test_only_the_latest_joiners_disconnect_aborts_and_then_a_retry_starts_anew(site, key):
    ana, other = site.operator, site.another_web()
    with (
        ana.streaming(PROMPT, key) as first,
        ana.streaming(PROMPT, key) as second,
        other.streaming(PROMPT, key) as latest,
    ):
        assert first.id == second.id == latest.id
        first.response.close()
        # Disconnects are handled in order. So once this later request has ended, the first one has been handled too.
        with ana.streaming(PROMPT) as marker:
            pass
        ana.ended(marker.id)
        ana.grows(first.id)
        latest.response.close()
        record = ana.ended(first.id)
        assert (record["abort_reason"], record["choices"][0]["text"]) == ("disconnect", text_of(list(second.events)))
    with ana.streaming(PROMPT, key) as anew:
        assert anew.id != first.id
    other.process.terminate()


def test_a_retry_cannot_undo_an_operators_abort(site, ana, key, meanwhile):
    body = ONCE | ENDLESS | {"request_id": unique()}
    call = meanwhile(ana.post, "/v1/completions", json=body, headers=key)
    site.operator.abort(ana.generating(body["request_id"]))
    again = ana.post("/v1/completions", json=body, headers=key)
    assert (again.status_code, again.json()) == (410, call.result().json())


def test_a_key_belongs_to_its_first_admitted_body(ana, key):
    assert ana.post("/v1/completions", json=ONCE | {"n": 0}, headers=key).json()["error"]["param"] == "n"
    assert ana.post("/v1/completions", json=ONCE, headers=key).status_code == 200
    for route, body in (("/v1/completions", ONCE | {"n": 2}), ("/api/requests/", ONCE)):
        refused = ana.post(route, json=body, headers=key)
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "idempotency_key_reused")
        assert ana.record(refused.headers["X-Request-Id"])["status"] == "rejected"
    too_long = ana.post("/v1/completions", json=ONCE, headers={"Idempotency-Key": "x" * 256})
    assert (too_long.status_code, too_long.json()["error"]["param"]) == (400, "Idempotency-Key")


@pytest.mark.slow
def test_a_retry_joins_even_if_its_body_would_no_longer_be_admitted(site, key):
    body, stricter = ONCE | {"n": 2}, site.another_web(REINS_MAX_N="1")
    first = site.operator.post("/v1/completions", json=body, headers=key).json()
    assert stricter.post("/v1/completions", json=body, headers=key).json() == first
    stricter.process.terminate()
