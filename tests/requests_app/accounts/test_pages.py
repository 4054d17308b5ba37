"""Each user's own page: their keys and their usage."""

import re
from datetime import timedelta
from decimal import Decimal

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.utils import timezone

from requests_app.auth import keys
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.models import ApiKey, AuditEntry, Membership, Pause, Request, Team
from requests_app.operations import own_keys


@pytest.fixture
def ana(world, client):
    client.force_login(world.caller.user)
    return world.caller.user


@pytest.fixture
def make(ana, client):
    return lambda **form: client.post("/account/", {"name": "laptop", "seen": own_keys.newest(ana)} | form)


def test_a_key_is_shown_once_and_a_repeated_form_makes_no_other(ana, make, client):
    made = make(name="<b>laptop</b>", min_priority=-5, user="ben")
    key = Caller.with_key(secret := re.search(r'"secret">(.+)<', made.text)[1]).key
    assert (key.user, key.min_priority, "no-store" in made["Cache-Control"]) == (ana, 0, True)
    assert 89 <= (key.expires_at - timezone.now()).days <= 90
    again = make(seen=0)
    assert (again.status_code, "no other was made" in again.text, ApiKey.objects.count()) == (422, True, 1)
    page = client.get("/account/").text
    assert (secret in page + again.text, "<b>" in page + made.text, "&lt;b&gt;laptop" in page) == (False, False, True)
    assert [(entry.action, entry.actor) for entry in AuditEntry.objects.all()] == [("key_create", "ana")]


def test_two_clicks_that_reach_two_processes_make_one_key(ana, meanwhile):
    def click():
        try:
            return bool(own_keys.create(ana, "laptop", None, 0, Caller(ana).as_actor()))
        except ApiError:
            return False
        finally:
            connection.close()

    assert sum(each.result() for each in [meanwhile(click) for _ in range(6)]) == ApiKey.objects.count() == 1


def test_a_member_must_choose_one_of_their_teams_and_cannot_leave_its_limits_behind(ana, make):
    Team.objects.create(name="other")
    assert make(team="other").status_code == 400
    Membership.objects.create(user=ana, team=Team.objects.create(name="search", min_priority=-9))
    assert [make(**team).status_code for team in ({}, {"team": "other"}, {"team": "search"})] == [400, 400, 200]
    assert list(ApiKey.objects.values_list("team__name", "min_priority")) == [("search", 0)]
    Membership.objects.all().delete()
    assert "must belong to a team" in make().text
    assert ApiKey.objects.count() == 1


def test_an_operator_can_require_a_team_of_everyone(make, settings):
    settings.REINS_OWN_KEYS_NEED_TEAM = True
    assert (make().status_code, ApiKey.objects.count()) == (403, 0)


@pytest.mark.parametrize(
    "limit", [{"tokens_per_day": 0}, {"budget_per_month": Decimal(5)}, {"models": []}, {"min_priority": 3}]
)
def test_a_new_key_is_no_way_around_the_limits_of_an_old_one(ana, make, client, limit):
    key, _ = keys.issue(ana, "limited", **limit)
    client.post("/account/revoke/", {"key": key.public_id})
    assert "has limits of its own" in make().text
    ApiKey.objects.update(**dict.fromkeys(limit))
    assert make().status_code == 200


@pytest.mark.parametrize("scope", ["user", "key"])
def test_a_new_key_is_no_way_around_a_pause(ana, make, scope):
    paused = {"user": ana, "key": keys.issue(ana, "old")[0]}[scope]
    Pause.objects.create(scope=scope, created_at=timezone.now(), **{scope: paused})
    assert ("has paused" in make().text, ApiKey.objects.count()) == (True, 1)


def test_both_working_keys_and_replacements_are_bounded(make, client, settings):
    settings.REINS_OWN_KEYS = 1
    for _ in range(own_keys.RENEWALS_PER_DAY):
        assert make().status_code == 200
        assert "You may have 1 working key." in make().text
        client.post("/account/revoke/", {"key": ApiKey.objects.working().get().public_id})
    assert "5 keys in 24 hours" in make().text
    ApiKey.objects.update(created_at=timezone.now() - timedelta(days=1))
    assert make().status_code == 200


def test_even_a_superuser_sees_and_revokes_only_their_own(ana, world, client, sent_notices):
    User.objects.update(is_superuser=True, is_staff=True)
    world.append(world.start(), ["a", "b"], complete=True)
    Request.objects.update(cost=1_250_000_000)
    world.caller = Caller(ben := User.objects.create(username="ben"), keys.issue(ben, "bens")[0])
    world.append(world.start(), ["a"], complete=True)
    page = client.get("/account/")
    assert page.context["total"] == {"requests": 1, "prompt_tokens": 3, "completion_tokens": 2, "cost": "0.00125"}
    assert ("0.00125" in page.text, world.caller.key.public_id in page.text) == (True, False)
    assert client.get("/account/?month=2001-01").context["total"]["requests"] == 0
    assert [client.get(f"/account/?month={month}").status_code for month in ("9999-12", "May")] == [400, 400]
    for key in (world.caller.key.public_id, "\0"):
        assert client.post("/account/revoke/", {"key": key}).status_code == 404
    assert ApiKey.objects.working().count() == 1


def test_it_needs_a_login(ana, client):
    client.post("/account/sign-out/")
    assert client.post("/account/", {"name": "x", "seen": 0})["Location"] == "/admin/login/?next=/account/"
    assert "single sign-on" not in client.get("/admin/login/").text
