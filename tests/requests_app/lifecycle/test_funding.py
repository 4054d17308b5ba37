"""Batches under budgets, with the engine's part played by hand and a clock that can move."""

from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from requests_app.api.batches import circumstances, runner
from requests_app.auth import keys
from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.lifecycle import batches, files, gate, settling, transitions
from requests_app.models import ApiKey, Batch, Price, Process, Request
from requests_app.reporting import usage

LIMITS = [("tokens_per_day", 1), ("budget_per_month", 31)]  # each with the days after which it has renewed


class Shop:
    """Every token costs 1, and every prompt has 3."""

    def __init__(self, world, monkeypatch):
        self.world, self.ahead = world, timedelta()
        Price.objects.create(model="m", input=Decimal(10**6), output=Decimal(10**6))
        lock, now = gate.lock_shared, database.now
        monkeypatch.setattr(gate, "lock_shared", lambda: (lock(), database.now())[1])
        monkeypatch.setattr(database, "now", lambda: now() + self.ahead)

    def start(self, count, max_tokens, **limits):
        """A batch whose lines are all queued."""
        user = self.world.caller.user
        caller = Caller(user, keys.issue(user, "test", **limits)[0])
        file = files.create(user=user, is_whole=True, lines=count)
        batch = batches.create(caller, file, timedelta(days=99), endpoint="/v1/completions")
        prepared = [self.world.prepare(max_tokens=max_tokens, batch=batch.pk, background=True) for _ in range(count)]
        batches.take(batch, caller, [(files.Line(n, str(n), None, b""), each) for n, each in enumerate(prepared)])
        return batch

    def claim(self):
        return transitions.claim_lines(self.world.engine, 99, Request.objects.all())

    def run(self, length):
        """Runs lines to this length, a token each in turn, until no more can start."""
        while claims := self.claim():
            for at in range(length):
                for claim in [each for each in claims if each.request.completion_tokens <= at]:
                    end = {"complete": True, "finish_reason": "stop"} if at == length - 1 else {}
                    progress = replace(self.world.progress(claim, "a", at, **end), new_tokens=1)
                    transitions.append(self.world.engine, [progress])

    def waiting(self, batch):
        """Lets the batch's runner work until it rests."""
        Process.objects.update(beat_at=timezone.now())
        run = runner.BatchRun(batch.pk, batch.user_id, self.world.web, lambda user: 1)
        while not (run.step() or run.is_over):
            pass
        return Batch.objects.get(pk=batch.pk).waiting


@pytest.fixture
def shop(world, sent_notices, monkeypatch):
    return Shop(world, monkeypatch)


def lengths():
    return list(Request.objects.order_by("pk").values_list("completion_tokens", flat=True))


def tokens_by_day():
    return [row["prompt_tokens"] + row["completion_tokens"] for row in usage.report(["day"], {}, None)]


@pytest.mark.parametrize(("limit", "days"), LIMITS)
def test_a_limit_pays_for_whole_lines_and_the_rest_go_on_when_it_renews(shop, limit, days):
    batch = shop.start(6, 7, **{limit: 45})
    shop.run(7)
    assert (lengths(), "has 5 left" in shop.waiting(batch)) == ([7] * 4 + [0] * 2, True)
    assert Request.objects.filter(started_at=None).count() == 2
    shop.ahead = timedelta(days=days)
    assert shop.waiting(batch) is None
    shop.run(7)
    assert (lengths(), tokens_by_day()) == ([7] * 6, [40, 20])
    settling.settle(1000)
    noon = usage.midnight(database.now().date()) + timedelta(microseconds=1)
    assert (tokens_by_day(), next(usage.report([], {"created_after": noon}, None))["requests"]) == ([40, 20], 2)


@pytest.mark.parametrize(("limit", "days"), LIMITS)
def test_a_line_that_was_cut_keeps_its_tokens_and_counts_whole_in_the_next_period(shop, limit, days):
    batch = shop.start(2, None, **{limit: 90})
    shop.run(50)
    assert (lengths(), "has 0 left" in shop.waiting(batch)) == ([50, 34], True)
    shop.ahead = timedelta(days=days)
    shop.waiting(batch)
    shop.run(50)
    assert (lengths(), tokens_by_day()) == ([50, 50], [53, 53])


def test_lines_with_no_max_tokens_run_together_once_their_usual_length_is_known(shop):
    batch = shop.start(9, None, tokens_per_day=500)
    [first] = shop.claim()
    assert shop.claim() == []
    shop.world.append(first, "abc", complete=True, finish_reason="stop")
    Batch.objects.filter(pk=batch.pk).update(completed=1, completion_tokens=3)
    assert len(shop.claim()) == 8


def test_batches_that_wait_cost_an_engine_nothing_and_their_runner_is_not_woken(shop):
    def claim_queries():
        with CaptureQueriesContext(connection) as queries:
            assert shop.claim() == []
        return len(queries)

    idle, waiting = claim_queries(), [shop.start(2, 7, tokens_per_day=8) for _ in range(5)]
    shop.claim()
    assert all("quota" in shop.waiting(batch) for batch in waiting)
    assert (claim_queries(), Request.objects.queued().count()) == (idle, 0)
    before = circumstances.of_batches(shop.world.web.pk)
    shop.world.start()
    ApiKey.objects.filter(pk=waiting[0].key_id).update(tokens_per_day=99)
    after = circumstances.of_batches(shop.world.web.pk)
    assert [pk for pk in before if before[pk] != after[pk]] == [waiting[0].pk]
    shop.ahead = timedelta(days=1)
    assert all(seen != after[pk] for pk, seen in circumstances.of_batches(shop.world.web.pk).items())


def test_a_waiting_batch_ends_when_its_key_is_revoked(shop):
    batch = shop.start(2, 7, tokens_per_day=8)
    shop.claim()
    ApiKey.objects.update(revoked_at=timezone.now())
    shop.waiting(batch), shop.waiting(batch)
    assert Batch.objects.values_list("status", "failed").get() == ("cancelled", 2)


def test_a_batch_says_that_its_model_is_no_longer_served(shop):
    batch = shop.start(2, 7)
    assert shop.waiting(batch) is None
    Process.objects.engines().update(stopped_at=timezone.now())
    assert shop.waiting(batch) == "No engine is serving m: its state is `stopped`."
