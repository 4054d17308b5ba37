"""Which user a person at the provider is, and which groups they get."""

import pytest
from django.contrib.auth.models import Group, User
from django.core.management import CommandError, call_command
from django.db import connection
from django.urls import reverse

from requests_app.accounts.provider import person_in
from requests_app.auth import throttle
from requests_app.core.errors import ApiError
from requests_app.models import AuditEntry, Identity, SignInFailure
from requests_app.operations import identities
from tests.harness.forms import send


@pytest.fixture(autouse=True)
def provider(settings):
    reverse("account")  # The routes are read once, and other tests need them as they are with sign-on off.
    settings.REINS_OIDC_ISSUER = "https://id.example"
    settings.REINS_OIDC_GROUPS = {"admins": ["Operators"], "staff": ["Readers"], "typo": ["Operaters"]}


def sign_in(subject="one", name="eve", groups=()):
    return identities.sign_in(identities.Person(subject, name, frozenset(groups)))


def rights(user):
    user.refresh_from_db()
    return sorted(group.name for group in user.groups.all()), user.is_staff


def test_only_the_issuer_and_the_subject_say_who_someone_is(world, settings):
    first = sign_in(name="Ana")
    assert first.username.startswith("Ana-")
    assert not first.has_usable_password()
    assert sign_in(name="renamed") == first
    assert sign_in("two", first.username) not in (first, world.caller.user)
    settings.REINS_OIDC_ISSUER = "https://other.example"
    assert sign_in(name="Ana") != first
    names = [sign_in(str(n), name).username for n, name in enumerate(["", "Zoë <O'Neil>\0\ud800", "x" * 999])]
    assert names == ["user", "Zoë_O_Neil_", "x" * 140]


def test_two_first_sign_ins_at_one_moment_make_one_user(world, meanwhile):
    def once():
        try:
            return sign_in().pk
        finally:
            connection.close()

    assert len({each.result() for each in [meanwhile(once) for _ in range(6)]}) == 1


def test_groups_follow_the_claim_and_only_changes_are_audited(world, settings):
    Group.objects.create(name="Readers")
    user = sign_in(groups=["staff", "unmapped", "Operators"])
    assert rights(user) == (["Readers"], False)
    user.groups.add(Group.objects.create(name="By hand"))
    for _ in range(2):
        assert rights(sign_in(groups=["admins"])) == (["By hand", "Operators"], True)
    settings.REINS_OIDC_GROUPS = {}
    assert rights(sign_in(groups=["admins"])) == (["By hand"], False)
    assert [entry.result for entry in AuditEntry.objects.filter(action="sign_in").order_by("pk")] == [
        {"created": True, "groups_added": ["Readers"]},
        {"groups_added": ["Operators"], "groups_removed": ["Readers"], "is_staff": True},
        {"groups_removed": ["Operators"], "is_staff": False},
    ]


def test_a_mapping_to_no_group_is_an_error_that_makes_no_user(world):
    with pytest.raises(ApiError, match="'Operaters', which does not exist"):
        sign_in(groups=["typo"])
    assert User.objects.count() == 1


def test_whoever_is_not_allowed_gets_no_user_and_keeps_no_group(world, settings):
    settings.REINS_OIDC_ALLOWED_GROUPS = ["employees"]
    assert (sign_in(groups=["admins"]), User.objects.count()) == (None, 1)
    user = sign_in(groups=["admins", "employees"])
    assert (sign_in(groups=["admins"]), rights(user)) == (None, ([], False))


def test_an_operator_moves_a_subject_to_an_existing_user(world, client):
    client.force_login(stray := sign_in(groups=["admins"]))
    call_command("link", "ana", "--subject=one")
    assert (sign_in(), rights(stray), client.get("/account/").status_code) == (world.caller.user, ([], False), 302)
    with pytest.raises(CommandError, match="linked to another subject"):
        call_command("link", "ana", "--subject=two")
    call_command("link", "ana", "--remove")
    assert sign_in() != world.caller.user
    changes = AuditEntry.objects.filter(action="account_change").order_by("pk")
    expected = [("eve", "unlinked"), ("ana", "linked"), ("ana", "unlinked")]
    assert [(entry.selector["user"], next(iter(entry.result))) for entry in changes] == expected


def test_in_the_console_linking_needs_the_right_to_change_users(world, client):
    page, form = "/admin/requests_app/identity/", {"user": "ana", "subject": "two"}
    client.force_login(sign_in(groups=["admins"]))
    assert [client.get(page).status_code, client.post(f"{page}add/", form).status_code] == [403, 403]
    client.force_login(User.objects.create(username="root", is_staff=True, is_superuser=True))
    assert "Linked ana" in client.post(f"{page}add/", form, follow=True).text
    assert sign_in("two") == world.caller.user
    linked = Identity.objects.get(subject="two").pk
    assert client.post(f"{page}{linked}/delete/", {"post": "yes"}).status_code == 403
    assert "with their link to single sign-on" in client.get(f"/admin/auth/user/{world.caller.user.pk}/delete/").text
    question = client.post(page, {"action": "unlink_selected", "_selected_action": linked})
    assert world.caller.user.identities.exists()
    send(client, question)
    assert not world.caller.user.identities.exists()


def test_forgetting_removes_one_users_identity_failures_and_sessions(world, client):
    client.force_login(user := sign_in())
    for name in (user.username, sign_in("two", "ben").username):
        throttle.begin(throttle.Attempt(name, None, None))
    User.objects.filter(pk=user.pk).update(username="erased")
    identities.forget(user)
    assert (Identity.objects.get().user.username, SignInFailure.objects.get().user.username) == ("ben", "ben")
    assert client.get("/account/").status_code == 302


@pytest.mark.parametrize(
    ("name", "claims", "groups"),
    [
        ("groups", {}, set()),
        ("groups", {"groups": "admins"}, {"admins"}),
        ("realm_access.roles", {"realm_access": {"roles": ["a", 7]}}, {"a", "7"}),
        ("https://example.com/roles", {"https://example.com/roles": ["a"]}, {"a"}),
    ],
)
def test_the_claim_is_read_in_the_usual_shapes(settings, name, claims, groups):
    settings.REINS_OIDC_GROUPS_CLAIM = name
    assert person_in({"sub": "one"} | claims).groups == groups


@pytest.mark.parametrize("claims", [{"groups": {"admins": True}}, {"_claim_names": {"groups": "source"}}])
def test_a_claim_that_cannot_be_read_is_not_taken_for_no_groups(claims):
    with pytest.raises(ValueError, match="`groups`"):
        person_in({"sub": "one"} | claims)
