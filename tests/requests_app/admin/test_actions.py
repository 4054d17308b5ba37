"""The console offers what REST does, to those who may do it, and says what state keys and deliveries are in."""

import html
import re
from decimal import Decimal

import pytest
from django.contrib.auth.models import Permission, User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from requests_app.auth import keys
from requests_app.auth.callers import Caller
from requests_app.auth.roles import MEANINGS
from requests_app.models import ApiKey, AuditEntry, Batch, Delivery, File, Pause, Price, Team, Webhook
from requests_app.operations import key_states, own_keys
from tests.harness import batches
from tests.harness.forms import send, words

PAGES = "/admin/requests_app"
RECEIVER = "http://127.0.0.1:9/events"  # No process of these tests delivers events.


@pytest.fixture
def root(world, client, settings):
    settings.REINS_WEBHOOK_NETWORKS = ["127.0.0.1/32"]
    client.force_login(user := User.objects.create(username="root", is_staff=True, is_superuser=True))
    return user


def upload(data=None):
    return SimpleUploadedFile("night.jsonl", data or batches.jsonl([{"prompt": "Hi"}]))


def add_webhook(client, **edits):
    form = {"url": RECEIVER, "events": "batch.completed", "scope": "own"} | edits
    return send(client, client.get(f"{PAGES}/webhook/add/"), **form)


def add_delivery(**fields):
    event = {"event_id": f"evt_{Delivery.objects.count()}", "type": "batch.completed", "data": {"id": "batch_1"}}
    times = {"created_at": timezone.now(), "due_at": timezone.now()}
    return Delivery.objects.create(webhook=Webhook.objects.get(), status="pending", **event, **times, **fields)


def test_a_webhook_is_made_once_and_its_secret_is_shown_once(root, client):
    refused = add_webhook(client, url="ftp://example.com")
    assert (refused.status_code, "“URL” must be an http or https URL" in refused.text) == (400, True)
    made, again = (send(client, refused, url=RECEIVER) for _ in range(2))
    secret = (webhook := Webhook.objects.get()).secret
    later = again.text + client.get(f"{PAGES}/webhook/{webhook.pk}/change/").text
    assert (secret in made.text, secret in later, "no other was made" in later) == (True, False, True)
    assert AuditEntry.objects.get().action == "webhook_create"


def test_a_teams_admin_makes_webhooks_and_batches_only_for_their_team(root, client):
    tara, (crew, _) = User.objects.create(username="tara"), (Team.objects.create(name=n) for n in ("crew", "other"))
    crew.memberships.create(user=tara, is_admin=True)
    client.force_login(tara)
    refused = [{"scope": "all"}, {"scope": "team other"}, {"events": "engine.lost"}]
    assert [add_webhook(client, **edits).status_code for edits in refused] == [400] * 3
    assert (add_webhook(client, scope="team crew").status_code, Webhook.objects.get().team) == (200, crew)

    page, form = client.get(f"{PAGES}/batch/add/"), {"endpoint": "/v1/completions"}
    assert "you have no working key" in page.text
    own, others = (keys.issue(user, "k", team=crew)[0] for user in (tara, root))
    assert [send(client, page, file=upload(), key=key, **form).status_code for key in ("", others.public_id)] == [
        400
    ] * 2
    send(client, page, file=upload(), key=own.public_id, **form)
    assert (Batch.objects.get().key, Batch.objects.get().team) == (own, crew)


def test_a_batch_form_keeps_no_file_that_it_could_not_start(root, client):
    page, form = client.get(f"{PAGES}/batch/add/"), {"endpoint": "/v1/completions"}
    assert "Line 1 cannot be read" in send(client, page, file=upload(b"{"), **form).text
    assert "“Completion window” must be a time" in send(client, page, file=upload(), completion_window="x", **form).text
    assert "“Endpoint” must be chosen" in send(client, page, file=upload(b'{"custom_id": "a", "url": []}')).text
    assert not File.objects.available().exists()
    first, second = (send(client, page, file=upload(), **form).text for _ in range(2))
    assert ("Started batch_" in first, "no other was started" in second) == (True, True)
    assert (Batch.objects.count(), File.objects.available().count()) == (1, 1)


def test_a_file_is_uploaded_run_and_deleted(root, client):
    listed = send(client, client.get(f"{PAGES}/file/add/"), file=upload())
    run = html.unescape(re.search('href="([^"]*)">Run<', listed.text)[1])
    send(client, client.get(run), endpoint="/v1/completions")
    file = Batch.objects.get().input_file
    assert f"Deleted {file}" in send(client, client.get(f"{PAGES}/file/{file.pk}/delete/")).text
    assert not File.objects.available().exists()


def test_a_key_is_made_for_a_new_user_and_a_token_for_an_end_user(root, client):
    page = client.get(f"{PAGES}/apikey/add/")
    assert "There is a user ana already" in send(client, page, new_user="Ana", name="k").text
    made = send(client, page, new_user="nina", name="k")
    token = send(client, client.get(f"{PAGES}/apikey/token/"), end_user="visitor")
    first, second = (Caller.with_key(re.search('"secret">(.+?)<', each.text)[1]) for each in (made, token))
    assert (first.user.username, second.token.end_user) == ("nina", "visitor")


@pytest.mark.parametrize("role", ["team admin", *(pytest.param(each, marks=pytest.mark.slow) for each in MEANINGS)])
def test_no_link_or_button_leads_to_a_refusal_whichever_single_permission_one_has(world, root, client, role):
    crew, viewer = Team.objects.create(name="crew"), User.objects.create(username="viewer", is_staff=role in MEANINGS)
    Team.objects.create(name="empty"), Price.objects.create(model="m", input=1, output=1)
    key = keys.issue(root, "k", team=crew)[0]
    send(client, client.get(f"{PAGES}/batch/add/"), file=upload(), key=key.public_id, endpoint="/v1/completions")
    add_webhook(client, scope="team crew"), add_delivery()
    client.post(f"{PAGES}/pause/add/", {"scope": "user", "name": "ana"})
    keys.issue(root, "revoked", team=crew, revoked_at=timezone.now(), tokens_per_day=1)
    viewer.user_permissions.set(Permission.objects.filter(codename=role, content_type__app_label="requests_app"))
    crew.memberships.create(user=viewer, is_admin=role == "team admin")
    client.force_login(viewer)
    found, seen = {"/admin/": ""}, set()
    while waiting := found.keys() - seen:
        seen.add(address := waiting.pop())
        page = client.get(address)
        assert page.status_code in (200, 302), (address, found[address])
        links = re.findall(r'<a [^>]*href="(/admin/(?:requests_app|auth)/[^"#]*)', page.text)
        # The lists of requests and of usage have no end of filters, and are tried in a browser.
        links = [html.unescape(each).partition("?_change")[0] for each in links]
        found = dict.fromkeys(links if not re.search("request/|tally/", address) else (), address) | found


def test_a_revoked_keys_limits_can_be_cleared_so_that_its_user_can_make_keys(world, root, client):
    ana = world.caller.user
    key = keys.issue(ana, "old", revoked_at=timezone.now(), tokens_per_day=5, min_priority=3)[0]

    def make():
        client.force_login(ana)
        return client.post("/account/", {"name": "new", "seen": own_keys.newest(ana)})

    assert make().status_code == 403
    own_page = client.get("/account/").text
    assert ("to clear those limits" in own_page, "Make a key" in own_page) == (True, False)
    client.force_login(root)
    clear = re.search('href="([^"]*)">Clear its limits', client.get(f"{PAGES}/apikey/{key.pk}/change/").text)[1]
    assert "Clear its limits" not in send(client, client.get(clear)).text
    assert AuditEntry.objects.get().result["after"] == {"tokens_per_day": None, "min_priority": 0}
    assert make().status_code == 200


@pytest.mark.parametrize(
    ("limits", "state", "reason"),
    [
        ({"budget_per_month": Decimal(1)}, "working", ""),
        ({"budget_per_month": Decimal("0.000001")}, "refused", "Its team has used up its budget for this month."),
        ({"tokens_per_day": 1}, "refused", "Its team has used up its tokens for today."),
        ({"models": []}, "refused", "Its team has a limit that allows no call."),
    ],
)
def test_a_key_that_its_team_refuses_says_so_on_every_page(root, client, limits, state, reason):
    Price.objects.create(model="m", input=1, output=1)
    key = keys.issue(root, "k", team=Team.objects.create(name="crew", **limits))[0]
    for address in f"{PAGES}/apikey/", f"{PAGES}/apikey/{key.pk}/change/", "/account/":
        page = client.get(address)
        assert f'class="status {state}"' in page.text and reason in words(page), address
        assert "its team: " in page.text or address == "/account/"
    Pause.objects.create(scope="user", user=root, created_at=timezone.now())
    assert key_states.states_of([ApiKey.objects.get()])[key.pk].name == "paused"


def test_a_key_with_too_little_left_for_its_prompts_is_refused_until_the_limit_is_raised(site):
    key = site.operator.new_key("ana", tokens_per_day=10)
    assert key.post("/v1/completions", json={"prompt": [7] * 20}).status_code == 429
    with site.admin() as browser:
        assert "status refused" in browser.get(f"{PAGES}/apikey/{key.id}/change/").text
        site.operator.patch(f"/api/keys/{key.id}/", json={"tokens_per_day": 99})
        assert "status working" in browser.get(f"{PAGES}/apikey/{key.id}/change/").text


def test_a_delivery_that_is_being_retried_is_shown_as_failing(root, client):
    add_webhook(client)
    waiting, failing = add_delivery(), add_delivery(attempts=2, outcome="HTTP 500")
    page = client.get(f"{PAGES}/delivery/?status=failing").text
    assert ("status failing" in page, failing.event_id in page, waiting.event_id in page) == (True, True, False)
    assert "2 1 failing" in words(client.get(f"{PAGES}/webhook/"))


@pytest.mark.slow
def test_the_console_takes_a_file_that_is_larger_than_any_other_body(site):
    data = batches.jsonl([{"prompt": "x" * 2**20}] * 20)
    with site.admin() as browser:
        form = {"csrfmiddlewaretoken": browser.cookies["reins_csrftoken"]}
        page = browser.post(f"{PAGES}/file/add/", data=form, files={"file": ("large.jsonl", data)})
    file = re.search(r"Uploaded (\S+), with 20 lines", page.text)[1]
    assert site.operator.get(f"/v1/files/{file}/content").content == data
    site.operator.delete(f"/v1/files/{file}")


def test_a_keys_history_says_when_it_leaves_out_the_changes(root, client):
    page = f"{PAGES}/apikey/{keys.issue(root, 'old')[0].pk}/change/"
    send(client, client.get(page), name="new")
    whole = words(client.get(page))
    assert "changed the key" in whole and "which you may not read" not in whole
    client.force_login(reader := User.objects.create(username="reader", is_staff=True))
    reader.user_permissions.add(Permission.objects.get(codename="view_apikey"))
    partial = words(client.get(page))
    assert "changed the key" not in partial and "which you may not read" in partial
