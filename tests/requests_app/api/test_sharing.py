"""While one client's calls hold their threads, another user's call is answered."""

import asyncio
import threading

import pytest
from django.contrib.auth.models import User
from django.test import AsyncClient

from requests_app.api.base import ApiView
from requests_app.auth import keys, owners
from requests_app.auth.callers import Caller


@pytest.fixture
def secrets(world):
    owners._users.clear()
    return [keys.issue(user, "test")[1] for user in (world.caller.user, User.objects.create(username="ben"))]


def post(route, secret, **body):
    call = AsyncClient().post(route, body, "application/json", headers={"Authorization": f"Bearer {secret}"})
    return asyncio.ensure_future(call)


async def answer_during(flood, reached, go_on, call):
    try:
        assert await asyncio.to_thread(reached.wait, 30)
        reply = await asyncio.wait_for(call(), 30)
        assert not any(each.done() for each in flood)
        return reply
    finally:
        go_on.set()
        await asyncio.gather(*flood)


@pytest.mark.parametrize("route", ["/api/requests/", "/tokenize", "/v1/abort_requests"])
def test_a_users_flood_does_not_hold_up_another(secrets, monkeypatch, route):
    reached, go_on, read_body = threading.Event(), threading.Event(), ApiView.read_body

    def slow_for_ana(view, *arguments):
        if view.caller.user.username == "ana":
            reached.set()
            go_on.wait()
        return read_body(view, *arguments)

    async def scenario():
        flood = [post(route, secrets[0], prompt=5) for _ in range(8)]
        return await answer_during(flood, reached, go_on, lambda: post(route, secrets[1], prompt=5))

    monkeypatch.setattr(ApiView, "read_body", slow_for_ana)
    assert asyncio.run(scenario()).status_code == 400


def test_a_flood_of_bad_keys_does_not_hold_up_a_known_one(secrets, monkeypatch):
    reached, go_on, with_key = threading.Event(), threading.Event(), Caller.with_key

    def slow_when_bad(secret):
        if secret not in secrets:
            reached.set()
            go_on.wait()
        return with_key(secret)

    async def scenario():
        await post("/tokenize", secrets[1])
        flood = [post("/tokenize", f"bad{number}") for number in range(8)]
        return await answer_during(flood, reached, go_on, lambda: post("/tokenize", secrets[1]))

    monkeypatch.setattr(Caller, "with_key", slow_when_bad)
    assert asyncio.run(scenario()).status_code == 400
