"""The system's Chromium under Playwright, and signing in to the console with it or without it."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from playwright.sync_api import Browser, BrowserContext, Page, sync_playwright

from benchmarks.services import TIMEOUT, program


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program("chromium"),
            args=["--disable-gpu", "--disable-quic"],
            ignore_default_args=["--disable-back-forward-cache"],  # People's browsers have that cache.
        )


def log_in(context: BrowserContext, password: str) -> Page:
    context.set_default_timeout(1000 * TIMEOUT)
    page = context.new_page()
    page.goto("/admin/")
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    page.wait_for_url("**/admin/")
    return page


def sign_in(client: httpx.Client, name: str, password: str) -> httpx.Client:
    client.get("/admin/login/")
    form = {"username": name, "password": password, "csrfmiddlewaretoken": client.cookies["reins_csrftoken"]}
    client.post("/admin/login/?next=/admin/", data=form)
    if "reins_session" not in client.cookies:
        raise RuntimeError(f"{name} could not sign in")
    return client
