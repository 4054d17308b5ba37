"""Only an operator lets a caller jump the queue."""

import pytest
from django.contrib.auth.models import Permission, User

from requests_app.admission.prepare import _priority
from requests_app.admission.requests import GenerationRequest, RequestContext
from requests_app.auth import keys
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from tests.harness.site import Client, unique

URGENT = {"prompt": "Hello", "max_tokens": 1, "priority": -1}


def may_jump(client):
    reply = client.post("/v1/completions", json=URGENT)
    assert reply.status_code == 200 or reply.json()["error"]["param"] == "priority"
    return reply.status_code == 200


def test_a_new_key_cannot_jump_the_queue_by_any_route_until_an_operator_allows_it(site):
    client = site.operator.new_key(unique())
    token = Client(site, client.post("/api/tokens/", json={"end_user": "eve"}).json()["token"])
    assert [may_jump(each) for each in (client, token, site.operator)] == [False] * 3
    assert "An operator can allow it" in client.post("/api/requests/", json=[URGENT]).json()["error"]["message"]
    assert client.post("/v1/responses", json={"input": "Hi", "priority": -1}).json()["error"]["param"] == "priority"
    with client.websocket() as socket:
        socket.send("generate", **URGENT)
        assert socket.expect("error")["error"]["param"] == "priority"

    path = f"/api/keys/{client.id}/"
    assert client.patch(path, json={"min_priority": -1}).status_code == 403
    site.operator.patch(path, json={"min_priority": -1})
    assert may_jump(client)


def test_a_key_is_made_with_the_right_only_when_its_maker_says_so(site):
    made = [site.operator.new_key(unique(), min_priority=lowest) for lowest in (None, -1, 0)]
    assert [may_jump(client) for client in made] == [True, True, False]
    user = unique()
    site.operator.new_key(user)
    with site.admin() as browser:
        page = browser.get("/admin/requests_app/apikey/add/").text
        pk = page.partition(f'">{user}</option>')[0].rpartition('"')[2]
        for lowest in ("", "-5"):
            browser.submit("/admin/requests_app/apikey/add/", user=pk, name="from the admin", min_priority=lowest)
    listed = site.operator.get("/api/keys/", params={"user": user}).json()["results"]
    assert [key["min_priority"] for key in listed] == [-5, 0, 0]


@pytest.mark.slow
def test_the_shell_gives_the_right_to_an_operators_key_only(site):
    assert [may_jump(site.new_user(unique(), *flags)) for flags in ([], ["--operator"])] == [False, True]


def test_a_staff_login_needs_the_permission_to_change_keys_and_its_tokens_never_have_the_right(db):
    clerk, admin = (User.objects.create(username=name, is_staff=True) for name in ("clerk", "admin"))
    admin.user_permissions.add(Permission.objects.get(codename="change_apikey"))

    def ask(caller):
        return _priority(GenerationRequest(RequestContext(caller), {}, priority=-1))

    assert ask(Caller(admin)) == -1
    for caller in Caller(clerk), Caller(admin, token=keys.issue_token(admin, None, "eve", 60)[0]):
        with pytest.raises(ApiError, match="no lower than 0"):
            ask(caller)
