"""`store: false`."""

import pytest

from benchmarks.services import until
from requests_app.admission.requests import RequestContext
from requests_app.api.openai.responses.repeated import repeated_in
from requests_app.lifecycle import settling, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Request
from requests_app.operations import expiry
from tests.harness import batches
from tests.harness.site import HELLO

pytestmark = pytest.mark.both_databases

UNSTORED = {"input": "Hi", "max_output_tokens": 2, "store": False}


def test_texts_go_when_the_client_is_done_with_them_and_stay_where_they_are_needed(ana):
    conversation = ana.post("/v1/conversations", json={}).json()["id"]
    turn = ana.post("/v1/responses", json=UNSTORED | {"conversation": conversation}).json()
    polled = ana.post("/v1/responses", json=UNSTORED | {"background": True}).json()
    with ana.openai().responses.connect() as socket:

        def respond(**body):
            socket.response.create(**UNSTORED, **body)
            return next(event for event in socket if event.type in ("response.incomplete", "error")).response.id

        on_socket = respond()
        batch, output, _ = batches.results(ana, batches.start(ana, [{"prompt": "Hi", "max_tokens": 1, "store": False}]))
        response = ana.post("/v1/responses", json=UNSTORED).json()
        chat = ana.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 2, "store": False}).json()
        refused = ana.post("/v1/responses", json=UNSTORED | {"temperature": 9}).headers["X-Request-Id"]
        gone = response["id"], chat["id"], refused, output["line-0"]["response"]["request_id"]
        until(lambda: all(ana.record(each)["blanked_at"] for each in gone))
        continued = respond(previous_response_id=on_socket)
    until(lambda: ana.record(on_socket)["blanked_at"] and ana.record(continued)["blanked_at"])
    assert (response["store"], turn["store"], ana.record(chat["id"])["completion_tokens"]) == (False, True, 2)
    assert output["line-0"]["response"]["body"]["choices"][0]["text"] and batch["status"] == "completed"
    assert [ana.get(f"/v1/responses/{each['id']}").status_code for each in (response, turn, polled)] == [410, 200, 200]


def uses(client, response, **more):
    """The statuses of reading a response, continuing it, referring to its output, and adding that to a conversation."""
    reference = [{"type": "item_reference", "id": response["output"][0]["id"]}]
    replies = [
        client.get(f"/v1/responses/{response['id']}"),
        client.post("/v1/responses", json=UNSTORED | more | {"previous_response_id": response["id"]}),
        client.post("/v1/responses", json=UNSTORED | more | {"input": reference}),
        client.post("/v1/conversations", json={"items": reference}),
    ]
    return [reply.status_code for reply in replies]


def test_a_response_is_refused_from_its_end_although_it_has_not_been_blanked(ana):
    assert uses(ana, ana.post("/v1/responses", json=UNSTORED).json()) == [410] * 4
    with ana.openai().responses.connect() as socket:  # An open socket holds off the blanking.
        socket.response.create(**UNSTORED)
        held = next(event for event in socket if event.type == "response.incomplete").response.to_dict()
        assert (uses(ana, held), ana.record(held["id"])["blanked_at"]) == ([410] * 4, None)
        socket.response.create(**UNSTORED | {"store": True}, previous_response_id=held["id"])
        assert "which has `store: false`" in socket.recv().error.message


def test_a_polled_response_gives_its_texts_only_to_those_that_do_not_store_them(ana):
    ana.ended(polled := ana.post("/v1/responses", json=UNSTORED | {"background": True}).json()["id"])
    response = ana.get(f"/v1/responses/{polled}").json()
    assert (uses(ana, response), uses(ana, response, store=True)) == ([200, 200, 200, 400], [200, 400, 400, 400])


def test_cancelling_a_response_that_is_not_stored_returns_it(ana):
    with ana.openai().responses.create(input="Hi", store=False, stream=True, extra_body={"ignore_eos": True}) as stream:
        assert ana.post(f"/v1/responses/{next(stream).response.id}/cancel").json()["status"] == "cancelled"


def test_only_the_process_that_has_the_client_blanks_its_texts_while_it_lives(world, monkeypatch):
    monkeypatch.setattr(expiry, "LEAST_SECONDS", 0)
    request, other = world.admit(blank_after=0), world.add_process("web")
    world.admit()
    assert expiry.unstored(world.web, set()) == []
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    settling.settle(100)
    assert expiry.unstored(world.web, {"token"}) == expiry.unstored(other, set()) == []
    assert expiry.unstored(world.web, set()) == [request.pk]
    world.web.stopped_at = request.created_at
    world.web.save()
    assert expiry.unstored(other, set()) == [request.pk]


@pytest.mark.parametrize(("always", "seconds"), [(False, 0), (True, None)])
def test_a_server_may_always_store_and_then_says_so(settings, always, seconds):
    settings.REINS_ALWAYS_STORE = always
    assert (RequestContext(None, body=UNSTORED).blank_after, repeated_in(UNSTORED, {})["store"]) == (seconds, always)
