import pytest

from tests.harness.site import ENDLESS, unique

ABORT = "/admin/requests_app/request/abort/"


def named(result):
    return sorted({entry["request_id"].rpartition("_")[0] for entry in result["aborted"]})


@pytest.fixture
def live(site):
    """Three live requests: Ana's for the end users eve and max, and Ben's for eve."""
    made = (site.ana, "eve"), (site.ana, "max"), (site.ben, "eve")
    return [client.background(**ENDLESS, user=end_user) for client, end_user in made]


def statuses(site, ids):
    return [site.operator.record(each)["status"] == "aborted" for each in ids]


@pytest.mark.both_databases
def test_selectors_are_joined_by_and_and_a_dry_run_stops_nothing(site, live):
    key, model = site.ben.record(live[2])["key"], site.engine()["model"]
    for selector, chosen in [
        ({"user": "ana"}, live[:2]),
        ({"end_user": "eve"}, live[::2]),
        ({"key": key}, live[2:]),
        ({"model": model}, live),
        ({"stop_all": True}, live),
        ({"user": "ana", "key": key}, []),
        ({"user": "nobody"}, []),
        ({"user": "ana", "older_than": 3600}, []),
        ({"user": "ana", "older_than": 0}, live[:2]),
        ({"user": "ana", "req_ids": live[1:]}, live[1:2]),
    ]:
        assert named(site.operator.abort(**selector, dry_run=True)) == sorted(chosen), selector
    assert statuses(site, live) == [False] * 3

    assert named(site.operator.abort(user="ana", end_user="eve", note="runaway")) == live[:1]
    assert statuses(site, live) == [True, False, False]
    assert site.ana.record(live[0])["abort_note"] == "runaway"


def test_a_selector_reaches_only_the_callers_own_requests(site, live):
    assert named(site.ben.abort(user="ana")) == named(site.ben.abort(user="ana", dry_run=True)) == []
    assert named(site.ben.abort(end_user="eve")) == live[2:]
    assert statuses(site, live) == [False, False, True]


def test_a_bad_selector_is_named_and_never_widens(site, live):
    for body, param in [
        *(({name: value}, name) for name in ("user", "key", "end_user", "model") for value in (None, "", [], 7)),
        ({"user": "ana", "end_user": None}, "end_user"),
        ({"user": "ana", "req_ids": []}, "req_ids"),
        ({"user": "ana", "stop_all": True}, "stop_all"),
        ({"usr": "ana"}, "usr"),
        ({"user": "ana\0"}, "user"),
        *(({"older_than": value}, "older_than") for value in (None, "60", -1, 0, 1e300, True)),
        *(({"stop_all": True, "dry_run": value}, "dry_run") for value in (None, "true", 1)),
        ({"dry_run": True, "note": "only a note"}, "req_ids"),
    ]:
        reply = site.operator.post("/v1/abort_requests", json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), body
    with site.admin() as browser:
        for query in "", "?user=", "?usr=ana", "?older_than=soon", "?user=ana&user=ben", "?user=ana&model=":
            assert browser.submit(ABORT + query, confirmed="yes").status_code == 400, query
        everything = {"action": "abort_selected", "select_across": 1, "_selected_action": 1, "confirmed": "yes"}
        for query in "?user=", "?usr=ana", "?stage=lve", "?created_after=yesterday", "?q=":
            assert browser.submit(f"/admin/requests_app/request/{query}", **everything).status_code == 400, query
    assert statuses(site, live) == [False] * 3


def test_the_shell_aborts_by_selector(site, live):
    assert site.run("abort", "--user", "").returncode == 2
    tried = site.run("abort", "--end-user", "eve", "--older-than", "0s", "--dry-run").stdout
    assert [line.split()[:2] for line in tried.splitlines()] == [[each, "would"] for each in live[::2]]
    assert site.run("abort", "--user", "ana", "--end-user", "max").stdout.startswith(f"{live[1]} aborted")
    assert statuses(site, live) == [False, True, False]


def test_the_admin_shows_what_matches_and_can_pause_before_it_aborts(site, live):
    note = unique()
    with site.admin() as browser:
        shown = browser.get(ABORT, params={"user": "ana", "key": ""}).text
        assert [each in shown for each in live] == [True, True, False]
        assert "Aborted 2 requests" in browser.submit(f"{ABORT}?user=ana", confirmed="y", pause="on", note=note).text
    assert site.ana.post("/v1/completions", json={"prompt": "Again"}).status_code == 503
    assert statuses(site, live) == [True, True, False]
    entries = site.operator.audit()[:2]
    assert [(e["action"], e["via"], e["selector"], e["note"]) for e in entries] == [
        (action, "admin", {"user": "ana"}, note) for action in ("abort", "pause")
    ]
