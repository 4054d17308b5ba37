"""Rights end with whatever gave them: a claim, a sign-in, or the maker of a key."""

from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.contrib.auth.models import Permission, User
from django.http import QueryDict
from django.urls import reverse
from django.utils import timezone

from requests_app.api.control import pages
from requests_app.api.control.filters import RequestFilters
from requests_app.auth import keys
from requests_app.auth.callers import Actor, Caller, make_operator
from requests_app.core.errors import ApiError
from requests_app.lifecycle import transitions
from requests_app.models import ApiKey, AuditEntry, Identity, Membership, Team
from requests_app.operations import identities, key_changes
from requests_app.reporting import usage

SHELL = Actor("root", "cli")


@pytest.fixture(autouse=True)
def provider(settings):
    reverse("account")  # The routes are read once, and other tests need them as they are with sign-on off.
    settings.REINS_OIDC_ISSUER = "https://id.example"
    settings.REINS_OIDC_GROUPS = {"admins": ["Operators"]}
    settings.REINS_OIDC_ALLOWED_GROUPS = ["admins"]


def sign_in(*groups):
    return identities.sign_in(identities.Person("subject", "eve", frozenset(groups)))


def make_key(user, maker=None, **values):
    """Returns its secret. `maker` is the secret of the key that asks for it."""
    return key_changes.create(user, {"name": "k"} | values, Caller.with_key(maker).as_actor() if maker else SHELL)[1]


def reads_texts(*secrets):
    return [Caller.with_key(secret).can("view_text") for secret in secrets]


def test_rights_from_a_claim_lapse_with_the_session_in_every_key_that_came_of_them(world, client):
    eve = sign_in("admins")
    eve.user_permissions.add(Permission.objects.get(codename="view_engine"))
    make_operator(User.objects.create(username="bot"))
    own = make_key("eve")
    for_bot = make_key("bot", own)
    laundered = make_key("bot", for_bot)
    assert reads_texts(own, for_bot, laundered) == [True] * 3

    Identity.objects.update(expires_at=timezone.now())
    assert reads_texts(own, for_bot, laundered, make_key("bot")) == [False, False, False, True]
    assert Caller.with_key(own).can("view_engine")
    eve.user_permissions.clear()
    client.force_login(eve)  # as with a password
    assert client.get("/admin/").status_code == 302
    sign_in("admins")
    assert (reads_texts(own, laundered), client.get("/admin/").status_code) == ([True, True], 200)


@pytest.mark.parametrize("password", [None, "a password"])
def test_a_refused_sign_in_ends_sessions_and_suspends_keys_until_the_next_one_is_allowed(world, client, password):
    eve = sign_in("admins")
    if password:
        eve.set_password(password)
        eve.save()
    client.force_login(eve)
    secret = make_key("eve")
    _, token = keys.issue_token(eve, ApiKey.objects.get(), "visitor", 600)
    assert (client.get("/account/").status_code, sign_in()) == (200, None)
    assert (client.get("/account/").status_code, ApiKey.objects.working().exists()) == (302, False)
    assert not client.login(username="eve", password=password)
    for credential in secret, token:
        with pytest.raises(ApiError, match="suspended"):
            Caller.with_key(credential)
    sign_in("admins")
    assert reads_texts(secret) == [True]
    changes = AuditEntry.objects.filter(action="sign_in").order_by("pk")
    assert [entry.result.get("suspended") for entry in changes] == [None, True, False]


def test_whoever_signs_on_cannot_make_or_renew_keys_for_ever(world):
    sign_in("admins")
    User.objects.filter(username="eve").update(last_login=timezone.now() - timedelta(days=80))
    own = make_key("eve")
    made = Caller.with_key(make_key("ana", own)).key
    assert (made.expires_at - timezone.now()).days == 10
    with pytest.raises(ApiError, match="90 days from its maker's last single sign-on"):
        make_key("eve", own, expires_at=timezone.now() + timedelta(days=11))
    with pytest.raises(ApiError, match="cannot be later"):
        key_changes.change(made, {"expires_at": None}, Caller.with_key(own).as_actor())


def test_a_key_sees_its_users_other_work_only_while_its_maker_may(world):
    request, olga = world.admit(), User.objects.create(username="olga")
    make_operator(olga)
    made = make_key("ana", make_key("olga"))
    assert list(Caller.with_key(made).visible()) == [request]
    olga.groups.clear()
    assert list(Caller.with_key(made).visible()) == []
    assert list(Caller.with_key(make_key("ana")).visible()) == [request]


def test_keys_and_sign_ins_from_a_release_get_their_makers_and_their_ends(world):
    eve, migration = sign_in("admins"), import_module("requests_app.migrations.0016_rights_that_end")
    make_operator(bot := User.objects.create(username="bot"))
    for_bot = make_key("bot", make_key("eve"))
    make_key("ana", for_bot)
    ApiKey.objects.update(makers=None)
    Identity.objects.update(expires_at=None)
    User.objects.filter(pk=eve.pk).update(last_login=timezone.now() - timedelta(hours=13))
    assert reads_texts(for_bot) == [True]
    migration.find_makers(apps, None)
    migration.date_sign_ins(apps, None)
    assert [key.makers for key in ApiKey.objects.order_by("pk")] == [None, [eve.pk], [eve.pk, bot.pk]]
    assert reads_texts(for_bot) == [False]


def test_an_admin_of_very_many_teams_gets_their_requests_and_no_others(world):
    boss = User.objects.create(username="boss")
    teams = Team.objects.bulk_create(Team(name=f"team-{number}") for number in range(1200))
    Membership.objects.bulk_create(Membership(team=team, user=boss, is_admin=True) for team in teams[1:])
    callers = [Caller.with_key(make_key("ana", team=team)) for team in (teams[0], teams[1], teams[-1])]
    made = [transitions.admit([world.prepare()], caller, None)[0].pk for caller in [*callers, Caller(boss)]]
    caller = Caller(boss)
    chosen = RequestFilters.read(QueryDict("model=m&status=queued,running"), caller.visible())
    listed = [pk for _, pk in pages.first(chosen.parts(caller.reach("view_request")), 10)]
    assert sorted(listed) == sorted(chosen.qs.values_list("pk", flat=True)) == made[1:]
    assert next(usage.report([], {}, caller))["requests"] == 3
