"""No page shows what is no longer so, and keeping it current disturbs nobody."""

import json
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from tests.harness import batches
from tests.harness.people import go_back, log_in, new_tab, write
from tests.harness.site import ENDLESS, unique

pytestmark = pytest.mark.needs("chromium")
PAGES = "/admin/requests_app"


def ticks(page):
    return page.eval_on_selector_all("tbody :checked", "boxes => boxes.map(box => box.ariaLabel)")


def test_lists_and_their_records_pages_follow_what_happens(site, ana, page):
    engine = site.engine()["id"]
    page.goto(f"{PAGES}/engine/")
    page.get_by_role("link", name=engine, exact=True).click()
    engines, pauses = new_tab(page, f"{PAGES}/engine/"), new_tab(page, f"{PAGES}/pause/")
    site.operator.pause(engine=engine)
    batch = batches.start(ana, [{"prompt": "Hi", "max_tokens": 1}, {"prompt": "Hi"} | ENDLESS])
    progress = new_tab(page, f"{PAGES}/batch/?q={batch}")
    progress.get_by_role("link", name=batch, exact=True).click()
    for tab in page, engines:
        expect(tab.locator("#content .status").first).to_have_text("paused")
    expect(pauses.locator(f"#content td:text('engine {engine}')")).to_be_visible()
    expect(progress.locator("#content")).to_contain_text("0 of 2")

    site.operator.resume(engine=engine)
    expect(progress.locator("#content")).to_contain_text("1 of 2")
    for tab in pauses, engines, page:
        expect(tab.locator("#notices")).not_to_contain_text("Paused")
        # The banner is never ahead of the page under it.
        assert tab.locator(f"#content .status.paused, #content td:text('engine {engine}')").count() == 0


def test_an_update_leaves_typing_the_focus_selected_text_and_ticks_alone(site, page):
    name = unique()
    first = site.operator.new_key("ana", name=f"{name} first")
    page.goto(f"{PAGES}/apikey/?q={name}")
    page.get_by_label(re.compile(f"^Select .*{first.id}")).check()
    write(page.get_by_role("searchbox"), "half a tho")
    page.mouse.move(0, 0)
    second = site.operator.new_key("ana", name=f"{name} second")
    expect(page.locator("#result_list tbody tr")).to_have_count(2)
    page.keyboard.type("ught")
    expect(page.get_by_role("searchbox")).to_have_value("half a thought")
    assert [first.id in each for each in ticks(page)] == [True]

    page.locator("#result_list").get_by_text(first.id).select_text()
    site.operator.patch(f"/api/keys/{second.id}/", json={"name": f"{name} renamed"})
    expect(page.locator("#result_list")).to_contain_text("renamed")
    assert page.evaluate("getSelection().toString()") == first.id


@pytest.mark.parametrize("where", ["request/?end_user={}", "apikey/?q={}"])
def test_after_back_a_tick_is_still_on_its_own_row(site, ana, page, where):
    name = unique()

    def add():
        return ana.start_endless(user=name) if "request" in where else site.operator.new_key("ana", name=name).id

    mine = add()
    page.goto(f"{PAGES}/{where.format(name)}")
    page.get_by_label(re.compile(f"^Select .*{mine}")).check()
    with page.expect_navigation():
        page.locator("tbody a").first.click()
    other = add()
    go_back(page)
    expect(page.locator("tbody tr")).to_have_count(2)
    assert [mine in each for each in ticks(page)] == [True]
    page.get_by_role("button", name=re.compile("(Abort|Revoke) selected")).click()
    expect(page.get_by_role("dialog")).to_contain_text(mine)
    expect(page.get_by_role("dialog")).not_to_contain_text(other)


@pytest.mark.slow
def test_after_back_the_filters_and_the_range_describe_what_is_shown(page):
    page.get_by_label("Last day").check()
    page.get_by_role("link", name="Requests", exact=True).click()
    with page.expect_navigation():
        page.get_by_label("failed").click()
    go_back(page)
    expect(page.get_by_label("failed")).not_to_be_checked()
    go_back(page)
    expect(page.get_by_label("Last day")).to_be_checked()
    chart = page.locator("[data-chart=requests]")
    chart.locator("canvas").wait_for()
    chart.press("End")
    start, end = map(int, re.findall(r":(\d\d)", chart.locator(".tip .quiet").text_content()))
    assert (end - start) % 60 == 15


@pytest.mark.slow
def test_a_page_that_a_browser_has_kept_for_back_resets_its_filters_and_catches_up(site, page):
    """Chromium keeps no page that is `no-store` and has a websocket, so this fires the events of one that would."""
    page.goto(f"{PAGES}/apikey/?q={(name := unique())}")
    write(page.get_by_role("searchbox"), "something else")
    page.evaluate("dispatchEvent(new PageTransitionEvent('pagehide', {persisted: true}))")
    key = site.operator.new_key("ana", name=name)
    page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', {persisted: true}))")
    expect(page.get_by_role("searchbox")).to_have_value(name)
    expect(page.locator("#result_list")).to_contain_text(key.id)


def test_a_page_says_when_its_connection_is_lost_and_then_catches_up(site, ana, open_page, line):
    live, page = ana.start_endless(), open_page("operator", url=line.url)
    page.goto(f"{PAGES}/request/{live}/change/")
    expect(page.locator("#link")).to_have_text("Updating live")
    line.cut()
    expect(page.get_by_role("alert")).to_contain_text("The connection was lost")
    expect(page.locator("#title")).to_have_css("filter", re.compile("opacity"))
    page.get_by_role("link", name="Abort this request").click()
    ana.abort(live)
    line.mend()
    expect(page.locator("h1 .status")).to_have_text("aborted")
    expect(page.locator("#connection")).to_be_hidden()
    expect(page.locator("[data-output]")).to_have_js_property("textContent", ana.record(live)["choices"][0]["text"])


@pytest.mark.slow
def test_every_tab_says_when_its_user_has_signed_out_and_goes_on_when_they_are_back(site, ana, open_page):
    live, page = ana.start_endless(), open_page("operator", fresh=True)
    record, playground = new_tab(page, f"{PAGES}/request/{live}/change/"), new_tab(page, "/playground/")
    listing = new_tab(page, f"{PAGES}/request/?q={live}")
    page.get_by_role("button", name="Log out").click()
    for tab in record, listing, playground:
        expect(tab.locator("#connection")).to_contain_text("You are signed out")
    write(playground.get_by_label("Message"), "Hi")
    playground.keyboard.press("Enter")
    expect(playground.locator(".turn.failed")).to_contain_text("You are signed out")

    playground.get_by_role("link", name="Sign in").click()
    log_in(playground, "olga")
    expect(playground.get_by_label("Message")).to_have_value("Hi")
    expect(listing.locator("#connection")).to_be_hidden()
    listing.get_by_label(f"Select {live}").check()
    listing.get_by_role("button", name="Abort selected").click()
    listing.get_by_role("dialog").get_by_role("button", name="Abort").click()
    expect(record.locator("h1 .status")).to_have_text("aborted")


def test_the_feed_renders_only_the_consoles_pages_and_only_for_a_login_that_may_see_them(site, open_page):
    def first_frame(headers, path, **query):
        address = f"{site.url.replace('http', 'ws')}/ws/dashboard?{urlencode({'page': 'parts', 'path': path} | query)}"
        with connect(address, additional_headers={"Origin": site.url} | headers, proxy=None) as socket:
            frame = json.loads(socket.recv())
        return frame["error"]["code"] if "error" in frame else frame["parts"]

    def login(role):
        return {"Cookie": "; ".join(f"{each['name']}={each['value']}" for each in open_page(role).context.cookies())}

    engines, operator = f"{PAGES}/engine/", login("operator")
    assert site.engine()["id"] in first_frame(operator, engines)["results"]
    assert first_frame(login("team admin"), engines) == "permission_denied"
    assert first_frame({"Authorization": f"Bearer {site.operator.key}"}, engines) == "permission_denied"
    assert first_frame(operator, engines, viewer="0") == "permission_denied"
    assert first_frame(operator | {"Origin": "https://app.example"}, engines) == "invalid_api_key"
    assert first_frame({}, engines) == "invalid_api_key"
    assert first_frame(operator, "/api/keys/") == "invalid_value"
    assert first_frame(operator, f"{PAGES}/request/missing/change/") == "not_found"
