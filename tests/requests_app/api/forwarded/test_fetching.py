"""Reins fetches what a call names by URL. Every server here is the test's own, on this machine."""

import asyncio
import base64
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.services import until
from requests_app.admission import fetching
from requests_app.core import limits
from requests_app.core.errors import ApiError
from tests.harness import batches
from tests.harness.site import HELLO, unique

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 1000
INLINE = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
CHAT = "/v1/chat/completions"


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        name, _, rest = self.path[1:].partition("?")
        if name == "slow":
            self.server.may_answer.wait(120)
        self.send_response({"missing": 404, "to": 302, "loop": 302}.get(name, 200))
        self.send_header("Content-Type", "text/html" if name == "page" else "application/octet-stream")
        self.send_header("Location", rest or self.path)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write({"page": b"<html>", "paper": b"%PDF-1"}.get(name, PNG))
            while name == "endless":
                self.wfile.write(PNG)

    def log_message(self, *given):
        pass


@pytest.fixture
def serve():
    def serve(host="127.0.0.1"):
        servers.append(server := ThreadingHTTPServer((host, 0), Pictures))
        server.url, server.paths, server.may_answer = f"http://{host}:{server.server_port}", [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    servers = []
    yield serve
    for server in servers:
        server.may_answer.set()
        server.shutdown()
        server.server_close()


def showing(*urls, text="Look."):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}


def fetch(url):
    return asyncio.run(fetching.fetch({url: fetching.Wanted("image_url", "image")}))[url]


def test_the_upstream_gets_a_data_url_whichever_way_the_image_comes(ana, claude, upstream, serve):
    url = f"{serve().url}/to?/a"
    ana.openai().chat.completions.create(model="large", **showing(url))
    part = {"type": "input_image", "image_url": url}
    first = ana.openai().responses.create(model="large", input=[{"role": "user", "content": [part]}])
    ana.openai().responses.create(model="large", input="And?", previous_response_id=first.id)
    block = {"type": "image", "source": {"type": "url", "url": url}}
    claude.create(model="large", max_tokens=9, messages=[{"role": "user", "content": [block]}])
    with ana.websocket() as connection:
        connection.expect("done", id=connection.generate(**showing(url)))
    for record in ana.post("/api/requests/", json=[showing(url), showing(f"{url}2")]).json()["results"]:
        assert url in str(ana.ended(record["id"])["input"])
    assert [body["messages"][0]["content"][0]["image_url"]["url"] == INLINE for body in upstream.bodies] == [True] * 7


def test_a_batch_fetches_each_lines_images_once_and_a_bad_one_fails_only_its_line(ana, upstream, serve):
    server, names = serve(), [*map(str, range(10)), "missing", "last"]
    bodies = [{"messages": HELLO}, *(showing(f"{server.url}/{name}") for name in names), {"messages": HELLO}]
    _, output, errors = batches.results(ana, batches.start(ana, bodies, CHAT))
    assert (len(output), "answered 404" in errors["line-11"]["error"]["message"]) == (13, True)
    assert sorted(server.paths) == sorted(f"/{name}" for name in names)
    assert sum(INLINE in str(body) for body in upstream.bodies) == 11


def test_a_document_is_fetched_too_and_no_other_field_may_name_a_url(ana, upstream, serve):
    url = f"{serve().url}/paper"
    response = {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": url}]}]}
    block = {"type": "document", "source": {"type": "url", "url": url}}
    ana.post("/v1/responses", json=response)
    ana.post("/v1/messages", json={"messages": [{"role": "user", "content": [block]}], "max_tokens": 9})
    for part in (
        {"type": "video_url", "video_url": {"url": url}},  # which is no video
        {"type": "document_url", "document_url": url},
        {"type": "file", "file": {"file_id": "another-users"}},
        {"type": "file", "file": {"file_data": "data:,", "file_url": url}},
        {"type": "text", "text": "Hi", "image_url": f"\n{url}"},
    ):
        assert ana.post(CHAT, json={"messages": [{"role": "user", "content": [part]}]}).status_code == 400
    sent = [body["messages"][0]["content"][0]["file"]["file_data"] for body in upstream.bodies]
    assert sent == ["data:application/pdf;base64,JVBERi0x"] * 2


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["missing"], "answered 404"),
        (["page"], "and not an image"),
        (["endless"], "bytes together"),
        (["loop"], "redirects more than 5 times"),
        (["to?ftp://OWN/a"], "redirects to"),
        (["a"] * 60, "counted once for each use"),
        (list(range(limits.FETCHED_URLS + 1)), "at most 100 URLs"),
    ],
)
def test_what_cannot_be_used_is_a_recorded_refusal_that_names_the_part(ana, upstream, serve, paths, cause):
    url = serve().url
    error = ana.post(
        CHAT, json=showing(*(f"{url}/{path}".replace("OWN", url.removeprefix("http://")) for path in paths))
    ).json()["error"]
    assert cause in error["message"] and error["param"].startswith("messages[0].content[")
    assert ([row["status"] for row in ana.rows()], upstream.bodies) == (["rejected"], [])


def test_a_private_address_is_not_reached_by_its_number_a_name_or_a_redirect(settings, serve, monkeypatch):
    allowed, private, real_lookup = serve(), serve("127.0.0.2"), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: real_lookup("127.0.0.2", *rest))
    settings.REINS_WEBHOOK_NETWORKS = ["127.0.0.0/8"]
    named = f"http://pictures.test:{private.server_port}/a"
    for networks, url in [
        ([], f"{allowed.url}/a"),
        *((["127.0.0.1/32"], each) for each in (private.url, named, f"{allowed.url}/to?{private.url}")),
    ]:
        settings.REINS_IMAGE_NETWORKS = networks
        with pytest.raises(ApiError, match="REINS_IMAGE_NETWORKS"):
            fetch(url)
    assert (len(allowed.paths), private.paths) == (1, [])
    settings.REINS_IMAGE_NETWORKS = ["127.0.0.2/32"]
    assert fetch(named) == INLINE


def test_a_server_that_does_not_answer_is_given_up(settings, serve, monkeypatch):
    settings.REINS_IMAGE_NETWORKS = ["127.0.0.1/32"]
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.05)
    with pytest.raises(ApiError, match="must all arrive within"):
        fetch(f"{serve().url}/slow")


def test_slow_servers_keep_no_other_call_waiting_even_among_huge_bodies(gateway, ana, upstream, serve):
    server, huge = serve(), "x" * 2**21
    others = [gateway.operator.new_key(unique()) for _ in range(5)]
    with ThreadPoolExecutor(5) as pool:
        waiting = [pool.submit(each.post, CHAT, json=showing(f"{server.url}/slow", text=huge)) for each in others]
        until(lambda: len(server.paths) == 5)
        assert ana.post(CHAT, json=showing(f"{server.url}/a", text=huge)).status_code == 200
        assert others[0].post(CHAT, json={"messages": HELLO}).status_code == 200
        assert not any(each.done() for each in waiting)
        server.may_answer.set()
        assert [each.result().status_code for each in waiting] == [200] * 5


def test_nothing_is_fetched_for_a_caller_who_is_paused_or_past_a_limit(gateway, upstream, serve):
    server, name = serve(), unique()
    gateway.operator.new_key(name).close()
    gateway.operator.pause(user=name)
    quotas = {
        "paused": {},
        "insufficient_quota": {"tokens_per_day": 5},
        "rate_limit_exceeded": {"tokens_per_minute": 5},
    }
    for code, quota in quotas.items():
        with gateway.operator.new_key(unique() if quota else name, **quota) as client:
            assert client.post(CHAT, json=showing(f"{server.url}/a")).json()["error"]["code"] == code
    assert server.paths == []
