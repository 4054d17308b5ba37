import html
import json
import re

import pytest

from tests.harness.forms import send
from tests.harness.site import ENDLESS, PASSWORD, Client, unique

LIST, KEYS = "/admin/requests_app/request/", "/admin/requests_app/apikey/"


def row_numbers(page):
    return re.findall(r'name="_selected_action" value="(\d+)"', page.text)


def confirm(browser, page):
    """Submits a confirmation page's form, as a browser would."""
    form = {}
    for name, value in re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text):
        form.setdefault(name, []).append(value)
    return browser.submit(str(page.url), **form)


def test_a_requests_page_shows_input_output_and_events_and_keeps_markup_as_text(site, ana):
    markup = "<script>alert(1)</script>\0\ud83d"
    body = {"prompt": "one, two, three,", "temperature": 0, "max_tokens": 3, "request_id": markup, "extra": markup}
    reply = ana.post("/v1/completions", content=json.dumps(body)).json()
    request_id, output = reply["id"], reply["choices"][0]["text"]
    with site.admin() as browser:
        listed = browser.get(LIST, params={"q": request_id})
        page = browser.get(f"{LIST}{row_numbers(listed)[0]}/change/")
    for shown in (listed, page):
        assert "<script>alert" not in shown.text
        assert "<script>alert(1)</script>\\u0000\\ud83d" in html.unescape(shown.text)
    assert len(output.split()) == 3
    assert all(part in page.text for part in ("one, two, three,", output, site.engine()["id"], "completed"))


@pytest.mark.both_databases
def test_the_list_is_searched_and_filtered(site, ana):
    label = unique()
    live, _ = ana.start_endless(request_id=label), ana.ended(ana.background(max_tokens=1, request_id=label))
    with site.admin() as browser:
        for query, count in [
            ({"q": label}, 2),
            ({"q": live[:16]}, 1),
            ({"q": label, "stage": "live"}, 1),
            ({"q": label, "status": "completed"}, 1),
            ({"q": label, "model": site.engine()["model"]}, 2),
            ({"q": label[:-1]}, 0),
        ]:
            assert len(row_numbers(browser.get(LIST, params=query))) == count, query


def test_the_record_is_read_only(site, ana):
    record = ana.ended(ana.background(max_tokens=1))
    with site.admin() as browser:
        [row] = row_numbers(browser.get(LIST, params={"q": record["id"]}))
        assert (
            browser.get(f"{LIST}add/").status_code
            == browser.submit(f"{LIST}{row}/delete/", post="yes").status_code
            == 403
        )
        browser.submit(f"{LIST}{row}/change/", status="queued")
        browser.submit(LIST, action="delete_selected", _selected_action=row, post="yes")
    assert ana.record(record["id"]) == record


def test_abort_selected_asks_first_and_stops_only_the_selected(site, ana):
    label = unique()
    chosen, spared = [ana.start_endless(request_id=label) for _ in range(2)], ana.start_endless()
    ana.ended(ana.background(max_tokens=1, request_id=label))
    with site.admin() as browser:
        rows = row_numbers(browser.get(LIST, params={"q": label}))
        question = browser.submit(LIST, action="abort_selected", index=0, select_across=0, _selected_action=rows)
        assert "2 requests are live" in question.text
        assert len(ana.rows(status="running")) == 3
        report = confirm(browser, question).text
        assert re.search(rf"Aborted 2 requests: {chosen[0]} \(\d+ tokens\), {chosen[1]} ", report)
        assert "Nothing was aborted" in confirm(browser, question).text
    assert [row["id"] for row in ana.rows(status="running")] == [spared]


def test_select_all_keeps_to_the_lists_filter(site, ana):
    label = unique()
    chosen, spared = [ana.start_endless(request_id=label) for _ in range(2)], ana.start_endless()
    with site.admin() as browser:
        rows = row_numbers(browser.get(LIST, params={"q": label}))
        form = {"action": "abort_selected", "index": 0, "select_across": 1, "_selected_action": rows[:1]}
        confirm(browser, browser.submit(f"{LIST}?q={label}", **form))
    assert [ana.record(each)["status"] for each in (*chosen, spared)] == ["aborted", "aborted", "running"]


def test_abort_all_asks_first(site, ana):
    live = ana.start_endless()
    with site.admin() as browser:
        assert "Abort all live requests" in browser.get(LIST).text
        question = browser.get(f"{LIST}abort-all/", params={"confirmed": "yes"})
        assert live in question.text
        assert browser.post(f"{LIST}abort-all/", data={"confirmed": "yes"}).status_code == 403
        assert ana.record(live)["status"] == "running"
        assert f"Aborted 1 request: {live}" in confirm(browser, question).text


def test_staff_who_are_not_operators_can_neither_see_nor_abort(site, ana):
    create = f"User.objects.create_user('clerk', password={PASSWORD!r}, is_staff=True)"
    assert site.run("shell", "-c", create).returncode == 0
    live = ana.start_endless()
    with site.admin("clerk") as browser:
        replies = [browser.get(path) for path in (LIST, f"{LIST}{live}/change/", f"{KEYS}add/")]
        replies += [browser.submit(f"{LIST}{path}/", confirmed="yes") for path in ("abort-all", f"{live}/abort")]
    assert {reply.status_code for reply in replies} == {403}
    assert ana.record(live)["status"] == "running"


@pytest.mark.both_databases
def test_a_key_is_shown_once_stored_hashed_and_can_be_revoked(site):
    name = unique()
    with site.admin() as browser:
        user = re.search(r'value="(\d+)">ben<', browser.get(f"{KEYS}add/").text)[1]
        secret = re.search(r'"secret">([\w-]+)<', browser.submit(f"{KEYS}add/", user=user, name=name).text)[1]
        listed = browser.get(KEYS, params={"q": name})
        [row] = row_numbers(listed)
        assert secret not in listed.text + browser.get(f"{KEYS}{row}/change/").text + site.log
        assert not any(secret.encode() in path.read_bytes() for path in site.folder.glob("data/reins.sqlite3*"))

        client = Client(site, secret)
        with client.websocket() as socket:
            running = socket.generate(prompt="Once", **ENDLESS)
            assert (
                "Revoked 1 key."
                in confirm(browser, browser.submit(KEYS, action="revoke_selected", _selected_action=row)).text
            )
            assert client.get("/v1/models").status_code == 401
            socket.expect_refusal()
    assert site.ben.ended(running)["abort_reason"] == "disconnect"


@pytest.mark.real_model
def test_engines_are_listed(site):
    with site.admin() as browser:
        page = browser.get("/admin/requests_app/engine/")
        detail = browser.get(re.search(r'href="(/admin/requests_app/engine/\d+/change/)', page.text)[1])
    assert site.engine()["id"] in page.text
    assert "fused path" in detail.text


def test_a_keys_quota_is_changed_and_its_work_aborted_with_its_revocation(site):
    client = site.operator.new_key("ana", tokens_per_day=10**9)
    running = client.start_endless()
    with site.admin() as browser:
        [row] = row_numbers(browser.get(KEYS, params={"q": client.id, "state": "working"}))
        browser.submit(f"{KEYS}{row}/change/", name="limited", max_live_requests=1, min_priority=0, note="too eager")
        assert client.post("/api/requests/", json={"prompt": "Hi"}).status_code == 429
        question = browser.submit(KEYS, action="revoke_selected", _selected_action=row, index=0)
        assert client.id in question.text and client.get("/v1/models").status_code == 200
        report = send(browser, question, abort="on")
    assert f"Aborted 1 request: {running}" in report.text
    change = site.operator.audit()[1]
    assert (change["note"], change["result"]["after"]) == (
        "too eager",
        {"name": "limited", "max_live_requests": 1, "tokens_per_day": None},
    )
