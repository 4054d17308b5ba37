import random
from collections import defaultdict
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction

import pytest
from django.contrib.auth.models import User

from requests_app.auth import keys
from requests_app.core.errors import ApiError
from requests_app.lifecycle import settling
from requests_app.models import Body, Chunk, Request, Team
from requests_app.operations import retention
from requests_app.reporting import counts, usage
from requests_app.streaming import snapshots

START = datetime(2026, 1, 30, tzinfo=UTC)
VALUES = {
    "day": lambda r: f"{r.created_at:%Y-%m-%d}",
    "month": lambda r: f"{r.created_at:%Y-%m}",
    "team": lambda r: r.team and r.team.name,
    "user": lambda r: r.user.username,
    "key": lambda r: r.key and r.key.public_id,
    "end_user": lambda r: r.end_user,
    "model": lambda r: r.model,
    "status": lambda r: r.status,
}


@pytest.fixture
def records(world):
    """Four days across a month's end. Some are settled, some have only ended, and some are live."""
    pick = random.Random(1).choice
    users = [world.caller.user, User.objects.create(username="ben")]
    made = {user: [None, keys.issue(user, "test")[0]] for user in users}
    teams, rows = [None, Team.objects.create(name="red"), Team.objects.create(name="blue")], []
    for number in range(300):
        user, status, at = (
            pick(users),
            pick(["completed", "failed", "queued"]),
            START + pick(range(16)) * timedelta(hours=6),
        )
        rows.append(
            Request(
                **{"public_id": f"cmpl-{number}", "user": user, "key": pick(made[user]), "status": status},
                **{"end_user": pick([None, "eve", "\0\ud83d"]), "model": pick(["m", "n"]), "revision": world.revision},
                **{"choice_count": 1, "prompt_tokens": pick(range(99)), "completion_tokens": pick(range(99))},
                **{"created_at": at, "started_at": pick([at, None]), "error": {}},
                team=pick(teams),
                cost=pick([None, 1, 999_999, 10**6, 9 * 10**18 + 7]),  # Two of the last would overflow a plain sum.
                finished_at=None if status == "queued" else at + timedelta(seconds=pick(range(9))),
            )
        )
    Request.objects.bulk_create(rows[:200])
    settling.settle(1000, requests=70)
    settling.settle(1000, requests=70)
    Request.objects.bulk_create(rows[200:])
    return rows


def summed(records, groups):
    totals = defaultdict(lambda: [0, 0, 0, 0], {} if groups else {(): [0, 0, 0, 0]})
    for r in records:
        for place, amount in enumerate([1, r.prompt_tokens if r.started_at else 0, r.completion_tokens, r.cost or 0]):
            totals[tuple(VALUES[name](r) for name in groups)][place] += amount
    return dict(totals)


def reported(groups, filters):
    rows = list(usage.report(groups, filters, None))
    rows = [row | {"cost": Fraction(row["cost"]) * 10**12} for row in rows]
    return {tuple(row[name] for name in groups): [row[name] for name in (*usage.SUMS, "cost")] for row in rows}


def test_every_report_equals_the_sum_of_its_records(records):
    chance = random.Random(2)
    for _ in range(150):
        groups = chance.sample(usage.GROUPS, chance.randrange(4))
        model = chance.choice(records)
        filters = {name: VALUES[name](model) for name in chance.sample(usage.GROUPS, chance.randrange(3))}
        filters = {name: value for name, value in filters.items() if value}
        expected = [r for r in records if all(VALUES[name](r) == value for name, value in filters.items())]
        for name in {"day", "month"} & filters.keys():
            filters[name] = date.fromisoformat((filters[name] + "-01")[:10])
        for name in chance.sample(["created_after", "created_before"], chance.randrange(3)):
            filters[name] = bound = START + chance.randrange(-2, 34) * timedelta(hours=3)
            expected = [r for r in expected if (r.created_at >= bound) == (name == "created_after")]
        assert reported(groups, filters) == summed(expected, groups), (groups, filters)


def test_a_keys_tokens_for_a_day_are_its_records(records):
    key, today = next(r.key for r in records if r.key), date(2026, 2, 2)
    own = [r for r in records if r.key == key and r.created_at.date() == today]
    Request.objects.filter(started_at=None, settled=False).update(completion_tokens=0)
    [(_, prompt, completion, _)] = reported([], {"key": key.public_id, "day": today}).values()
    assert own and usage.tokens_of(key, today) == prompt + completion


def test_settling_and_deleting_change_no_total_and_a_part_of_a_deleted_day_is_refused(records):
    before = reported(usage.GROUPS, {}), counts.read()
    while settling.settle(1000) | bool(retention.delete_batch(START + timedelta(days=2))):
        pass
    assert Request.objects.count() < len(records)
    assert (reported(usage.GROUPS, {}), counts.read()) == before
    with pytest.raises(ApiError, match="`created_after` falls inside 2026-01-30"):
        reported([], {"created_after": START + timedelta(hours=1)})


def test_blanking_leaves_no_text_and_a_subscriber_that_is_behind_is_told(world):
    claim = world.start(input={"prompt": "secret"})
    world.append(claim, ["a", "b"], complete=True, finish_reason="length")
    settling.settle(1000)
    assert retention.blank_batch(datetime.now(UTC) + timedelta(days=1)) == 1
    assert (list(Body.objects.values_list("input", "params", "prompts")), Chunk.objects.count()) == ([(None,) * 3], 0)
    [snapshot] = snapshots.read_snapshots({claim.request.public_id: [1]}).values()
    assert (snapshot.choices, snapshot.final.error["code"]) == ({}, "texts_blanked")
