import asyncio

import pytest
from django.db import OperationalError

from requests_app.admission import refusals
from requests_app.admission.requests import RequestContext
from requests_app.api.control.records import BackgroundProtocol
from requests_app.auth import keys
from requests_app.core.errors import ApiError
from requests_app.lifecycle import transitions
from requests_app.models import Request


@pytest.fixture
def send_bad(world, client):
    headers = {"Authorization": f"Bearer {keys.issue(world.caller.user, 'test')[1]}"}
    return lambda **more: client.post("/api/requests/", {"prompt": 5} | more, "application/json", headers=headers)


def test_when_the_rejected_row_cannot_be_written_the_caller_still_gets_the_400(send_bad, monkeypatch, caplog):
    def fail(*arguments, **known):
        raise OperationalError("database or disk is full")

    monkeypatch.setattr(transitions, "reject", fail)
    reply = send_bad()
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")
    assert "disk is full" in caplog.text


def test_a_flood_of_bad_calls_is_recorded_only_in_part(send_bad, monkeypatch):
    monkeypatch.setattr(refusals, "cap", refusals.HourlyCap(3, clock=lambda: 0))
    assert {send_bad(padding="x" * 100_000, request_id="y" * 1000).status_code for _ in range(6)} == {400}
    assert Request.objects.count() == 3
    assert all(len(str(row.body.input)) < 2100 and len(row.label) == 255 for row in Request.objects.all())


@pytest.mark.parametrize(("param", "at_fault"), [("[3].temperature", "dan"), (None, "ada")])
def test_a_refused_list_keeps_each_end_users_items_in_a_record_of_their_own(world, param, at_fault):
    items = [{"prompt": "a", "user": "ada", "request_id": "hers"}, {"prompt": "b"}, {"prompt": "c", "user": "ada"}]
    items.append({"prompt": "d", "user": "dan"})
    error = ApiError("invalid_value", "It may quote the item.", param)
    asyncio.run(refusals.record(BackgroundProtocol().identify(RequestContext(world.caller), items), error))
    rows = {row.end_user: row for row in Request.objects.all()}
    kept = {name: (row.label, row.body.input) for name, row in rows.items()}
    assert kept == {"ada": ("hers", [items[0], items[2]]), None: (None, [items[1]]), "dan": (None, [items[3]])}
    quoting = [row.public_id for row in rows.values() if "quote" in row.error["message"]]
    assert quoting == [error.request_id] == [rows[at_fault].public_id]
