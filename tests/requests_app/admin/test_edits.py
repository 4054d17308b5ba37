"""A form saves what was edited on it and nothing else, and checks the names that it is given."""

import pytest
from django.contrib.auth.models import Group, Permission, User
from django.test import Client
from django.utils import timezone

from requests_app.auth import keys
from requests_app.auth.callers import Actor, Caller
from requests_app.core.errors import ApiError
from requests_app.models import ApiKey, AuditEntry, ModelRevision, Price, Team
from requests_app.operations import teams
from requests_app.operations.erasure.run import Erasure
from requests_app.operations.erasure.subjects import Subject
from tests.harness.forms import send, words

PAGES, SHELL = "/admin/requests_app", Actor("olga", "cli")


@pytest.fixture
def root(world, client):
    client.force_login(user := User.objects.create(username="root", is_staff=True, is_superuser=True))
    for name in "org/a", "org/b", "org/c":
        ModelRevision.objects.create(name=name, fingerprint=name, published_at=timezone.now())
    return user


@pytest.fixture(params=["groups", "user_permissions", "permissions"])
def ticks(request, world, root, client):
    """A list of boxes: its page, its field, the stored relation, two choices, and an edit that is invalid."""
    if request.param == "permissions":
        account, page, fault = (
            (group := Group.objects.create(name="g")),
            f"/admin/auth/group/{group.pk}/change/",
            "name",
        )
    else:
        account, page, fault = world.caller.user, f"/admin/auth/user/{world.caller.user.pk}/change/", "username"
    choices = [Group.objects.create(name=name) for name in "ab"]
    if request.param != "groups":
        choices = list(Permission.objects.filter(codename__in=["view_user", "view_group"]))
    return page, request.param, getattr(account, request.param), choices, (fault, str(account))


def test_a_tick_in_an_empty_list_outlives_validation_errors(client, ticks):
    page, field, stored, (first, _), (required, value) = ticks
    refused = send(client, send(client, client.get(page), **{field: first.pk, required: ""}))
    assert ("This field is required" in refused.text, list(stored.all())) == (True, [])
    send(client, refused, **{required: value})
    assert list(stored.all()) == [first]
    assert list(AuditEntry.objects.get().result["after"]) == [field]


def test_a_stale_tab_neither_restores_nor_removes_what_it_did_not_tick(client, ticks):
    page, field, stored, (first, second), _ = ticks
    stored.add(first)
    stale = client.get(page)
    stored.remove(first)
    send(client, stale, **{field: [first.pk, second.pk]})
    assert list(stored.all()) == [second]
    assert "Nothing was changed" in send(client, stale, **{field: [first.pk, second.pk]}).text
    send(client, stale, **{field: []})
    assert (list(stored.all()), AuditEntry.objects.count()) == ([second], 1)


def test_a_permission_that_has_no_box_is_kept(world, root, client):
    (ana := world.caller.user).user_permissions.add(hidden := Permission.objects.get(codename="view_session"))
    shown = Permission.objects.get(codename="view_user")
    send(client, client.get(f"/admin/auth/user/{ana.pk}/change/"), user_permissions=shown.pk)
    assert set(ana.user_permissions.all()) == {hidden, shown}


@pytest.mark.parametrize("kind", ["apikey", "team"])
def test_a_list_of_models_is_checked_expanded_and_merged(world, root, client, kind):
    row = keys.issue(world.caller.user, "k")[0] if kind == "apikey" else Team.objects.create(name="t")
    rows, page = type(row).objects.filter(pk=row.pk), f"{PAGES}/{kind}/{row.pk}/change/"

    def stored():
        return rows.get().models

    refused = send(client, client.get(page), models="a\r\ntypo")
    assert (refused.status_code, "typo" in words(refused), stored()) == (400, True, None)
    send(client, refused, models="a\r\norg/b")
    assert stored() == ["org/a", "org/b"]
    stale = client.get(page)
    rows.update(models=["org/b"])
    send(client, stale, models="org/a\r\norg/b\r\nc")
    assert stored() == ["org/b", "org/c"]
    send(client, client.get(page), models="(none)")
    assert stored() == []
    send(client, client.get(page), models="")
    assert stored() is None


@pytest.fixture
def crew(root):
    team = teams.create("crew", {"members": ["benjamin", "cleo"], "admins": ["tara"]}, SHELL)
    for user in User.objects.filter(memberships__team=team):
        keys.issue(user, f"{user}'s", team=team)
    return team


def people(team):
    return dict(team.memberships.values_list("user__username", "is_admin"))


def revoked():
    return sorted(ApiKey.objects.exclude(revoked_at=None).values_list("user__username", flat=True))


def test_an_admin_who_is_taken_out_of_members_leaves_after_a_question(client, crew):
    question = send(client, client.get(f"{PAGES}/team/{crew.pk}/change/"), members="benjamin\r\ncleo")
    assert "leave the team tara (an admin) These keys are revoked for good tara's (key-" in words(question)
    assert ("tara" in people(crew), revoked(), AuditEntry.objects.count()) == (True, [], 1)
    send(client, question)
    assert (people(crew), revoked()) == ({"benjamin": False, "cleo": False}, ["tara"])


def test_moving_a_name_between_the_lists_only_changes_the_role(client, crew):
    send(client, client.get(f"{PAGES}/team/{crew.pk}/change/"), members="benjamin\r\ntara", admins="cleo")
    assert (people(crew), revoked()) == ({"benjamin": False, "cleo": True, "tara": False}, [])


def test_a_mistyped_member_is_pointed_out_and_can_be_corrected(client, crew):
    question = send(client, client.get(f"{PAGES}/team/{crew.pk}/change/"), members="benjamn\r\ncleo\r\ntara")
    assert "they are created benjamn (did you mean benjamin?)" in words(question)
    assert "Nothing was changed" in send(client, question, members="benjamin\r\ncleo\r\ntara").text
    assert (User.objects.filter(username="benjamn").exists(), revoked()) == (False, [])


@pytest.mark.parametrize("meanwhile", ["a new key", "another name"])
def test_a_removal_asks_again_when_it_would_touch_more(client, crew, meanwhile):
    question = send(client, client.get(f"{PAGES}/team/{crew.pk}/change/"), members="benjamin\r\ntara")
    if meanwhile == "a new key":
        keys.issue(User.objects.get(username="cleo"), "late", team=crew)
    again = send(client, question, **({"members": "tara"} if meanwhile == "another name" else {}))
    assert ("not what you were shown" in again.text, len(people(crew)), revoked()) == (True, 3, [])
    send(client, again)
    assert revoked() == (["cleo", "cleo"] if meanwhile == "a new key" else ["benjamin", "cleo"])


def test_a_teams_admin_is_not_told_of_users_outside_the_team(client, crew):
    User.objects.create(username="outsider")
    (tara := Client()).force_login(User.objects.get(username="tara"))
    page = tara.get(f"{PAGES}/team/{crew.pk}/change/")
    assert "outsider" not in send(tara, page, members="benjamin\r\ncleo\r\ntara\r\noutsidr").text


def test_adding_a_price_over_another_asks_first_and_again_if_that_changes(root, client):
    Price.objects.create(model="org/a", input=1, output=2)
    question = send(client, client.get(f"{PAGES}/price/add/"), model="a", input="5", output="6")
    assert ("replaced org/a: input 1 and output 2" in words(question), Price.objects.get().input) == (True, 1)
    Price.objects.update(input=3)
    again = send(client, question)
    assert ("org/a: input 3" in words(again), Price.objects.get().input) == (True, 3)
    assert ("Set the price" in send(client, again).text, Price.objects.get().input) == (True, 5)


def test_moving_a_key_into_a_team_asks_first(world, client, crew):
    key, _ = keys.issue(world.caller.user, "k")
    question = send(client, client.get(f"{PAGES}/apikey/{key.pk}/change/"), team=crew.pk)
    assert ("can never leave" in question.text, "ana" in people(crew)) == (True, False)
    send(client, question)
    assert (ApiKey.objects.get(pk=key.pk).team, "ana" in people(crew)) == (crew, True)


@pytest.mark.parametrize("box", ["is_superuser", "is_staff", "is_active"])
def test_the_last_superuser_cannot_lock_themselves_out(root, client, box):
    page = client.get(f"/admin/auth/user/{root.pk}/change/")
    spare = User.objects.create(username="spare", is_staff=True, is_superuser=True, password="!none")
    assert "only superuser who can sign in" in send(client, page, **{box: []}).text
    assert getattr(User.objects.get(pk=root.pk), box)
    User.objects.filter(pk=spare.pk).update(password="usable")
    assert send(client, page, **{box: []}).status_code == 200
    assert not getattr(User.objects.get(pk=root.pk), box)


def test_disabling_a_password_is_audited_and_refused_for_the_last_superuser(world, root, client):
    def disable(user):
        return client.post(f"/admin/auth/user/{user.pk}/password/", {"usable_password": "false", "unset-password": "1"})

    assert (disable(root).status_code, disable(world.caller.user).status_code) == (409, 302)
    assert [each.has_usable_password() for each in User.objects.order_by("username")] == [False, True]
    assert "root disabled the password of the user ana." in words(client.get(f"{PAGES}/auditentry/"))


def test_a_key_cannot_erase_the_last_superuser_who_can_sign_in(root):
    service = User.objects.create(username="service", is_staff=True, is_superuser=True, password="!none")
    with pytest.raises(ApiError, match="only superuser"):
        Erasure(Subject(user="root"), Caller(service, keys.issue(service, "k")[0]).as_actor()).run()
    assert User.objects.get(username="root").is_active


def test_keeping_texts_for_less_long_asks_first(client, crew):
    question = send(client, client.get(f"{PAGES}/team/{crew.pk}/change/"), keep_texts_seconds=60)
    assert ("over 60 s old" in question.text, Team.objects.get().keep_texts_seconds) == (True, None)
    send(client, question)
    send(client, client.get(f"{PAGES}/team/{crew.pk}/change/"), keep_texts_seconds=90)
    assert Team.objects.get().keep_texts_seconds == 90


def test_a_new_group_is_audited_with_its_permissions(root, client):
    permission = Permission.objects.get(codename="view_user")
    send(client, client.get("/admin/auth/group/add/"), name="readers", permissions=permission.pk)
    assert AuditEntry.objects.get().result == {"created": True, "permissions": ["view_user"]}
