from requests_app.auth.callers import Actor
from requests_app.operations import audit


def test_the_audit_pages_show_any_text_and_name_the_via_field_as_the_api_does(admin_client):
    entry = audit.record(Actor("olga\0", "cli", "half \ud83d"), "abort", {"user": "ana"}, {"stopped": []})
    for path in "", f"{entry.public_id}/change/":
        page = admin_client.get(f"/admin/requests_app/auditentry/{path}").text
        for shown in r"olga\u0000", r"half \ud83d", "user: &quot;ana&quot;", "stopped: 0", "Shell", ">Via":
            assert shown in page
