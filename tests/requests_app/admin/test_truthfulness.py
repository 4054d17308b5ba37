"""The console says what is so: its lists match its exports and aborts, and each action reports what it changed."""

import csv
import html
import io
import json
import re
import signal

import pytest

from benchmarks.services import until
from tests.harness import batches, logins
from tests.harness.forms import send, words
from tests.harness.site import ENDLESS, FAKE_MODEL, unique

PAGES = "/admin/requests_app"
LIST = f"{PAGES}/request/"


@pytest.fixture
def browser(site):
    with site.admin() as browser:
        yield browser


def listed(page):
    return re.findall(r'<a class="id" href="[^"]*">([^<]+)</a>', page.text)


def abort_all(browser, page):
    return send(browser, browser.submit(str(page.url), action="abort_selected", select_across=1))


@pytest.mark.both_databases
def test_a_search_looks_in_every_kind_of_name(site, ana, browser):
    name = unique()
    ids = [ana.background(max_tokens=1, user=name), site.operator.new_key(name).background(max_tokens=1, user=name)]
    ids += [ana.background(max_tokens=1, request_id=name), site.operator.new_key("ben", name=name).background()]
    assert listed(browser.get(LIST, params={"q": name})) == ids[::-1]


@pytest.mark.both_databases
@pytest.mark.parametrize("more", ["", "&status=running&status=queued", "&model=fake-model&last=1h", "&stage=ended"])
def test_what_is_listed_is_what_is_exported_and_what_abort_all_stops(site, ana, browser, more):
    name = unique()
    ended = ana.ended(ana.background(max_tokens=1, user=name, prompt="José"))["id"]
    live, spared = [ana.start_endless(user=name), ana.start_endless(request_id=name)], ana.start_endless()
    page = browser.get(f"{LIST}?q={name}+{more}")
    assert listed(page) == live[::-1] * ("ended" not in more) + [ended] * ("status" not in more)
    export = browser.get(html.unescape(re.search(r'href="([^"]*)">CSV with texts', page.text)[1]))
    rows = list(csv.DictReader(io.StringIO(export.content.decode("utf-8-sig"))))
    assert [row["id"] for row in rows] == listed(page)
    assert all(("José" in row["input"]) == (row["id"] == ended) for row in rows)
    abort_all(browser, page)
    assert {each for each in (*live, spared) if ana.record(each)["finished_at"]} == set(live) & set(listed(page))


def test_a_page_past_the_end_is_the_last_page_and_an_abort_returns_to_its_list(site, ana, browser):
    live = ana.start_endless(user=(name := unique()))
    page = browser.get(LIST, params={"end_user": name, "stage": "live", "p": 7})
    assert listed(page) == [live]
    report = abort_all(browser, page)
    assert (report.url.params["end_user"], listed(report)) == (name, [])
    assert "Aborted 1 request" in report.text and "Nothing was" not in report.text


def test_a_models_short_name_selects_its_requests_and_a_bad_date_is_marked(site, ana, browser):
    live = ana.start_endless(request_id="the-label", user="the-visitor")
    question = words(browser.get(f"{LIST}abort/", params={"model": FAKE_MODEL.partition("/")[2] + " "}))
    assert all(part in question for part in (live, "label the-label", "end user the-visitor"))
    for path in LIST, f"{PAGES}/tally/":
        page = browser.get(path, params={"created_after": "26/26/2026", "user": "ana"})
        assert (page.status_code, 'value="ana"' in page.text) == (400, True)
        assert re.search('id="error-created_after"[^>]*>Give a date as', page.text)


@pytest.mark.both_databases
def test_a_form_saves_only_the_fields_that_were_edited(site, browser):
    key = site.operator.new_key("ana", name="old", tokens_per_day=5, models=[FAKE_MODEL], expires_at="2999-01-01")
    page = browser.get(f"{PAGES}/apikey/{key.id}/change/")
    meanwhile = {"tokens_per_day": 9, "expires_at": "2998-01-01T00:00:00Z", "models": []}
    site.operator.patch(f"/api/keys/{key.id}/", json=meanwhile)
    saved = words(send(browser, page, name="new"))
    assert site.operator.get(f"/api/keys/{key.id}/").json().items() >= (meanwhile | {"name": "new"}).items()
    assert site.operator.audit()[0]["result"] == {"before": {"name": "old"}, "after": {"name": "new"}}
    assert all(part in saved for part in ("Changed “Name” of", "name: old → new", "created the key “old”"))
    assert "Nothing was changed" in send(browser, page, name="new").text

    revoked = words(send(browser, browser.get(f"{PAGES}/apikey/{key.id}/revoke/")))
    assert "revoked the key" in revoked and "A revoked key cannot be changed" in revoked
    assert send(browser, page, name="newer").status_code == 400


def test_a_stale_form_of_a_team_or_an_account_keeps_what_others_changed(site, browser):
    name = unique()
    site.operator.post("/api/teams/", json={"name": name, "members": ["ana", name]})
    [(team,)] = site.query(f"SELECT id FROM requests_app_team WHERE name = '{name}'")
    page, key = browser.get(f"{PAGES}/team/{team}/change/"), site.operator.new_key("ben", team=name)
    assert "Changed “Members”" in send(browser, send(browser, page, members=name)).text
    assert site.operator.get(f"/api/teams/{name}/").json()["members"] == sorted(["ben", name])
    assert key.get("/v1/models").status_code == 200

    [(user,)] = site.query(f"SELECT id FROM auth_user WHERE username = '{name}'")
    [(auditors,)] = site.query("SELECT id FROM auth_group WHERE name = 'Auditors'")
    page = browser.get(f"/admin/auth/user/{user}/change/")
    send(browser, page, groups=auditors, is_staff="on")
    send(browser, page, username=f"{name}-2")
    result = site.operator.audit()[0]["result"]
    assert (result["groups"], result["is_staff"], result["before"]) == (["Auditors"], True, {"username": name})


@pytest.mark.both_databases
def test_sending_a_form_twice_makes_one_key(site, browser):
    page, name = browser.get(f"{PAGES}/apikey/add/"), unique()
    user = re.search(r'value="(\d+)">ben<', page.text)[1]
    first, second = (send(browser, page, user=user, name=name).text for _ in range(2))
    assert ('"secret"' in first, '"secret"' in second, "no other was made" in second) == (True, False, True)
    assert [key["name"] for key in site.operator.get("/api/keys/?user=ben").json()["results"]].count(name) == 1


def test_pausing_and_resuming_report_what_they_changed_and_a_pause_shows_on_every_page(site, ana, browser):
    def change(verb, scope, name="", note=""):
        return words(browser.submit(f"{PAGES}/pause/{verb}/", scope=scope, name=name, note=note))

    assert "Paused user ana." in change("add", "user", "ana", "first")
    again = change("add", "user", "ana", "second")
    assert "was already in force. It now has your note" in again and "admin: second" in again
    live = site.ben.start_endless()
    report = words(send(browser, browser.get(f"{LIST}abort-all/"), pause="on"))
    assert f"Paused everyone. Aborted 1 request: {live}" in report
    for path in re.findall(r'<a href="(/admin/[^"]*)"', browser.get("/admin/").text):
        assert "Paused: everyone." in browser.get(html.unescape(path)).text, path
    assert "Lifted the pause of user ana. Calls are still refused for everyone." in change("resume", "user", "ana")
    assert "Resumed everyone." in change("resume", "all")
    assert "Nothing changed: there was no pause of everyone." in change("resume", "all")


def test_a_teams_admin_is_told_of_the_pauses_that_stop_their_team_and_of_no_others(site):
    site.operator.post("/api/teams/", json={"name": (name := unique()), "admins": [name], "members": ["ana"]})
    for user in "ana", "ben":
        site.operator.pause(user=user, note="private")
    page = words(logins.browser(site, logins.sessions(site, {name: None})[name]).get("/admin/"))
    assert ("Paused: user ana." in page, "user ben" in page, "private" in page) == (True, False, False)


@pytest.mark.slow
def test_a_killed_engine_is_announced_and_cannot_be_paused(own_site):
    site = own_site.serve_fake()
    dead = site.engine()["id"]
    site.child("engine").send_signal(signal.SIGKILL)
    with site.admin() as browser:
        page = until(lambda: "Another engine serves" in (text := words(browser.get(f"{PAGES}/apikey/"))) and text)
        assert re.search(rf"{dead} was killed by SIGKILL at [-\d]+ [:\d]+ UTC. That makes 1 failure", page), page
        assert f"{dead} lost" in words(browser.get(f"{PAGES}/engine/"))
        refusal = browser.submit(f"{PAGES}/pause/add/", scope="engine", name=dead)
        assert (refusal.status_code, "is not running" in refusal.text) == (400, True)
    assert site.engine()["state"] == "ready"

    assert site.run("shell", "-c", "Group.objects.filter(name='Operators').delete()").returncode == 0
    assert site.new_user("ops", "--operator").get("/api/engines/").status_code == 200


@pytest.mark.both_databases
def test_the_trail_is_in_sentences_and_finds_any_letters(site, ana, browser):
    name = f"José-{unique()}"
    site.operator.abort(end_user=name)
    browser.get("/api/usage/export.csv", params={"end_user": name})
    page = words(browser.get(f"{PAGES}/auditentry/", params={"q": name.lower()}))
    assert f"admin aborted 0 requests, choosing all with end user {name}." in page
    assert f"admin exported usage as CSV for end user {name}." in page


def test_a_record_reads_as_a_conversation_and_a_session_is_one_page(site, ana, browser):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    messages = [
        {"role": "user", "content": "Is it wet?"},
        {"role": "assistant", "reasoning": "I need the tool.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    ]
    site.operator.post("/api/prices/", json={"model": FAKE_MODEL, "input": "1000000", "output": "0"})
    ana, session = site.operator.new_key("ana"), unique()
    ana.headers["X-Session-Id"] = session
    done = ana.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 2}).json()
    live = ana.start_endless(prompt="one two three")
    site.operator.delete(f"/api/prices/{FAKE_MODEL}/")
    record = words(browser.get(f"{LIST}{done['id']}/change/"))
    turns = "user Is it wet. assistant Thinking I need the tool. Tool call weather .*Oslo.* tool Result weather rain"
    assert re.search(f"{turns} Output 2 tokens, cut at the token limit.* Raw JSON.* Queue.* Prefill.* Decoding", record)
    assert "Is it wet?" in browser.get(LIST, params={"session": session}).text

    thread = browser.get(f"{LIST}thread/", params={"session": session})
    assert listed(thread) == [done["id"], live]
    assert f"Total cost {done['usage']['prompt_tokens'] + 3} " in words(thread)
    stop = html.unescape(re.search(r'href="([^"]*)">Stop this session', thread.text)[1])
    assert f"Aborted 1 request: {live}" in send(browser, browser.get(stop)).text


@pytest.mark.parametrize("body", [[], "text", {"messages": [5, [], {"role": {}, "content": [{"type": []}]}]}], ids=str)
def test_a_refused_body_of_any_shape_has_a_page(site, ana, browser, body):
    refused = ana.post("/v1/chat/completions", content=json.dumps(body)).headers["X-Request-Id"]
    assert listed(browser.get(LIST, params={"q": refused})) == [refused]
    assert "Rejected" in browser.get(f"{LIST}{refused}/change/").text


def test_an_abort_that_would_cancel_a_batch_says_so_first(site, ana, browser):
    batch = batches.start(ana, [{"prompt": "Hi"} | ENDLESS])
    until(lambda: ana.rows(batch=batch))
    question = browser.get(f"{LIST}abort/", params={"user": "ana"})
    assert f"These batches are cancelled, with all of their lines {batch}, of ana" in words(question)
    assert f"Cancelled 1 batch: {batch}" in send(browser, question).text


@pytest.mark.both_databases
def test_a_list_is_sorted_and_the_usage_chart_adds_up_to_the_table(site, browser):
    name, ids = unique(), []
    for number in range(8):
        client = site.operator.new_key(f"{name}-{number}")
        ids.append(client.ended(client.background(max_tokens=8 - number, user=name))["id"])
    assert listed(browser.get(LIST, params={"end_user": name, "o": "-6"})) == ids
    assert listed(browser.get(LIST, params={"end_user": name, "o": "6"})) == ids[::-1]
    for group, labels, tokens in [
        ("user", [*(f"{name}-{number}" for number in range(6)), "others"], [12, 11, 10, 9, 8, 7, 6 + 5]),
        ("team", ["no team"], [68]),
        ("day", ["total"], [68]),
    ]:
        page = browser.get(f"{PAGES}/tally/", params={"end_user": name, "group_by": group})
        chart = json.loads(re.search('<script id="usage"[^>]*>(.*?)</script>', page.text)[1])
        assert (chart["labels"], [sum(series) for series in chart["tokens"]]) == (labels, tokens)
        assert "Total 8 32 36 " in words(page)
