import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium
from benchmarks.services import TIMEOUT

expect.set_options(timeout=1000 * TIMEOUT)


@pytest.fixture(scope="module")
def chrome():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_page(chrome, site):
    """A function that opens the dashboard, signed in. No script may fail, and nothing may come from another host."""
    faults, contexts = [], []

    def open_page(**options):
        contexts.append(context := chrome.new_context(base_url=site.url, **options))
        context.set_default_timeout(1000 * TIMEOUT)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", lambda request: request.url.startswith(site.url) or faults.append(request.url))
        with site.admin() as signed_in:
            context.add_cookies([{"name": n, "value": v, "url": site.url} for n, v in signed_in.cookies.items()])
        (page := context.new_page()).goto("/admin/")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(open_page):
    return open_page()
