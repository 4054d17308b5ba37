"""The admin's pages and the ES module, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.services import until
from tests.harness import batches
from tests.harness.people import write
from tests.harness.site import ENDLESS, examples, unique

pytestmark = pytest.mark.needs("chromium")
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>'


@pytest.mark.real_model
@pytest.mark.slow
def test_the_playground_chats_stops_and_links_to_the_record(site, page):
    page.get_by_role("link", name="Playground").click()
    write(page.get_by_label("Temperature"), "0")
    write(page.get_by_label("Max tokens"), "3")
    write(page.get_by_label("Message"), "Hello")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Cut off at the token limit, after 3 tokens.")).to_be_visible()

    write(page.get_by_label("Max tokens"), "")
    write(page.get_by_label("Message"), "Write a story of two thousand words about the sea.")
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


@pytest.mark.slow
def test_the_playground_survives_a_double_click_and_a_reload(site, page):
    page.goto("/playground/")
    write(page.get_by_label("Max tokens"), "40")
    write(page.get_by_label("Message"), "Hello")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.get_by_text("Cut off at the token limit, after 40 tokens.")).to_be_visible()
    page.reload()
    expect(page.locator(".assistant .text")).to_have_text(
        site.operator.record(site.operator.rows()[0]["id"])["choices"][0]["text"]
    )


def test_a_request_is_watched_on_the_dashboard_and_aborted_by_keyboard(site, page):
    request_id = site.ana.start_endless()
    row = page.locator("#requests tr", has_text=request_id)
    button, count = row.get_by_role("link", name="Abort"), row.locator(".out")
    button.focus()
    expect(count).not_to_have_text(count.text_content())
    expect(page.locator("#engines")).to_contain_text(site.engine()["id"])
    expect(page.locator("#users")).to_contain_text("ana")
    expect(page.locator("#figure-tokens")).to_have_text(re.compile("^[1-9]"))
    expect(button).to_be_focused()

    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_label("Note")).to_be_focused()
    page.keyboard.type("runaway")
    page.keyboard.press("Enter")
    expect(page.get_by_text(f"Aborted 1 request: {request_id}")).to_be_visible()
    record = site.ana.record(request_id)
    assert (record["status"], record["abort_via"], record["abort_note"]) == ("aborted", "admin", "runaway")

    for verb, pauses in ("Pause", 1), ("Resume", 0):
        page.get_by_role("link", name=re.compile(f"^{verb} (user )?ana$")).click()
        page.get_by_role("dialog").get_by_role("button", name=verb).click()
        expect(page.get_by_text(f"{verb}d user ana.")).to_be_visible()
        assert len(site.operator.get("/api/pause/").json()["results"]) == pauses


@pytest.mark.slow
def test_rows_arrive_and_end_under_a_filter_while_a_selection_stays_on_its_rows(site, ana, page):
    name = unique()
    page.goto(f"/admin/requests_app/request/?end_user={name}&status=queued,running")
    chosen, ending, unlisted = ana.start_endless(user=name), ana.start_endless(user=name), ana.start_endless()
    for each in chosen, ending:
        page.get_by_label(f"Select {each}").check()
    newer, passing = ana.start_endless(user=name), ana.start_endless(user=name)
    expect(page.locator("#count")).to_have_text("4 requests")
    ana.abort(ending, passing)
    expect(page.locator("#requests a.id")).to_have_text([newer, ending, chosen])
    expect(page.locator("#selection strong")).to_have_text("2 selected, 1 still live")
    page.get_by_role("button", name="Abort selected").click()
    page.get_by_role("dialog").get_by_role("button", name="Abort").click()
    expect(page.get_by_text(f"Aborted 1 request: {chosen}")).to_be_visible()
    assert {row["id"] for row in ana.rows(status="running")} == {newer, unlisted}


@pytest.mark.slow
def test_abort_all_stops_every_page_of_the_filter_and_nothing_else(site, page):
    end_user, spared = unique(), site.ben.background(**ENDLESS)
    site.ana.post("/api/requests/", json=[{"prompt": "Hi", "user": end_user} | ENDLESS] * 130)
    page.get_by_role("link", name="Requests", exact=True).click()
    page.get_by_role("button", name="More").click()
    write(page.get_by_label("End user"), end_user)
    page.get_by_role("button", name="Filter").click()
    page.get_by_role("link", name="Next").click()
    page.get_by_role("button", name="Abort all that match").click()
    page.get_by_role("dialog").get_by_role("button", name="Abort").click()
    expect(page.get_by_text("Aborted 130 requests")).to_be_visible()

    entry = site.operator.audit()[0]
    assert (entry["selector"], len(entry["result"]["stopped"])) == ({"end_user": end_user}, 130)
    assert site.ben.record(spared)["finished_at"] is None


@pytest.mark.slow
def test_a_chart_shows_its_values_and_opens_the_requests_of_a_point(site, ana, page):
    refused = ana.post("/v1/completions", json={"prompt": ""}).headers["X-Request-Id"]
    minute = ana.record(refused)["created_at"][11:16]
    page.reload()
    chart = page.locator("[data-chart=errors]")
    chart.locator("canvas").wait_for()
    chart.press("End")
    while not chart.locator(".tip").text_content().startswith(minute):
        chart.press("ArrowLeft")
    expect(chart.locator(".tip")).to_contain_text(re.compile("rejected [1-9]"))
    chart.press("Enter")
    expect(page.get_by_role("link", name=refused, exact=True)).to_be_visible()

    page.goto(f"/admin/requests_app/tally/?group_by=user&day={ana.record(refused)['created_at'][:10]}")
    plot = page.locator("[data-chart=tokens] .u-over")
    last_bar = {"x": plot.bounding_box()["width"] - 10, "y": 20}
    plot.hover(position=last_bar)
    expect(page.locator("[data-chart=tokens] .tip")).to_contain_text(ana.record(refused)["created_at"][:10])
    plot.click(position=last_bar)
    expect(page.get_by_role("link", name=refused, exact=True)).to_be_visible()


@pytest.mark.slow
def test_on_a_phone_a_request_is_found_and_aborted_and_everyone_is_paused(site, ana, open_page):
    page, label = open_page(viewport={"width": 390, "height": 750}, has_touch=True, is_mobile=True), unique()
    live = ana.start_endless(request_id=label)

    def tap(target):
        box = target.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= page.evaluate("document.documentElement.scrollWidth") == 390
        target.tap()

    tap(page.get_by_role("button", name="Menu"))
    tap(page.get_by_label("Pages").get_by_role("link", name="Requests"))
    write(page.get_by_placeholder("An id, or any name"), label)
    tap(page.get_by_role("button", name="Filter"))
    expect(page.locator("#count")).to_have_text("1 request")
    for verb, name, report in ("Abort", f"Abort {live}", "Aborted 1 request"), ("Pause", "Pause", "Paused everyone."):
        tap(page.get_by_role("link", name=name, exact=True))
        tap(page.get_by_role("dialog").get_by_role("button", name=verb))
        expect(page.get_by_text(report)).to_be_visible()
    assert (ana.record(live)["status"], ana.post("/api/requests/", json={"prompt": "Hi"}).status_code) == (
        "aborted",
        503,
    )


@pytest.mark.slow
def test_a_batchs_progress_moves_and_it_is_cancelled_from_its_list(site, ana, page):
    site.operator.pause(engine=(engine := site.engine()["id"]))
    batch = batches.start(ana, [{"prompt": "Hi", "max_tokens": 1}, {"prompt": "Hi"} | ENDLESS])
    page.goto(f"/admin/requests_app/batch/?q={batch}")
    expect(page.get_by_text("0 of 2")).to_be_visible()
    site.operator.resume(engine=engine)
    expect(page.get_by_text("1 of 2")).to_be_visible()
    expect(page.locator("#notices")).to_be_empty()
    page.get_by_role("link", name=f"Cancel {batch}").click()
    page.get_by_role("dialog").get_by_role("button", name="Cancel this batch").click()
    expect(page.locator("#result_list .status")).to_have_text("cancelled")


def test_markup_stays_text_on_every_page_and_a_requests_page_streams(site, page):
    request_id = site.ana.start_endless(prompt=MARKUP, echo=True, request_id=MARKUP, user=MARKUP)
    site.operator.pause(user="ben", note=MARKUP)

    def shows_it_as_text(where):
        expect(page.locator(where).first).to_contain_text("<b>bold</b>")
        assert (page.locator("body b, img[src=x]").count(), page.evaluate("window.ran")) == (0, None)

    shows_it_as_text("#requests")
    shows_it_as_text("#notices")
    page.get_by_role("link", name=request_id, exact=True).click()
    output = page.locator("[data-output]")
    expect(output).not_to_have_text(output.text_content())
    shows_it_as_text("[data-output]")
    site.operator.abort(request_id, note=MARKUP)
    expect(page.locator("h1 .status")).to_have_text("aborted")
    until(lambda: output.text_content() == site.ana.record(request_id)["choices"][0]["text"])
    shows_it_as_text("#facts")
    for path in "request/", "auditentry/", "pause/", "tally/?group_by=end_user":
        page.goto(f"/admin/requests_app/{path}")
        shows_it_as_text("#content")
    page.goto("/playground/")
    write(page.get_by_label("Message"), MARKUP)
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
