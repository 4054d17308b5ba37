"""Searches, filters and charts lead to the requests that they promise, and a session's page leaves nothing out."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import Group, User
from playwright.sync_api import expect

from requests_app.admin import listing, notices, record_page
from requests_app.auth.callers import Caller
from requests_app.models import Event, Process, Request
from requests_app.reporting import overview
from tests.harness import batches
from tests.harness.forms import words
from tests.harness.people import write
from tests.harness.site import ENDLESS, HELLO, unique

PAGES = "/admin/requests_app"
LIST = f"{PAGES}/request/"


@pytest.mark.both_databases
def test_a_search_finds_each_id_that_an_abort_returns(site, ana):
    live = ana.start_endless(n=2)
    choices = [each["request_id"] for each in ana.abort(live)["aborted"]]
    assert choices == [f"{live}_0", f"{live}_1"]
    assert [[row["id"] for row in ana.rows(q=each)] for each in (*choices, f"{live}_2")] == [[live], [live], []]
    assert site.ben.rows(q=choices[0]) == []


@pytest.mark.both_databases
def test_the_requests_of_a_moment_are_those_that_were_live_then(site, ana):
    name = unique()
    ana.ended(ana.background(max_tokens=1, user=name))
    ending, live = ana.start_endless(user=name), ana.start_endless(user=name)
    moment = datetime.now(UTC).isoformat()
    ana.abort(ending)
    ana.background(max_tokens=1, user=name)
    with site.admin() as browser:
        page = browser.get(f"{LIST}then/", params={"ended_after": moment, "created_before": moment, "end_user": name})
    assert re.findall(r'<a class="id" href="[^"]*">([^<]+)</a>', page.text) == [live, ending]


@pytest.mark.parametrize("is_settled", [False, True])
def test_the_list_of_a_moment_starts_with_the_oldest_request_that_was_live(db, is_settled):
    user, moment, day = User.objects.create(), datetime.now(UTC), timedelta(days=1)
    for name, start, end in ("earlier", moment - 5 * day, moment - day), ("live", moment - 3 * day, moment + day):
        times = {"created_at": start, "finished_at": end}
        Request.objects.create(public_id=name, user=user, status="rejected", error={}, settled=is_settled, **times)
    assert overview.earliest_live_at(moment) == moment - 3 * day


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_an_engines_chart_opens_what_was_live_and_not_only_what_began(site, ana, page):
    live = ana.start_endless()
    chart = page.locator("[data-chart=queued]")
    chart.locator("canvas").wait_for()
    chart.press("End")
    chart.press("Enter")
    expect(page.get_by_label("Still live at")).not_to_be_empty()
    start, moment = (datetime.fromisoformat(page.get_by_label(each).input_value()) for each in ("From", "Still live"))
    assert start <= moment - overview.BLANKED_LIFE
    write(page.get_by_label("Before"), f"{moment + timedelta(days=2):%Y-%m-%d}")  # A minute may have begun meanwhile.
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name=live, exact=True)).to_be_visible()


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_filters_take_today_and_a_date_alone_and_usage_keeps_its_period(ana, page):
    record = ana.ended(ana.background(max_tokens=1, request_id=(label := unique())))
    page.goto(f"{LIST}?label={label}")
    write(page.get_by_label("From"), record["created_at"][:10])
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("#count")).to_have_text("1 request")
    page.get_by_label("Created").press("t")
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    assert "last=today" in page.url
    expect(page.get_by_label("From")).to_have_value(record["created_at"][:10])

    page.get_by_role("link", name="Usage").click()
    page.get_by_role("link", name="All time").click()
    with page.expect_navigation():
        page.get_by_role("checkbox", name="user", exact=True).click()
    expect(page.get_by_role("checkbox", name="user", exact=True)).not_to_be_checked()
    expect(page.get_by_role("link", name="All time")).to_have_attribute("aria-current", "true")


def test_a_sessions_page_has_each_prompt_error_and_abort_note(site):
    client = site.operator.new_key("ana")
    client.headers["X-Session-Id"] = session = unique()
    answered = [*HELLO, {"role": "assistant", "content": "It is wet."}]
    prefilled = [*answered, {"role": "user", "content": "And the sky?"}, {"role": "assistant", "content": "The sky is"}]
    for messages in HELLO, prefilled:
        client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
    refusal = client.post("/v1/completions", json={"prompt": ""}).json()["error"]["code"]
    site.operator.abort(client.start_endless(), note="runaway")
    with site.admin() as browser:
        page = words(browser.get(f"{LIST}thread/", params={"session": session}))
    assert re.search("2 earlier turns.* user And the sky. assistant The sky is Output", page)
    assert (f"{refusal}: " in page, "Aborted by admin: runaway" in page, "It is wet" in page) == (True, True, False)


def test_a_cancelled_batchs_bar_shows_only_the_lines_that_have_results(site, ana):
    site.operator.pause(engine=site.engine()["id"])
    ana.post(f"/v1/batches/{(batch := batches.start(ana, [{'prompt': 'Hi'} | ENDLESS] * 2))}/cancel")
    batches.ended(ana, batch)
    with site.admin() as browser:
        page = browser.get(f"{PAGES}/batch/", params={"q": batch})
    assert "0 of 2 completed" in words(page)
    assert [float(width) for width in re.findall(r"width: ([\d.]+)%", page.text)] == [0, 0]


def test_the_list_the_record_and_the_banner_say_why_a_request_waits(world):
    cause = "The upstream is busy: it quoted a secret"
    world.admit()
    request = Request.objects.get()
    Request.objects.update(attempts=1)
    for kind, why in ("queued", None), ("running", None), ("queued", cause):
        Event.objects.create(request_id=request.pk, at=datetime.now(UTC), kind=kind, cause=why)
    auditor = User.objects.create(username="audrey", is_staff=True)
    auditor.groups.set(Group.objects.filter(name="Auditors"))
    for caller, reads in (world.caller, True), (Caller(auditor), False):
        [row], page = listing.first_rows([request.pk], caller), record_page.describe(Request.objects.get(), caller)
        assert [("is busy" in each, "secret" in each) for each in (row, page["waits"])] == [(True, reads)] * 2
    engine = Process(pk=1, model="m", state=Process.State.READY, error="Its upstream has no balance")
    assert "has no balance" in notices.html(Caller(auditor), notices.State([], [engine], []))
