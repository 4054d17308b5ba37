"""Random histories of transitions on the real database, beside a plain model of what each must do."""

from dataclasses import dataclass, field

import pytest
from django.db.models import Sum
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from requests_app.lifecycle import housekeeping, settling, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Process, Request
from tests.requests_app.conftest import events_of, with_texts, work_of

ENGINES = st.integers(0, 1)
PICK = st.integers(0, 99)


@dataclass
class Expected:
    public_id: str
    priority: int
    texts: list
    reasons: list
    events: list = field(default_factory=lambda: ["queued"])
    engine: int | None = None
    losses: int = 0

    @property
    def status(self):
        return self.events[-1]

    @property
    def attempts(self):
        return self.events.count("running")

    def end(self, status, reason):
        self.events.append(status)
        self.reasons = [each or reason for each in self.reasons]


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, world, engines, seen):
        super().__init__()
        Request.objects.all().delete()
        self.world, self.engines, self.seen = world, engines, seen
        self.expected = {}
        self.claims = []  # each with its engine; those that are out of date stay, as in an engine that wakes up
        self.last_flush = None

    def having(self, *statuses):
        return [each for each in self.expected.values() if each.status in statuses]

    @rule(sizes=st.lists(st.integers(1, 3), min_size=1, max_size=2), priority=st.integers(0, 1))
    def admit(self, sizes, priority):
        prepared = [self.world.prepare(n=n, priority=priority) for n in sizes]
        transitions.admit(prepared, self.world.caller, None)
        for each, n in zip(prepared, sizes, strict=True):
            self.expected[each.public_id] = Expected(each.public_id, priority, [""] * n, [None] * n)

    @precondition(lambda self: self.having("queued"))
    @rule(engine=ENGINES, sequences=st.integers(1, 5))
    def claim(self, engine, sequences):
        queue = sorted(self.having("queued"), key=lambda each: (-each.losses, each.priority))
        claims = self.world.claim(self.engines[engine], sequences)
        assert [claim.request.public_id for claim in claims] == [each.public_id for each in queue[: len(claims) or 1]]
        assert len(claims) == 1 or not queue[0].losses
        for claim, expected in zip(claims, queue, strict=False):
            expected.events.append("running")
            expected.engine = engine
            unfinished = {i: len(text) for i, text in enumerate(expected.texts) if not expected.reasons[i]}
            assert {choice.index: len(choice.pieces) for choice in work_of(claim).choices} == unfinished
            self.claims.insert(0, (engine, claim))

    @precondition(lambda self: self.claims)
    @rule(pick=PICK, text=st.text("ab\0", min_size=1, max_size=3), finishes=st.booleans())
    def append(self, pick, text, finishes):
        engine, claim = self.claims[pick % len(self.claims)]
        expected = self.expected[claim.request.public_id]
        choice = next((c for c in claim.choices if not expected.reasons[c.number]), claim.choices[0])
        first, total = len(expected.texts[choice.number]), len("".join(expected.texts) + text)
        reason, complete = "stop" if finishes else None, finishes and expected.reasons.count(None) == 1
        progress = self.world.progress(claim, text, first, choice.number, total, complete, True, finish_reason=reason)
        refused = transitions.append(self.engines[engine], [progress])

        is_current = expected.status == "running" and expected.attempts == claim.request.attempts
        assert refused == ([] if is_current else [progress])
        if is_current:
            self.last_flush = self.engines[engine], [progress]
            expected.texts[choice.number] += text
            expected.reasons[choice.number] = reason
            expected.losses = 0
            if complete:
                expected.end("completed", None)
        else:
            self.seen.add("refused")

    @precondition(lambda self: self.last_flush)
    @rule()
    def repeat_a_flush(self):
        transitions.append(*self.last_flush)

    @precondition(lambda self: self.expected)
    @rule(pick=PICK)
    def abort(self, pick):
        expected = list(self.expected.values())[pick % len(self.expected)]
        stopped = transitions.abort(Request.objects.filter(public_id=expected.public_id), AbortCause("disconnect"))
        if expected.status in ("queued", "running"):
            counts = {i: len(text) for i, text in enumerate(expected.texts) if not expected.reasons[i]}
            assert [(s.completion_tokens, s.choices) for s in stopped] == [(len("".join(expected.texts)), counts)]
            expected.end("aborted", "abort")
        else:
            assert stopped == []

    @precondition(lambda self: self.having("running"))
    @rule(engine=ENGINES, crashes=st.booleans(), times=st.integers(1, 4))
    def lose_engine(self, engine, crashes, times):
        for time in range(times):
            if time and self.having("queued"):
                self.claim(engine, 1)
            housekeeping.release(Process.objects.filter(pk=self.engines[engine].pk), "died" if crashes else None)
            for expected in [each for each in self.having("running") if each.engine == engine]:
                expected.losses += crashes
                if expected.losses > 3:
                    expected.end("failed", "error")
                else:
                    expected.events.append("queued")

    @rule(tokens=st.integers(1, 10))
    def compact(self, tokens):
        settling.settle(tokens)

    @invariant()
    def the_record_is_as_expected(self):
        requests = Request.objects.annotate(summed=Sum("choices__completion_tokens")).order_by("pk")
        for request, expected in zip(requests.prefetch_related("choices"), self.expected.values(), strict=True):
            choices = with_texts(request)
            assert [(text, c.finish_reason) for c, text in choices] == list(
                zip(expected.texts, expected.reasons, strict=True)
            )
            assert [event.kind for event in events_of(request)] == expected.events
            assert (request.status, request.attempts) == (expected.status, expected.attempts)
            assert request.completion_tokens == request.summed == len("".join(expected.texts))
            self.seen.add(request.status)


@pytest.mark.parametrize("histories", [12, pytest.param(60, marks=pytest.mark.slow)])
def test_any_history_leaves_the_record_right(world, sent_notices, histories):
    engines, seen = [world.engine, world.add_process("engine", model="m", revision=world.revision)], set()
    run_state_machine_as_test(
        lambda: Lifecycle(world, engines, seen),
        settings=settings(settings.get_profile("seeded"), max_examples=histories, stateful_step_count=30),
    )
    assert seen == {"queued", "running", "completed", "aborted", "failed", "refused"}
