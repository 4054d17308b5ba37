"""REINS_PATH_PREFIX, behind the nginx configuration of docs/operating/deploying.md."""

import re
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium
from benchmarks.services import TIMEOUT, free_port, program
from reins.server.paths import without_prefix
from tests.harness.people import log_in, write
from tests.harness.site import Client, until

PAGE = (Path(__file__).parents[2] / "docs/operating/deploying.md").read_text()


@pytest.fixture(scope="module")
def proxied(fake_site, tmp_path_factory):
    """An operator's client for /llm on an nginx that serves nothing else."""
    folder, port, web = tmp_path_factory.mktemp("nginx"), free_port(), fake_site.another_web(REINS_PATH_PREFIX="llm/")
    location = re.search(r"(?s)```nginx\n(location /llm/.*?)```", PAGE)[1]
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "conf").write_text(
        f"""daemon off; pid pid; events {{}} http {{ access_log off; {temporary}
        upstream reins {{ server 127.0.0.1:{web.base_url.port}; }} {re.search(r"(?s)map .*?}", PAGE)[0]}
        server {{ listen 127.0.0.1:{port}; location / {{ return 418; }} {location} }} }}"""
    )
    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "conf", "-e", "stderr"]) as nginx:
        try:
            client = Client(fake_site, web.key, f"http://127.0.0.1:{port}/llm")
            client.behind = web
            until(client.is_listening)
            yield client
        finally:
            nginx.terminate()
            web.process.terminate()


@pytest.mark.needs("nginx")
def test_the_apis_links_and_redirects_carry_the_prefix(proxied, site):
    made = [proxied.post("/api/requests/", json={"prompt": "Once", "max_tokens": 1}) for _ in range(2)][-1]
    assert made.headers["Location"] == f"/llm/api/requests/{made.json()['id']}/"
    following = proxied.get("/api/requests/?page_size=1").json()["next"]
    assert following.startswith(f"{proxied.base_url}api/requests/?")
    assert proxied.get(following).status_code == 200
    assert proxied.get("/api/schema/").json()["servers"] == [{"url": "/llm"}]
    for path, target in {"/": "/llm/admin/", "/admin": "/llm/admin/", "/playground/": "/llm/admin/playground/"}.items():
        assert proxied.get(path).headers["Location"] == target
    assert [proxied.behind.get(path).status_code for path in ("/health", "/llm/health", "/llm/v1/models")] == [200] * 3


@pytest.mark.needs("nginx", "chromium")
@pytest.mark.slow
def test_a_browser_never_leaves_the_prefix(proxied, site):
    root, running = str(proxied.base_url), proxied.start_endless()
    with chromium() as browser, browser.new_context() as context:
        context.set_default_timeout(1000 * TIMEOUT)
        expect.set_options(timeout=1000 * TIMEOUT)
        page, seen = context.new_page(), []
        context.on("request", lambda request: seen.append(request.url))
        page.on("websocket", lambda socket: seen.append(socket.url.replace("ws", "http", 1).partition("?")[0]))

        def note_links():
            seen.extend(page.eval_on_selector_all("a[href]", "links => links.map(link => link.href)"))

        page.goto(f"{root}api/docs/")
        log_in(page, "admin")
        expect(page.get_by_text("List the models")).to_be_visible()
        assert {cookie["path"] for cookie in context.cookies()} == {"/llm/", "/llm/admin/login/"}

        page.goto(root)
        page.locator(f"a.id[href*='{running}']").click()
        expect(page.locator("[data-output]")).not_to_be_empty()
        for name in ("Requests", "Usage", "Keys", "Playground"):
            note_links()
            page.get_by_label("Pages").get_by_role("link", name=name).click()
            expect(page.get_by_label("Pages").get_by_role("link", name=name)).to_have_attribute("aria-current", "page")
        write(page.get_by_label("Max tokens"), "3")
        write(page.get_by_label("Message"), "Hello")
        page.keyboard.press("Enter")
        expect(page.get_by_text("after 3 tokens.")).to_be_visible()
        note_links()
        oversized = """url => new Promise(resolve => {
            const socket = new WebSocket(url);
            socket.onopen = () => socket.send("x".repeat(2 ** 24 + 2 ** 20));
            socket.onclose = event => resolve(event.code);
        })"""
        assert page.evaluate(oversized, f"{root.replace('http', 'ws')}ws/v1/generate") == 1009
    assert {f"{root}ws/dashboard", f"{root}ws/v1/generate", f"{root}api/schema/"} <= set(seen)
    assert [url for url in seen if not url.startswith((root, "data:"))] == []


@pytest.mark.parametrize(
    ("prefix", "path", "routed"),
    [("/llm", "/llm", "/"), ("/llm", "/llms/v1", "/llms/v1"), ("/api", "/api/requests/", "/api/requests/")],
)
def test_a_prefix_is_stripped_only_when_it_cannot_be_a_route(monkeypatch, prefix, path, routed):
    monkeypatch.setattr("reins.server.paths._PREFIX", prefix)
    assert without_prefix(path) == routed
