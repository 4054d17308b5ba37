import pytest

from requests_app.admin import sentences
from requests_app.auth.callers import Actor
from requests_app.models import AuditEntry
from requests_app.operations import audit


def test_the_audit_pages_show_any_text_and_name_the_via_field_as_the_api_does(admin_client):
    entry = audit.record(Actor("olga\0", "cli", "half \ud83d"), "abort", {"user": "ana"}, {"stopped": []})
    for path in "", f"{entry.public_id}/change/":
        page = admin_client.get(f"/admin/requests_app/auditentry/{path}").text
        for shown in r"olga\u0000", r"half \ud83d", "aborted 0 requests, choosing all with user ana.", "Shell", ">Via":
            assert shown in page


@pytest.mark.parametrize("action", AuditEntry.Action.values)
def test_an_entry_that_lacks_its_usual_fields_still_has_a_sentence(action):
    assert sentences.sentence(AuditEntry(actor="olga", action=action, selector={}, result={})).startswith("olga ")
