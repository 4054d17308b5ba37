import pytest

from requests_app.operations import aborting
from requests_app.operations.selectors import Selector
from tests.harness.forms import send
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


@pytest.mark.slow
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
        assert "Aborted 2 requests" in send(browser, browser.get(f"{ABORT}?user=ana"), pause="on", note=note).text
    assert site.ana.post("/v1/completions", json={"prompt": "Again"}).status_code == 503
    assert statuses(site, live) == [True, True, False]
    entries = site.operator.audit()[:2]
    assert [(e["action"], e["via"], e["selector"], e["note"]) for e in entries] == [
        (action, "admin", {"user": "ana"}, note) for action in ("abort", "pause")
    ]


def test_an_abort_says_which_names_do_not_exist_and_tells_an_ordinary_user_nothing_about_others(site):
    model = site.engine()["model"]
    assert "unknown" not in site.operator.abort(user="ana", key=site.ana.id, model=model)
    assert site.operator.abort(user="anna", key="key-0", model=model)["unknown"] == {"user": "anna", "key": "key-0"}
    assert site.ana.abort(user="ana", model="typo", dry_run=True)["unknown"] == {"model": "typo"}
    assert site.ana.abort(user="ben", key=site.ben.id)["unknown"] == {"user": "ben", "key": site.ben.id}
    ran = site.run("abort", "--user", "anna")
    assert (ran.returncode, "There is no user 'anna'." in ran.stderr) == (1, True)


def test_names_are_looked_up_before_the_write_which_gets_only_live_requests(world):
    ended, live, written = world.admit(), world.admit(label="job"), []

    def abort(*names):
        def write(stop, requests, batches):
            written.append([request.public_id for request in requests])
            return stop(requests, batches)

        return aborting.abort(Selector(list(names)), world.caller.abort_scope(), world.caller.as_actor(), write)

    abort(ended.public_id)
    assert abort(ended.public_id, "nothing").already_finished == {ended.public_id: "aborted"}
    assert abort(ended.public_id, "nothing", "job").not_found == [ended.public_id, "nothing"]
    assert written == [[ended.public_id], [live.public_id]]
