import html
import re

import pytest
from django.contrib.auth.models import Permission, User

from requests_app.admin import audit_search, sentences
from requests_app.auth import keys
from requests_app.auth.callers import Actor
from requests_app.models import AuditEntry, Request
from requests_app.operations import audit, key_changes
from tests.harness.forms import words


def test_the_audit_pages_show_any_text_and_name_the_via_field_as_the_api_does(admin_client):
    entry = audit.record(Actor("olga\0", "cli", "half \ud83d"), "abort", {"user": "ana"}, {"stopped": []})
    for path in "", f"{entry.public_id}/change/":
        page = admin_client.get(f"/admin/requests_app/auditentry/{path}").text
        for shown in r"olga\u0000", r"half \ud83d", "aborted 0 requests, choosing all with user ana.", "Shell", ">Via":
            assert shown in page


@pytest.mark.parametrize("action", AuditEntry.Action.values)
def test_an_entry_that_lacks_its_usual_fields_still_has_a_sentence(action):
    assert sentences.sentence(AuditEntry(actor="olga", action=action, selector={}, result={})).startswith("olga ")


KEY, STOPPED = {"key": "key-0123456789ab", "user": "ana"}, [{"id": "cmpl-1", "completion_tokens": 2}]
ENTRIES = [
    ("abort", {"stop_all": True}, {"stopped": STOPPED, "cancelled": ["batch_1"]}),
    ("abort", {"req_ids": ["cmpl-1"]}, {"stopped": STOPPED}),
    ("pause", {"all": True}, {"changed": False}),
    ("resume", {"user": "ana"}, {"changed": False}),
    ("key_create", KEY, {"name": "Büro", "tokens_per_day": 5000, "new_user": True}),
    ("key_change", KEY, {"before": {"models": ["m"]}, "after": {"models": None}}),
    ("key_revoke", KEY | {"abort": True}, {"changed": True, "stopped": STOPPED}),
    ("account_change", {"user": "ana"}, {"changed": ["password"], "password_disabled": True}),
    ("account_change", {"user": "ana"}, {"linked": "https://id.example"}),
    ("account_change", {"user": "ana"}, {"unlocked": 3}),
    ("export", {"texts": "true"}, {"format": "csv", "texts": "own"}),
    ("prune_start", {}, {}),
    ("prune", {}, {"blanked": 3, "complete": False}),
    ("batch_cancel", {"batch": "batch_1"}, {"changed": True, "stopped": STOPPED}),
    ("file_delete", {"file": "file-1", "user": "ana"}, {"bytes": 5}),
    (
        "webhook_create",
        {"webhook": "wh_1", "user": "ana"},
        {"host": "a.example", "events": ["batch.*"], "scope": "all"},
    ),
    ("webhook_delete", {"webhook": "wh_1", "user": "ana"}, {"dropped": 0}),
    ("webhook_resend", {"webhook": "wh_1", "event": "evt_1"}, {}),
    *((f"team_{verb}", {"team": "crew"}, {}) for verb in ("create", "change", "delete")),
    ("price_change", {"model": "m"}, {"before": {"input": "1"}, "after": None}),
    ("erase", {"erased": "req_ids"}, {"requests": 1, "files": 0, "file_lines": 0}),
    ("sign_in", {"user": "ana"}, {"created": True, "groups_added": ["Auditors"]}),
    ("model_pause", {"model": "m"}, {"mode": "abort", "clear_cache": True, "stopped": STOPPED}),
    ("model_sleep", {"model": "m"}, {"mode": "keep", "level": 1}),
    *((action, {"model": "m"}, {"changed": True}) for action in ("model_resume", "model_wake")),
    ("cache_reset", {"model": "m"}, {}),
    ("weights_update", {"model": "m"}, {"version": "step-7", "path": "/run/7"}),
    ("adapter_load", {"adapter": "sql"}, {"model": "m", "path": "/adapters/sql"}),
    ("adapter_unload", {"adapter": "sql"}, {}),
    ("database_copy", {"from": "/data/reins.sqlite3", "to": "reins on db"}, {"rows": 9000, "requests": 2}),
    ("config_reload", {"config": "/etc/models.toml"}, {}),
    ("config_reload", {"config": "/etc/models.toml"}, {"added": ["a", "b"], "removed": ["c"]}),
    ("config_reload", {"config": "/etc/models.toml"}, {"undone": True, "failed": "a"}),
]


def found(query):
    return [each.action for each in audit_search.narrow(AuditEntry.objects.all(), query)]


def test_every_kind_of_entry_is_found_by_each_word_of_its_sentence(db):
    assert {action for action, _, _ in ENTRIES} == set(AuditEntry.Action.values)
    for action, selector, result in ENTRIES:
        entry = audit.record(Actor("olga", "cli"), action, selector, result)
        said, only = sentences.sentence(entry), AuditEntry.objects.filter(pk=entry.pk)
        assert " acted " not in said
        words = [word for word in said.split() if not word.strip(",.").isdecimal()]
        assert [word for word in words if not audit_search.narrow(only, f"olga {word}").exists()] == [], said
    assert found("revoked") == found("REVOKED the key of ana") == ["key_revoke"]


def test_a_keys_entries_are_found_by_its_name_and_show_it(admin_client, admin_user):
    (key, _), (other, _) = (keys.issue(admin_user, name) for name in ("Büro laptop", "other"))
    for each in key, other:
        key_changes.revoke(each, False, Actor("olga", "cli"))
    page = words(admin_client.get("/admin/requests_app/auditentry/", {"q": "büro"}))
    assert (f"revoked the key “Büro laptop”, {key.public_id}" in page, other.public_id in page) == (True, False)


def test_a_search_of_a_long_trail_says_where_it_stopped_and_goes_on_from_there(admin_client, monkeypatch):
    monkeypatch.setattr(audit_search, "SEARCHED", 2)
    for number in range(5):
        audit.record(Actor("olga", "cli"), "pause", {"user": f"ana{number}"}, {"changed": True})
    query, pages = "?q=paused", []
    while query:
        page = admin_client.get(f"/admin/requests_app/auditentry/{query}").text
        pages.append(re.findall(r"paused user ana(\d)", page))
        query = html.unescape("".join(re.findall('href="([^"]+)">Search older', page)))
    assert pages == [["4", "3"], ["2", "1"], ["0"]]
    assert 'name="id__lte"' not in page


def test_an_abort_is_found_by_a_choices_id_however_old_it_is(world, monkeypatch):
    monkeypatch.setattr(audit_search, "SEARCHED", 1)
    stopped, unknown = f"cmpl-{'a' * 24}", f"cmpl-{'b' * 24}"
    old, new = (audit.record(Actor("olga", "cli"), "abort", {"req_ids": [each]}, {}) for each in (stopped, unknown))
    Request.objects.filter(pk=world.admit().pk).update(public_id=stopped, audit_id=old.public_id)
    found = [list(audit_search.search(AuditEntry.objects.all(), f"{each}_0")[0]) for each in (stopped, unknown)]
    assert found == [[old], [new]]


def test_a_change_says_what_an_empty_limit_means_and_formats_times():
    before = {"models": ["m"], "tokens_per_day": 5, "expires_at": "2030-01-31T18:00:00.5+00:00"}
    assert sentences.changes(AuditEntry(result={"before": before, "after": dict.fromkeys(before)})) == [
        ("models", "m", "all models"),
        ("tokens per day", "5", "no limit"),
        ("expires at", "2030-01-31 18:00:00 UTC", "never"),
    ]


def test_an_export_is_recorded_with_the_texts_that_it_could_have(world, client):
    auditor = User.objects.create(username="audrey", is_staff=True)
    auditor.user_permissions.set(Permission.objects.filter(codename="view_request"))
    client.force_login(auditor)
    assert client.get("/api/requests/export.csv?texts=true").status_code == 200
    assert (
        sentences.sentence(AuditEntry.objects.get()) == "audrey exported requests, with only their own texts, as CSV."
    )


def test_a_reload_that_was_undone_names_the_model_that_failed():
    entry = AuditEntry(action="config_reload", selector={"config": "m.toml"}, result={"undone": True, "failed": "a"})
    assert sentences.sentence(entry).endswith("tried to reload m.toml, which was undone because a failed to load.")
