import json
import re

import pytest

from tests.harness.site import PASSWORD, unique


def test_an_operators_abort_is_audited_through_each_interface_and_a_users_own_is_not(site):
    ids = [site.ana.start_endless() for _ in range(5)]
    reply = site.operator.post("/v1/abort_requests", json={"req_ids": ids[:1], "note": "by rest\0"}).json()
    with site.operator.websocket() as socket, site.admin() as browser:
        socket.send("abort", id=ids[1], note="by socket")
        site.ana.ended(ids[1])
        page = browser.submit(f"/admin/requests_app/request/{ids[2]}/abort/", confirmed="yes", note="by admin")
        entry_page = browser.get(re.search(r'href="([^"]+)">Audit entry', page.text)[1]).text
        assert "by admin" in entry_page and ids[2] in entry_page
        assert ids[0][:20] in browser.get("/admin/requests_app/auditentry/", params={"q": ids[0]}).text
    site.run("abort", ids[3], "--note", "by shell", SUDO_USER="olga")
    site.operator.abort(ids[4], dry_run=True)
    site.ana.abort(ids[4])

    entries = site.operator.audit()[3::-1]
    assert entries[0]["id"] == reply["request_id"]
    assert [(each["actor"], each["via"], each["note"]) for each in entries] == [
        ("admin", "api", "by rest\0"),
        ("admin", "websocket", "by socket"),
        ("admin", "admin", "by admin"),
        ("olga", "cli", "by shell"),
    ]
    for entry, public_id in zip(entries, ids, strict=False):
        count = site.ana.record(public_id)["completion_tokens"]
        assert entry["selector"] == {"req_ids": [public_id]}
        assert entry["result"] == {"stopped": [{"id": public_id, "completion_tokens": count}]}
    assert site.ana.get("/api/audit/").status_code == 403


@pytest.mark.both_databases
def test_the_database_itself_refuses_to_change_the_audit_trail(site):
    before = site.operator.audit()
    attempts = """
for change in (lambda rows: rows.update(note="forged"), lambda rows: rows.delete()):
    try:
        change(AuditEntry.objects.all())
    except Exception as error:
        print(error)
"""
    assert site.run("shell", "-c", attempts).stdout.count("The audit trail is append-only.") == 2
    assert site.operator.audit() == before


def test_reading_other_peoples_texts_is_a_permission_of_its_own(site):
    secret = unique()
    live = site.ana.start_endless(prompt=secret)
    rejected = site.ana.post("/v1/completions", json={"prompt": [[secret]]}).headers["X-Request-Id"]
    watcher = site.operator.new_key("watcher")
    grant = f"""
user = User.objects.get(username="watcher")
user.user_permissions.set(Permission.objects.filter(codename__in=["view_request", "abort_request"]))
user.is_staff = True
user.set_password({PASSWORD!r})
user.save()
"""
    assert site.run("shell", "-c", grant).returncode == 0

    paths = [f"/api/requests/{each}/" for each in (live, rejected)]
    paths += [f"/api/requests/export.{kind}?texts=true&user=ana" for kind in ("csv", "jsonl")]
    paths += ["/api/requests/", "/api/requests/export.csv"]
    assert all(secret in site.operator.get(path).text for path in paths)
    assert {(reply.status_code, secret in reply.text) for reply in map(watcher.get, paths)} == {(200, False)}
    with watcher.websocket() as socket:
        socket.send("attach", id=live)
        assert socket.expect("error")["error"]["code"] == "permission_denied"
    with site.admin("watcher") as browser:
        for page in (browser.get(f"/admin/requests_app/request/{each}/change/").text for each in (live, rejected)):
            assert "view_text" in page and secret not in page
    ended = watcher.post(f"/api/requests/{live}/abort/").json()
    assert (ended["status"], ended["input"], ended["choices"][0]["text"]) == ("aborted", None, None)
    assert secret in json.dumps(watcher.record(watcher.background(prompt=secret)))


def test_changing_a_user_in_the_admin_is_audited(site):
    name = unique()
    site.operator.new_key(name)
    with site.admin() as browser:
        page = re.search(r"/admin/auth/user/\d+/change/", browser.get("/admin/auth/user/", params={"q": name}).text)[0]
        browser.submit(page, username=name, date_joined_0="2026-01-01", date_joined_1="00:00:00")
    entry = site.operator.audit()[0]
    assert (entry["action"], entry["selector"], entry["result"]["is_active"]) == (
        "account_change",
        {"user": name},
        False,
    )
