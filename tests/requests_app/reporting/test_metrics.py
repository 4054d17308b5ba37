"""The metrics that the alert rules read."""

from datetime import timedelta
from decimal import Decimal

from django.utils import timezone

from requests_app.auth import throttle
from requests_app.lifecycle import housekeeping, settling
from requests_app.models import Batch, Delivery, File, Process, Request, Team
from requests_app.reporting.metrics import RecordCollector


def metric(name, **labels):
    samples = [sample for family in RecordCollector().collect() for sample in family.samples]
    [value] = [each.value for each in samples if (each.name, each.labels) == (f"reins_{name}", labels)]
    return value


def test_each_lost_engine_counts_once_and_an_orderly_stop_never(world, sent_notices):
    engine = Process.objects.filter(pk=world.engine.pk)
    housekeeping.release(engine)
    assert metric("engines_lost_total", model="m") == 0
    for losses in (1, 2):
        engine.update(stopped_at=None)  # as when the next engine takes the row over
        housekeeping.release(engine, "was killed")
        housekeeping.release(engine, "stopped answering")
        assert metric("engines_lost_total", model="m") == losses


def test_cost_and_a_teams_spending_are_the_same_before_and_after_settling(world, sent_notices):
    team = Team.objects.create(name="search", budget_per_month=Decimal(2))
    Team.objects.create(name="unlimited")
    assert metric("cost_total", model="m") == metric("team_spent", team="search") == 0
    world.append(world.start(), ["a"], complete=True)
    Request.objects.update(cost=1_500_000_000_000, team=team)
    for _ in range(2):
        assert metric("cost_total", model="m") == metric("team_spent", team="search") == 1.5
        settling.settle(100)
    assert Request.objects.get().settled
    assert metric("team_budget", team="search") == 2


def test_backlogs_count_only_what_is_still_waiting(world, sent_notices):
    now = timezone.now()
    owned = {"user": world.caller.user, "created_at": now}
    file = File.objects.create(**owned)
    for name, hours, finished_at in ("near", 0.5, None), ("far", 5, None), ("ended", 0.5, now):
        times = {"expires_at": now + timedelta(hours=hours), "finished_at": finished_at}
        batch = Batch.objects.create(public_id=name, input_file=file, total=10, completed=2, failed=1, **times, **owned)
    assert [metric(name) for name in ("unfinished_batches", "unfinished_batch_lines", "batches_near_expiry")] == [
        2,
        14,
        1,
    ]

    assert metric("oldest_queued_seconds", model="m") == 0
    for hours, fields in (1, {}), (2, {"batch": batch}), (3, {"attempts": 1}):
        Request.objects.filter(pk=world.admit().pk).update(created_at=now - timedelta(hours=hours), **fields)
    assert 3600 <= metric("oldest_queued_seconds", model="m") < 7200

    for number, status in enumerate(["pending", "pending", "failed", "delivered"]):
        due_at = now if status == "pending" else None
        Delivery.objects.create(webhook_id=1, event_id=number, data={}, created_at=now, status=status, due_at=due_at)
    assert [metric("webhook_deliveries", status=status) for status in ("pending", "failed")] == [2, 1]

    throttle.begin(throttle.Attempt("ana", None, None))
    assert metric("failed_sign_ins") == 1
