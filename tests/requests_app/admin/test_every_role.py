"""Each role opens every page, types into every field, and uses every link and button that it is offered."""

import pytest

from benchmarks import fake
from tests.harness.crawler import Crawler
from tests.harness.fixtures import shared_site
from tests.harness.sample_data import furnish
from tests.harness.site import FAKE_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.timeout(1800)]
PAGES = "/admin/requests_app"
# One thing that each role must have reached. The roles that can do more harm come later.
REACHED = {
    "user": ("field", "/account/", "name"),
    "team member": ("button", "/account/", "Revoke"),
    "auditor": ("field", f"{PAGES}/auditentry/", "q"),
    "team admin": ("button", f"{PAGES}/apikey/*/change/", "Revoke"),
    "operator": ("button", f"{PAGES}/request/*/change/", "Abort this request"),
    "superuser": ("field", "/admin/auth/user/*/change/", "username"),
}


@pytest.fixture
def site(tmp_path_factory):
    """Its own, since the buttons that are pressed revoke, delete and rename."""
    with shared_site(tmp_path_factory.mktemp("roles"), FAKE_MODEL, **fake.variables()) as site:
        yield site


def test_the_crawler_finds_a_refused_link_a_refused_button_and_a_dead_field(open_page):
    page = open_page("user")
    faulty = """<main id="content"><a href="/api/engines/">Engines</a> <input name="dead" onkeydown="return false">
        <form method="post" action="/account/"><button>Send without a token</button></form></main>"""
    page.route("**/faulty/", lambda route: route.fulfill(body=faulty, content_type="text/html"))
    page.goto("/faulty/")
    link, field, button = Crawler(page).try_everything().faults
    assert ("/api/engines/" in link, "dead" in field, button.startswith("403")) == (True, True, True)


def test_nothing_that_a_role_is_offered_is_refused_or_fails(site, open_page):
    faults = {}
    for role, reached in REACHED.items():
        for pause in site.operator.get("/api/pause/").json()["results"]:
            site.operator.resume(**pause["selector"])
        for path in "/resume", "/wake_up":
            site.operator.post(path).raise_for_status()
        site.operator.abort(stop_all=True)
        clear = furnish(site)
        crawler = Crawler(open_page(role, fresh=True)).try_everything()
        faults[role] = crawler.faults + [f"It never reached {reached}"] * (reached not in crawler.done)
        crawler.page.close()
        clear()
    assert {role: found for role, found in faults.items() if found} == {}
    assert "Traceback" not in site.log
