"""How the upstream engine shares its slots, backs off, and keeps one request's trouble from the others."""

import itertools
import re
import threading
import time
from email.utils import formatdate

import pytest

from inference.upstream import backoff, relay
from tests.harness.scripted_upstream import WAIT, finish, refusal, text, tokens

BAD, GOOD = [6], [7]
ENDLESS = itertools.repeat(b"x" * 2**16)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_SECONDS", 0.01)
    monkeypatch.setattr(backoff, "PACE_SECONDS", 0.01)
    monkeypatch.setattr("inference.upstream.engine.FAILURE_SECONDS", 0.01)


def counting(body, most=None):
    """A model whose next token is 100 plus the length so far, so that a lost or repeated token shows."""
    start = 100 + len(body["prompt"])
    return tokens(range(start, start + (most or body["max_tokens"])))


@pytest.mark.parametrize("status", [429, 503, 529])
def test_an_overloaded_upstream_is_asked_again_and_the_request_has_no_failure(rig_for, status):
    rig = rig_for()
    rig.upstream.play(*[status] * 5, text("Hello") + finish(2))
    assert rig.run().texts == ["Hello", ""]
    assert rig.engine.check_health() and len(rig.upstream.bodies) == 6


@pytest.mark.parametrize("as_date", [False, True])
def test_no_call_is_made_before_retry_after(rig_for, as_date):
    rig, due = rig_for(), int(time.time()) + 2
    rig.upstream.play(refusal(429, Retry_After=formatdate(due, usegmt=True) if as_date else "1"), finish(1))
    assert rig.run().finish_reason == "stop"
    assert rig.upstream.times[1] >= (due if as_date else rig.upstream.times[0] + 1)


def test_a_refused_request_holds_no_slot_and_its_wait_has_a_reason_and_a_bound(rig_for):
    rig = rig_for(slots=1)
    rig.upstream.answer(lambda body: refusal(429, Retry_After="50") if body["prompt"] == BAD else finish(1))
    rig.add("refused", BAD, n=64)
    rig.until(lambda: rig.engine.capacity().admits(0, 1))
    assert rig.run(prompt=GOOD).finish_reason == "stop"
    assert ([body["prompt"] for body in rig.upstream.bodies], len(rig.engine)) == ([BAD, GOOD], 0)
    [wait] = rig.waits
    assert re.fullmatch(
        r".* answered 429, so it is asked again in 5\d\.\d s, and for at most \d+ s more: No\.", wait.message
    )
    assert (wait.is_unbilled, rig.failures) == (True, {})


@pytest.mark.parametrize("script", [refusal(429, Retry_After="3000"), refusal(429, "Insufficient balance"), 401, 404])
def test_what_waiting_would_not_cure_is_left_to_another_upstream_at_once(rig_for, script):
    rig = rig_for()
    rig.upstream.play(script, finish(1))
    failure = rig.run()
    assert (failure.kind, failure.is_unbilled, len(rig.upstream.bodies)) == ("declined", True, 1)
    assert rig.engine.fault.startswith("The upstream answered 4")
    assert (rig.run().finish_reason, rig.engine.fault) == ("stop", None)


def test_a_prompt_that_the_upstream_has_cut_is_an_error(rig_for):
    rig = rig_for()
    rig.upstream.play([*text("One"), {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 40}}])
    assert rig.run(prompt=[5] * 100).code == "context_length_exceeded"


def test_an_overload_in_the_middle_of_a_stream_loses_and_repeats_nothing(rig_for):
    rig = rig_for("vllm")
    rig.upstream.answer(lambda body: [*counting(body, 3), {"error": {"message": "The queue is full.", "code": 503}}])
    assert rig.run(max_tokens=10).tokens == list(range(101, 111))

    rig = rig_for()
    rig.upstream.play([*text('{"a"'), {"error": {"code": 429}}], text("{", '"a": 1}') + finish(4))
    output = rig.run(schema={"type": "object"})
    assert ("".join(output.texts), output.token_count) == ('{"a": 1}', 4)


def test_a_count_stays_an_estimate_if_an_interrupted_call_gave_none(rig_for):
    rig = rig_for()
    rig.upstream.play([*text("One", counted=False), {"error": {"code": 503}}], text(" two") + finish(2))
    output = rig.run()
    assert ("".join(output.texts), output.token_count, output.is_estimate) == ("One two", 3, True)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (refusal(422, "Bad."), "answered 422: Bad."),
        ((400, ENDLESS), "answered 400."),
        ([{"error": {"message": "Bad.", "code": 400}}], "sent an error: Bad."),
        ([b"data: {broken\n\n"], "not JSON"),
        ([b"data: " + b"[" * 100_000 + b"\n"], "not JSON"),
        (ENDLESS, "a line has more than"),
        (itertools.repeat({"choices": [{"text": "endless " * 1000}]}), "more text than"),
        (tokens([-1]), "not in the vocabulary"),
        ([{"choices": [{"text": 5}]}], "wrong shape"),
    ],
    ids=range(9),
)
def test_a_refusal_or_an_unreadable_reply_fails_only_its_request(rig_for, script, cause):
    rig, release = rig_for(), threading.Event()

    def neighbour():
        yield from text("One")
        release.wait()
        yield from finish(2)

    rig.upstream.answer(lambda body: script if body["prompt"] == BAD else neighbour())
    rig.add("neighbour", GOOD)
    failure = rig.run(prompt=BAD)
    release.set()
    assert (failure.kind, failure.code, cause in failure.message) == ("final", "upstream_error", True)
    assert rig.engine.capacity().admits(0, 1) and rig.ending("neighbour").texts == ["One", ""]


def test_an_exception_in_one_choice_fails_only_its_request_and_is_logged_without_its_text(rig_for, monkeypatch, caplog):
    rig, take = rig_for(), relay.Relay._take
    monkeypatch.setattr(relay.Relay, "_take", lambda self, chunk: take(self, chunk) if self.owner else {}[chunk.text])
    rig.upstream.answer(lambda body: text("Private") + finish(2))
    rig.add("neighbour", owner=1)
    failure = rig.run(n=2)
    assert (failure.kind, failure.code, rig.ending("neighbour").finish_reason) == ("final", "engine_error", "stop")
    assert "KeyError" in caplog.text and "Private" not in caplog.text + failure.message


def test_a_request_that_a_living_upstream_keeps_failing_never_stops_the_claims(rig_for):
    rig = rig_for()
    rig.upstream.answer(lambda body: 500)
    for attempt in range(4):
        rig.add(f"request/{attempt}")
        rig.ending(f"request/{attempt}")
        assert rig.engine.capacity().idle
    assert [failure.kind for failure in rig.failures.values()] == ["blameless"] * 3 + ["final"]

    rig.upstream.is_down = True
    assert (rig.run().kind, rig.engine.check_health()) == ("suspect", False)


def test_a_user_with_every_slot_yields_one_and_loses_no_token(rig_for):
    rig, release = rig_for("vllm"), threading.Event()

    def script(body):
        yield from counting(body, 3)
        if body["prompt"] == BAD:
            release.wait()
        yield from counting(body)[3:]

    rig.upstream.answer(script)
    rig.add("many", BAD, owner=1, n=8, max_tokens=6)
    rig.until(lambda: sum(len(output.tokens) for output in rig.outputs.values()) == 12)
    capacity = rig.engine.capacity()
    assert (capacity.admits(0, 1, owner=2), capacity.admits(0, 1, owner=1)) == (True, False)
    assert rig.run(prompt=GOOD, owner=2, max_tokens=4).finish_reason == "length"
    release.set()
    rig.until(lambda: not len(rig.engine))
    assert [rig.outputs["many", index].tokens for index in range(8)] == [list(range(101, 107))] * 8
    assert len(rig.upstream.bodies) == 10


@pytest.mark.parametrize("params", [{"schema": {}}, {"presence_penalty": 1}])
def test_choices_that_cannot_be_interrupted_leave_a_slot_free(rig_for, params):
    rig = rig_for()
    rig.upstream.answer(lambda body: [*text("["), WAIT] if body["prompt"] == BAD else text("1") + finish(2))
    rig.add("many", BAD, owner=1, n=4096, **params)
    rig.until(lambda: len(rig.outputs) == 3)
    assert rig.engine.capacity().admits(0, 1, owner=2)
    assert rig.run(prompt=GOOD, owner=2, **params).finish_reason == "stop"
    assert (len(rig.upstream.bodies), rig.upstream.hang_ups.empty()) == (4, True)
