"""What cannot be undone shows whom it will touch, and touches only those."""

import pytest
from django.contrib.auth.models import Group, User

from requests_app.auth import keys
from requests_app.auth.callers import Caller
from requests_app.models import ApiKey, AuditEntry, Request, Team
from tests.harness.forms import send, words

PAGES = "/admin/requests_app"
LIST = f"{PAGES}/request/"


@pytest.fixture(autouse=True)
def root(world, client):
    client.force_login(User.objects.create(username="root", is_staff=True, is_superuser=True))


def live():
    return list(Request.objects.live().order_by("pk"))


@pytest.mark.parametrize(
    "page", ["abort-all/", "abort/?user=ana", "abort/?session=errand", "?model=m", "?status=queued"]
)
def test_an_abort_spares_what_arrived_after_its_list_and_says_so(world, client, page):
    shown = [world.admit(session="errand") for _ in range(2)]
    across = {"action": "abort_selected", "select_across": "1"}
    question = client.post(LIST + page, across) if page.startswith("?") else client.get(LIST + page)
    assert all(part in words(question) for part in ("ana: 2 requests", *(each.public_id for each in shown)))
    late = world.admit(session="errand")
    report = words(send(client, question))
    assert ("Aborted 2 requests" in report, "Still live: 1 request that came after" in report) == (True, True)
    assert live() == [late]


def test_an_answer_holds_only_for_the_page_that_asked(world, client):
    request, question = world.admit(), client.get(f"{LIST}abort-all/")
    seal = question.context["seal"]
    for page, confirmed in ("abort/?end_user=other", seal), ("abort-all/", "yes"), ("abort-all/", seal[:-1]):
        assert client.post(LIST + page, {"confirmed": confirmed}).status_code == 200
    assert live() == [request]


def test_an_answer_needs_the_right_to_abort_when_it_is_sent(world, client):
    boss, (red, blue) = User.objects.create(username="boss"), (Team.objects.create(name=n) for n in ("red", "blue"))
    for team in red, blue:
        team.memberships.create(user=boss, is_admin=True)
    world.caller = Caller(world.caller.user, keys.issue(world.caller.user, "k", team=red)[0])
    request = world.admit()
    client.force_login(boss)
    question = client.get(f"{LIST}abort-all/")
    red.memberships.update(is_admin=False)
    assert (request.public_id in question.text, "Nothing was aborted" in send(client, question).text) == (True, True)
    assert live() == [request]


def test_stopping_a_session_names_it(world, client):
    world.admit(session="<errand>")
    assert "<h1>Stop the session &lt;errand&gt;</h1>" in client.get(f"{LIST}abort/?session=<errand>").text


def test_a_revocation_keeps_to_the_keys_and_the_work_that_it_listed(world, client):
    ana = world.caller.user
    world.caller = Caller(ana, key := keys.issue(ana, "first")[0])
    world.admit()
    form = {"action": "revoke_selected", "select_across": "1", "_selected_action": key.pk}
    question = client.post(f"{PAGES}/apikey/", form)
    assert f"{key}, of ana" in words(question) and "ana: 1 request" in words(question)
    late_key, late = keys.issue(ana, "second")[0], world.admit()
    assert "Still live: 1 request" in send(client, question, abort="on").text
    assert (list(ApiKey.objects.working()), live()) == ([late_key], [late])


def erased():
    return Request.objects.exclude(blanked_at=None).count()


def test_an_erasure_asks_again_if_there_is_more_unless_it_is_told_to_take_that_too(world, client):
    world.admit(end_user="visitor")
    question = client.post(f"{PAGES}/erasureunderway/", {"kind": "end_user", "name": "visitor"})
    world.admit(end_user="visitor")
    again = send(client, question)
    assert ("not what you were shown" in again.text, "erase 2 requests" in again.text, erased()) == (True, True, 0)
    world.admit(end_user="visitor")
    assert ("Erased 3 requests" in send(client, again, meanwhile="on").text, erased()) == (True, 3)


@pytest.mark.parametrize("kind", ["user", "end_user"])
def test_an_erasure_never_follows_a_name_to_someone_else(world, client, kind):
    world.admit(end_user="ana")
    question = client.post(f"{PAGES}/erasureunderway/", {"kind": kind, "name": "ana"})
    User.objects.filter(username="ana").update(username="anna")
    world.caller = Caller(User.objects.create(username="ana"))
    world.admit(end_user="ana")
    assert ("not what you were shown" in send(client, question, meanwhile="on").text, erased()) == (True, 0)


def test_a_user_with_records_stays_and_the_page_says_why(world, client):
    world.admit()
    page = words(client.get(f"/admin/auth/user/{world.caller.user.pk}/delete/"))
    assert "ana: Reins keeps their requests" in page and "Erase a person" in page and "permission" not in page
    User.objects.create(username="idle")
    chosen = {"action": "delete_selected", "_selected_action": list(User.objects.values_list("pk", flat=True))}
    question = client.post("/admin/auth/user/", chosen)
    assert "are deleted idle These must stay" in words(question)
    assert "Deleted the user idle" in send(client, question).text
    assert sorted(User.objects.values_list("username", flat=True)) == ["ana", "root"]
    assert AuditEntry.objects.get().result == {"deleted": True}


@pytest.mark.parametrize("model", [Group, Team])
def test_deleting_a_group_or_a_team_asks_again_if_someone_has_joined(world, client, model):
    row = model.objects.create(name="doomed")
    question = client.get(f"/admin/{model._meta.app_label}/{model._meta.model_name}/{row.pk}/delete/")
    if model is Group:
        row.user_set.add(world.caller.user)
    else:
        row.memberships.create(user=world.caller.user)
    again = send(client, question)
    assert ("<li>ana</li>" in again.text, model.objects.filter(pk=row.pk).exists()) == (True, True)
    assert ("Deleted the" in send(client, again).text, model.objects.filter(pk=row.pk).exists()) == (True, False)
