"""Opens every page in Chromium. axe-core may find nothing serious, and nothing may be wider than the screen."""

import pytest
from axe_playwright_python.sync_playwright import Axe

from tests.harness.crawler import Crawler, shape
from tests.harness.sample_data import furnish

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.timeout(1800)]
CUT_OFF = "[...document.querySelectorAll('.results')].some((list) => list.scrollWidth > list.clientWidth)"


@pytest.fixture
def furnished(site, open_page):
    clear = furnish(site)
    yield
    clear()


def faults(page, width):
    found = Axe().run(page).response["violations"]
    serious = [(each["id"], each["nodes"][0]["target"]) for each in found if each["impact"] in ("serious", "critical")]
    return serious + ["too wide"] * page.evaluate(f"document.documentElement.scrollWidth > {width} || {CUT_OFF}")


@pytest.mark.parametrize(("width", "theme"), [(390, "dark"), (1280, "light"), (1280, "dark")])
def test_every_page_is_accessible_and_fits_the_screen(open_page, furnished, width, theme):
    page, found = open_page(viewport={"width": width, "height": 800}, color_scheme=theme), {}
    page.locator("[data-chart] canvas").first.wait_for()
    page.get_by_role("link", name="Abort all live requests").click()
    page.get_by_role("dialog").wait_for()
    found["a dialog"] = faults(page, width)

    def check():
        if "/api/docs/" not in page.url:  # The viewer is a library's.
            found[shape(page.url)] = faults(page, width)

    Crawler(page).look(check)
    page.goto("/admin/missing/")
    check()
    page.context.clear_cookies()
    page.goto("/admin/")
    found["the login"] = faults(page, width)
    assert len(found) > 35 and {name: each for name, each in found.items() if each} == {}


def test_the_check_finds_a_fault(page):
    page.evaluate("document.querySelector('h1').after(document.createElement('input'))")
    assert [name for name, _ in faults(page, 1280)] == ["label"]
