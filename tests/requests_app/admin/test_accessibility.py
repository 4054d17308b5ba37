"""Opens every page in Chromium. axe-core may find nothing serious, and nothing may be wider than the screen."""

import pytest
from axe_playwright_python.sync_playwright import Axe

from benchmarks.receiver import Receiver
from benchmarks.services import until
from tests.harness import batches
from tests.harness.site import FAKE_MODEL, HELLO, unique

pytestmark = pytest.mark.needs("chromium")
PAGES = "/admin/requests_app"


@pytest.fixture
def details(site):
    """Gives every list a row, and yields the addresses of the pages that the navigation does not link to."""
    operator, team = site.operator, unique()
    operator.post("/api/teams/", json={"name": team, "budget_per_month": "5"})
    operator.post("/api/prices/", json={"model": FAKE_MODEL, "input": "0.15", "output": "0.6"})
    key = operator.new_key("ana", team=team, tokens_per_day=10**6)
    with Receiver() as receiver:
        hook = key.post("/api/webhooks/", json={"url": receiver.url, "events": ["batch.*"]}).json()["id"]
        batches.ended(key, batches.start(key, [{"prompt": "Hi", "max_tokens": 1}]))
        until(receiver.heard)
    body = {"messages": HELLO, "max_tokens": 9, "request_id": "w" * 255, "user": "w" * 255}
    record = key.post("/v1/chat/completions", json=body, headers={"X-Session-Id": team}).json()["id"]
    operator.pause(engine=site.engine()["id"], note="w" * 300)
    key.background()

    def newest(kind):
        return f"{PAGES}/{kind}/{site.query(f'SELECT max(id) FROM requests_app_{kind}')[0][0]}/change/"

    yield [
        *map(newest, ("apikey", "auditentry", "batch", "team", "price")),
        *(f"{PAGES}/{kind}/add/" for kind in ("apikey", "pause", "team")),
        *(f"{PAGES}/request/{rest}" for rest in (f"{record}/change/", f"thread/?session={team}", "abort/?user=ana")),
        *(f"/admin/{rest}/" for rest in ("auth/user/1/change", "auth/group/1/change", "password_change", "missing")),
        "/account/",
    ]
    key.delete(f"/api/webhooks/{hook}/")
    operator.delete(f"/api/prices/{FAKE_MODEL}/")


def faults(page, width):
    found = Axe().run(page).response["violations"]
    serious = [(each["id"], each["nodes"][0]["target"]) for each in found if each["impact"] in ("serious", "critical")]
    return serious + ["too wide"] * (page.evaluate("document.documentElement.scrollWidth") > width)


@pytest.mark.parametrize(
    ("width", "theme"),
    [(390, "dark"), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((1280, "light"), (1280, "dark")))],
)
def test_every_page_is_accessible_and_fits_the_screen(open_page, details, width, theme):
    page, found = open_page(viewport={"width": width, "height": 800}, color_scheme=theme), {}
    page.locator("[data-chart] canvas").first.wait_for()
    page.get_by_role("link", name="Abort all live requests").click()
    page.get_by_role("dialog").wait_for()
    found["a dialog"] = faults(page, width)
    linked = page.eval_on_selector_all("nav[aria-label=Pages] a[href^='/admin']", "links => links.map(a => a.href)")
    for address in *linked, *details:
        assert page.goto(address).status == (404 if "missing" in address else 200)
        found[address] = faults(page, width)
    page.context.clear_cookies()
    page.goto("/admin/")
    found["the login"] = faults(page, width)
    assert len(linked) > 10 and {name: each for name, each in found.items() if each} == {}


def test_the_check_finds_a_fault(page):
    page.evaluate("document.querySelector('h1').after(document.createElement('input'))")
    assert [name for name, _ in faults(page, 1280)] == ["label"]
