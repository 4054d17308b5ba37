import asyncio
import json
import threading
from contextlib import ExitStack

import pytest
from django.db import transaction
from django.utils import timezone

from benchmarks.receiver import Receiver
from benchmarks.services import until
from requests_app.core import addresses
from requests_app.lifecycle import housekeeping, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Delivery, Process, Request, Webhook
from requests_app.streaming import webhook_client
from tests.harness import batches
from tests.harness.site import unique

pytestmark = pytest.mark.both_databases

SHORT = {"prompt": "A secret", "max_tokens": 2}


@pytest.fixture
def listen(site):
    """A function that starts a receiver, and adds a webhook for it."""
    with ExitStack() as stack:

        def listen(client, events, answer=lambda event: 200, **fields):
            receiver = stack.enter_context(Receiver(answer))
            reply = client.post("/api/webhooks/", json={"url": receiver.url, "events": events} | fields)
            assert reply.status_code == 201, reply.text
            receiver.webhook, receiver.path = reply.json(), f"/api/webhooks/{reply.json()['id']}/"
            stack.callback(site.operator.delete, receiver.path)
            return receiver

        yield listen


def deliveries(client, receiver):
    return client.get(f"{receiver.path}deliveries/").json()["results"]


def test_the_sdk_accepts_each_event_and_a_user_hears_only_of_their_own_work(site, ana, listen):
    own = listen(ana, ["batch.*", "response.*", "request.aborted"])
    others = [listen(client, ["batch.*", "request.*"]) for client in (site.ben, site.operator)]
    everyones = listen(site.operator, ["batch.completed"], scope="all")
    batch, aborted = batches.start(ana, [SHORT]), ana.start_endless()
    ana.abort(aborted)
    response = ana.post("/v1/responses", json={"input": "A secret", "max_output_tokens": 1}).json()["id"]
    expected = {("batch.completed", batch), ("request.aborted", aborted), ("response.incomplete", response)}
    until(lambda: own.heard() == expected and everyones.heard() == {("batch.completed", batch)})
    for _, headers, body in own.calls:
        event = ana.openai().webhooks.unwrap(body, headers, secret=own.webhook["secret"])
        assert (event.id, b"secret" in body) == (headers["webhook-id"], False)
    assert [deliveries(site.operator, each) for each in others] == [[], []]
    assert own.webhook["secret"] not in ana.get(own.path).text + ana.get("/api/webhooks/").text + str(
        site.operator.audit()
    )
    assert site.ben.get(own.path).status_code == site.ben.delete(own.path).status_code == 404


def test_an_event_is_retried_with_the_same_id_redirects_are_not_followed_and_it_can_be_sent_again(site, ana, listen):
    answers = iter([307, 200, 200, 200])
    receiver = listen(ana, ["request.completed"], lambda event: next(answers))
    ana.post("/v1/completions", json=SHORT)
    [delivery] = until(lambda: [each for each in deliveries(ana, receiver) if each["status"] == "delivered"])
    assert delivery["attempts"] == 2
    assert ana.post(f"{receiver.path}deliveries/{delivery['id']}/resend/").status_code == 200
    until(lambda: deliveries(ana, receiver)[0]["attempts"] == 3)
    [(pk,)] = site.query(f"SELECT id FROM requests_app_delivery WHERE event_id = '{delivery['id']}'")
    with site.admin() as browser:
        assert (
            "The receiver answered 200"
            in browser.get("/admin/requests_app/delivery/", params={"q": delivery["id"]}).text
        )
        assert receiver.webhook["id"] in browser.get("/admin/requests_app/webhook/").text
        browser.submit(f"/admin/requests_app/delivery/{pk}/resend/")
    until(lambda: len(receiver.taken) == 3)
    assert {(path, json.loads(body)["id"]) for path, _, body in receiver.calls} == {("/events", delivery["id"])}


def test_a_receiver_that_hangs_delays_no_other_webhook(ana, listen):
    released = threading.Event()
    slow, quick = listen(ana, ["request.*"], lambda event: released.wait() and 200), listen(ana, ["request.*"])
    try:
        ana.post("/api/requests/", json=[SHORT] * 20)
        until(lambda: slow.calls)
        ana.post("/api/requests/", json=[SHORT] * 20)
        until(lambda: len(quick.heard()) == 40)
        assert slow.taken == []
    finally:
        released.set()
    until(lambda: slow.heard() == quick.heard())


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"url": "ftp://127.0.0.1/"}, 400, "url"),
        ({"url": "http://127.0.0.1:99999/"}, 400, "url"),
        ({"url": "http://127.0.0.1/\0"}, 400, "url"),
        ({"events": ["batch.done"]}, 400, "events"),
        ({"events": []}, 400, "events"),
        ({"events": ["engine.lost"]}, 403, None),
        ({"scope": "all"}, 403, None),
        ({"team": "anyone"}, 403, None),
    ],
)
def test_a_webhook_that_is_wrong_or_not_allowed_is_refused(site, body, status, param):
    client = site.operator.new_key(unique())
    with Receiver() as receiver:
        reply = client.post("/api/webhooks/", json={"url": receiver.url, "events": ["batch.*"]} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)


def test_the_rule_allows_only_public_addresses_and_the_listed_networks(settings):
    """It only does arithmetic, and connects to nothing."""
    private = "127.0.0.1 10.1.2.3 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 :: fe80::1 fc00::1 fec0::1"
    disguised = "::ffff:10.1.2.3 64:ff9b::a01:203 2002:a01:203:: ::10.1.2.3"
    assert [each for each in f"{private} {disguised}".split() if addresses.is_allowed(each)] == []
    assert all(map(addresses.is_allowed, ["11.1.2.3", "2a00::1", "::ffff:11.1.2.3"]))
    for host in "localhost", "a.localhost.", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]":
        with pytest.raises(ValueError, match="public address"):
            addresses.check_url(f"http://{host}/")
    settings.REINS_WEBHOOK_NETWORKS = ["10.1.0.0/16"]
    assert [addresses.is_allowed(each) for each in ("10.1.2.3", "::ffff:10.1.2.3", "10.2.0.1")] == [True, True, False]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_rule_is_checked_on_the_address_that_is_connected_to(settings, host):
    async def send(url):
        async with webhook_client.new_session() as session:
            delivery = Delivery(event_id="evt_1", type="batch.failed", data={}, created_at=timezone.now())
            return await webhook_client.send(session, Webhook(url=url, secret="whsec_AAAA"), delivery)

    with Receiver() as receiver:
        url = receiver.url.replace("127.0.0.1", host)
        is_delivered, outcome = asyncio.run(send(url))
        assert (is_delivered, "REINS_WEBHOOK_NETWORKS" in outcome, receiver.calls) == (False, True, [])
        settings.REINS_WEBHOOK_NETWORKS = ["127.0.0.1/32"]
        assert asyncio.run(send(url)) == (True, "The receiver answered 200.")


def test_an_event_is_committed_with_its_change_or_not_at_all(world, sent_notices):
    request = world.admit()
    events = ["request.*", "engine.lost"]
    Webhook.objects.create(
        public_id="wh", user=world.caller.user, events=events, scope="own", created_at=request.created_at
    )
    with pytest.raises(KeyError), transaction.atomic():
        transitions.abort(Request.objects.all(), AbortCause("timeout"))
        assert Delivery.objects.count() == 1
        raise KeyError
    assert Delivery.objects.count() == 0
    world.append(world.claim()[0], ["a"], complete=True, finish_reason="stop")
    for _ in range(2):
        housekeeping.release(Process.objects.filter(pk=world.engine.pk), "was killed by SIGKILL")
    expected = [("request.completed", {"id": request.public_id}), ("engine.lost", {"id": world.engine.public_id})]
    assert list(Delivery.objects.order_by("pk").values_list("type", "data")) == expected
