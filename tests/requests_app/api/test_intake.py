"""Calls that arrive together are prepared together, and none is the worse for it."""

import asyncio
import threading
from functools import partial

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from requests_app.admission import catalog
from requests_app.api import intake
from requests_app.auth import keys
from requests_app.auth.callers import Caller
from requests_app.core import shared_reads
from requests_app.core.errors import ApiError
from requests_app.core.sharing import owner
from requests_app.models import ApiKey, Team


async def prepare(user, secret, job):
    owner.set(user)
    return await intake.prepare(100, secret, job)


def outcome(secret):
    try:
        caller = Caller.with_key(secret)
    except ApiError as error:
        return error.code
    return caller.user.username, [(each.max_live_requests, each.models) for each in caller.limited]


def test_a_batch_reads_all_of_its_keys_and_the_engines_with_two_statements(world, monkeypatch):
    monkeypatch.setattr(shared_reads, "FRESH_SECONDS", 3600)
    team = Team.objects.create(name="team", max_live_requests=7)
    users = [User.objects.create(username=f"user {number}") for number in range(20)]
    secrets = [keys.issue(user, "test", team=team, models=["m"])[1] for user in users] + ["unknown"]
    statements = []

    def job(secret):
        with CaptureQueriesContext(connection) as captured:
            catalog._recent_engines()
            found = outcome(secret)
        statements.extend(captured)
        return found

    async def calls():
        return await asyncio.gather(*(prepare(1, secret, partial(job, secret)) for secret in secrets))

    monkeypatch.setattr(intake, "PATIENCE_SECONDS", 3600)
    monkeypatch.setattr("requests_app.auth.callers._record_use", lambda key: None)
    assert asyncio.run(calls()) == [*((user.username, [(None, ["m"]), (7, None)]) for user in users), "invalid_api_key"]
    assert len(statements) == 2


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda: ApiKey.objects.update(revoked_at=timezone.now()), "invalid_api_key"),
        (lambda: User.objects.update(is_active=False), "invalid_api_key"),
        (lambda: ApiKey.objects.update(models=["other"]), ("ana", [(None, ["other"]), (None, None)])),
        (lambda: Team.objects.update(max_live_requests=1), ("ana", [(None, None), (1, None)])),
    ],
    ids=["revoked", "disabled", "a key's models", "a team's quota"],
)
def test_a_change_holds_for_the_next_call_even_while_an_earlier_batch_is_under_way(
    world, monkeypatch, change, expected
):
    monkeypatch.setattr(shared_reads, "FRESH_SECONDS", 3600)
    secret = keys.issue(world.caller.user, "test", team=Team.objects.create(name="team"))[1]
    has_read, go_on = threading.Event(), threading.Event()

    def slow():
        found = outcome(secret)
        has_read.set()
        go_on.wait()
        return found

    async def calls():
        earlier = asyncio.create_task(prepare(1, secret, slow))
        try:
            await asyncio.to_thread(lambda: (has_read.wait(), change()))
            later = await prepare(2, secret, partial(outcome, secret))
        finally:
            go_on.set()
        return await earlier, later

    assert asyncio.run(calls()) == (("ana", [(None, None)] * 2), expected)


@pytest.mark.parametrize("order", [1, -1], ids=["after it", "before it"])
def test_a_slow_call_does_not_hold_up_another_users_in_its_batch(order):
    go_on = threading.Event()

    async def calls():
        jobs = [("slow", go_on.wait), ("quick", owner.get)][::order]
        tasks = {user: asyncio.create_task(prepare(user, "", job)) for user, job in jobs}
        try:
            return await asyncio.wait_for(tasks["quick"], 30)
        finally:
            go_on.set()
            await tasks["slow"]

    assert asyncio.run(calls()) == "quick"


def test_a_call_that_fails_or_leaves_does_not_touch_the_others():
    ran = []

    async def calls():
        jobs = [partial(ran.append, "left"), partial(int, "no number"), partial(int, "7")]
        tasks = [asyncio.create_task(prepare(1, "", job)) for job in jobs]
        await asyncio.sleep(0)
        tasks[0].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    async def after_another_batch():
        await prepare(1, "", int)
        return await calls()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intake, "GATHER_SECONDS", 0.5)
        assert list(map(type, asyncio.run(after_another_batch()))) == [asyncio.CancelledError, ValueError, int]
    assert not ran
