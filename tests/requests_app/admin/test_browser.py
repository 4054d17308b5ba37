"""The admin's pages and the ES module, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium, log_in
from benchmarks.services import TIMEOUT, until
from tests.harness.site import ENDLESS, PASSWORD, examples, unique

pytestmark = pytest.mark.needs("chromium")
expect.set_options(timeout=1000 * TIMEOUT)
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, site):
    """Logged in, on the dashboard. No script may fail, and nothing may come from another host."""
    with browser.new_context(base_url=site.url) as context:
        faults = []
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", lambda request: request.url.startswith(site.url) or faults.append(request.url))
        yield log_in(context, PASSWORD)
        assert faults == []


@pytest.mark.real_model
@pytest.mark.slow
def test_the_playground_chats_stops_and_links_to_the_record(site, page):
    page.get_by_role("link", name="Playground").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("Message").fill("Hello")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Completed after 3 tokens.")).to_be_visible()

    page.get_by_label("Max tokens").fill("")
    page.get_by_label("Message").fill("Write a story of two thousand words about the sea.")
    page.get_by_role("button", name="Send").click()
    answer = page.locator(".assistant .text").nth(1)
    expect(answer).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped after")).to_be_visible()

    record = site.operator.record(site.operator.rows()[0]["id"])
    assert (record["status"], record["abort_via"], len(record["input"]["messages"])) == ("aborted", "websocket", 3)
    assert answer.text_content() == record["choices"][0]["text"]
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Record").last.click()
    expect(opened.value.locator("h1")).to_have_text(f"{record['id']} aborted")


def test_a_request_is_watched_on_the_dashboard_and_aborted_by_keyboard(site, page):
    request_id = site.ana.start_endless()
    row = page.locator("#requests tr", has_text=request_id)
    button, count = row.get_by_role("button"), row.locator("[data-field=completion_tokens]")
    button.focus()
    expect(count).not_to_have_text(count.text_content())
    expect(page.locator("#engines")).to_contain_text(site.engine()["id"])
    expect(page.locator("#users")).to_contain_text("ana")
    expect(page.locator("#rate")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("[data-chart=tokens] .label")).to_have_text(re.compile("Highest minute: [1-9]"))
    expect(button).to_be_focused()

    page.keyboard.press("Enter")
    page.keyboard.type("runaway")
    page.keyboard.press("Enter")
    expect(page.get_by_text(f"Aborted 1 request: {request_id}")).to_be_visible()
    record = site.ana.record(request_id)
    assert (record["status"], record["abort_via"], record["abort_note"]) == ("aborted", "admin", "runaway")

    for verb, pauses in ("Pause", 1), ("Resume", 0):
        page.get_by_role("button", name=re.compile(f"{verb} (user )?ana")).click()
        page.get_by_role("dialog").get_by_role("button", name=verb).click()
        expect(page.get_by_text(f"{verb}d ana.")).to_be_visible()
        assert len(site.operator.get("/api/pause/").json()["results"]) == pauses


@pytest.mark.slow
def test_select_all_aborts_the_whole_filter_and_nothing_else(site, page):
    end_user, spared = unique(), site.ben.background(**ENDLESS)
    site.ana.post("/api/requests/", json=[{"prompt": "Hi", "user": end_user} | ENDLESS] * 130)
    page.get_by_role("link", name="Requests", exact=True).click()
    page.get_by_label("End user").fill(end_user)
    page.get_by_role("button", name="Filter").click()
    page.locator("#action-toggle").check()
    page.get_by_role("button", name="Select all 130 requests").click()
    page.locator("select[name=action]").select_option(label="Abort selected")
    page.get_by_role("button", name="Go").click()
    page.get_by_role("button", name="Abort", exact=True).click()
    expect(page.get_by_text("Aborted 130 requests")).to_be_visible()

    entry = site.operator.audit()[0]
    assert (entry["selector"], len(entry["result"]["stopped"])) == ({"filters": {"end_user": end_user}}, 130)
    assert site.ben.record(spared)["finished_at"] is None


def test_markup_stays_text_on_every_page_and_a_requests_page_streams(site, page):
    request_id = site.ana.start_endless(prompt=MARKUP, echo=True, request_id=MARKUP, user=MARKUP)
    site.operator.pause(user="ben", note=MARKUP)

    def shows_it_as_text(where):
        expect(page.locator(where).first).to_contain_text("<b>bold</b>")
        assert (page.locator("main b, main img[src=x]").count(), page.evaluate("window.ran")) == (0, None)

    shows_it_as_text("#requests")
    shows_it_as_text("#pauses")
    page.get_by_role("link", name=request_id).click()
    output = page.locator("[data-output]")
    expect(output).not_to_have_text(output.text_content())
    shows_it_as_text("[data-output]")
    site.operator.abort(request_id, note=MARKUP)
    expect(page.locator("h1 .status")).to_have_text("aborted")
    until(lambda: output.text_content() == site.ana.record(request_id)["choices"][0]["text"])
    shows_it_as_text("#facts")
    for path in "request/", "auditentry/", "pause/", "tally/?group_by=end_user":
        page.goto(f"/admin/requests_app/{path}")
        shows_it_as_text("main")
    page.goto("/playground/")
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    shows_it_as_text("#turns")


def test_the_module_resumes_a_background_request_from_its_offsets_and_aborts_by_signal(site, page):
    token = site.ana.post("/api/tokens/", json={"end_user": "eve"}).json()["token"]
    script = """async ([token, body]) => {
        const sockets = [];
        window.WebSocket = class extends WebSocket {
            constructor(...given) { sockets.push(super(...given)); }
        };
        const {Reins} = await import("/static/reins/reins.js");
        const [reins, stopper, texts] = [new Reins({key: async () => token}), new AbortController(), ["", ""]];
        const generation = reins.generate({...body, n: 2, background: true}, {signal: stopper.signal});
        for await (const {index, text} of generation) {
            texts[index] += text;
            if (sockets.length < 4) sockets.at(-1).close();
            else stopper.abort();
        }
        const foreground = reins.generate(body);
        for await (const delta of foreground) break;
        const refusal = await reins.generate({prompt: ""}).done.catch((error) => error.param);
        return {texts, refusal, done: await generation.done, left: foreground.id};
    }"""
    result = page.evaluate(script, [token, {"prompt": "Once upon a time"} | ENDLESS])
    record = site.ana.record(result["done"]["id"])
    assert result["texts"] == [choice["text"] for choice in record["choices"]]
    assert (record["abort_reason"], record["end_user"], result["refusal"]) == ("requested", "eve", "prompt")
    assert site.ana.ended(result["left"])["abort_reason"] == "disconnect"


@pytest.mark.slow
def test_the_api_viewer_needs_no_other_host_and_its_calls_work(site, page):
    page.get_by_role("link", name="API", exact=True).click()
    page.get_by_text("Tokenize a text or a chat").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"count": 1')


@pytest.mark.real_model
@pytest.mark.slow
def test_the_manuals_page_streams_with_a_browser_token(site, page):
    [example] = (each.replace("http://127.0.0.1:8000", site.url) for each in examples("html"))
    token = site.ana.post("/api/tokens/", json={"end_user": "eve"}).json()
    page.route("**/my-backend/token", lambda route: route.fulfill(json=token))
    page.route(
        "**/reins.js", lambda route: route.fulfill(response=route.fetch(url=f"{site.url}/static/reins/reins.js"))
    )
    page.goto("/admin/password_change/")
    page.set_content(example)
    expect(page.locator("#answer")).to_contain_text("Paris")
    assert site.ana.rows()[0]["end_user"] == "eve"
