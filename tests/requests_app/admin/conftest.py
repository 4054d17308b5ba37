from contextlib import closing

import pytest

from benchmarks.browser import chromium
from benchmarks.services import TIMEOUT
from tests.harness import people


@pytest.fixture(scope="module")
def chrome():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def logins():
    """For each site whose roles have been made, the cookies of those who have signed in."""
    return {}


@pytest.fixture
def line(site):
    with closing(people.Line(site)) as line:
        yield line


@pytest.fixture
def open_page(chrome, site, logins):
    """A function that opens a new browser for a role or a user's name, and returns the page that signing in leads to.

    Checking a password takes half a second, so each person goes through the form once, and their cookies are used
    again. With `fresh`, they get a session of their own, which the test may end. With None, nobody signs in.
    No script may fail, and nothing may come from another host.
    """
    faults, contexts = [], []
    if site not in logins:
        people.make_roles(site)
    cookies = logins.setdefault(site, {})

    def open_page(who="superuser", *, fresh=False, url=site.url, **options):
        contexts.append(context := chrome.new_context(base_url=url, **options))
        context.set_default_timeout(1000 * TIMEOUT)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page = context.new_page()
        if who in cookies and not fresh:
            context.add_cookies(cookies[who][0])
            page.goto(cookies[who][1])
            return page
        page.goto("/admin/")
        if who:
            people.log_in(page, people.ROLES.get(who, who))
            assert "/login/" not in page.url, page.inner_text("body")
            if not fresh:
                cookies[who] = context.cookies(), page.url.removeprefix(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(open_page):
    return open_page()
