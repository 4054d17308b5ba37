"""One client holds as much of the server as it can, and the others are still served."""

import json
import select
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from reins.server import limiters
from tests.harness.site import ENDLESS, TIMEOUT, unique, until

LARGE_FILE = "/static/drf_spectacular_sidecar/swagger-ui-dist/swagger-ui-bundle.js"
MEGABYTE = 2**20
LARGE_CALL = {"prompt": "Once", "max_tokens": 1, "padding": "x" * MEGABYTE}
UPGRADE = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": 13,
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


def head(line, client=None, **headers):
    headers |= {"Host": "localhost"} | ({"Authorization": f"Bearer {client.key}"} if client else {})
    lines = [f"{line} HTTP/1.1", *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


@pytest.fixture
def send(site):
    """Sends bytes on a new socket with small buffers, which stays open until the test ends."""
    with ExitStack() as stack:

        def send(data):
            connection = stack.enter_context(socket.socket())
            for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
                connection.setsockopt(socket.SOL_SOCKET, buffer, 2**16)
            connection.settimeout(TIMEOUT)
            connection.connect((site.ana.base_url.host, site.ana.base_url.port))
            connection.sendall(data)
            return connection

        yield send


def has_reply(connection):
    return bool(select.select([connection], [], [], 0)[0])


def offer(connections, size, until_taken):
    """Sends up to `size` bytes on each, until so many have taken them all. Returns those that have."""
    left = dict.fromkeys(connections, size)
    while len(taken := [each for each in left if not left[each]]) < until_taken:
        writable = select.select([], [each for each in left if left[each]], [], TIMEOUT)[1]
        assert writable
        for each in writable:
            left[each] -= each.send(b" " * min(left[each], 2**14))
    return taken


def test_stalled_downloads_hold_no_thread_and_keep_nobody_from_the_console(site, send):
    web = site.child("web")
    with site.admin() as browser:
        before = web.num_threads()
        for download in [send(head(f"GET {LARGE_FILE}")) for _ in range(30)]:
            assert download.recv(12) == b"HTTP/1.1 200"
        assert browser.get("/admin/").status_code == 200
    assert web.num_threads() < before + 10


def test_an_operator_aborts_while_a_flood_of_logins_still_waits(site, send):
    running, token = site.ana.start_endless(), "a" * 32
    forms = [f"username=guess{n}&password=wrong&csrfmiddlewaretoken={token}".encode() for n in range(200)]
    headers = {"Cookie": f"reins_csrftoken={token}", "Content_Type": "application/x-www-form-urlencoded"}
    with site.admin() as browser:
        logins = [send(head("POST /admin/login/", Content_Length=len(form), **headers) + form) for form in forms]
        assert running in browser.submit(f"/admin/requests_app/request/{running}/abort/", confirmed="yes").text
    assert site.operator.get("/health").status_code == 200
    assert not all(map(has_reply, logins))
    assert site.ana.record(running)["status"] == "aborted"


def test_every_check_in_a_burst_gets_an_answer(send):
    checks = [send(head("GET /health")) for _ in range(100)]
    assert {check.recv(12) for check in checks} == {b"HTTP/1.1 200"}


def test_a_large_form_is_refused_before_login(site):
    reply = httpx.post(f"{site.url}/admin/login/", data={"username": "x" * MEGABYTE}, trust_env=False)
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "body_too_large")


def test_junk_cookies_take_no_thread_each(site, send):
    web = site.child("web")
    before, calls = web.num_threads(), [send(head("GET /v1/models", Cookie=f"reins_session={n:9}")) for n in range(50)]
    for call in calls:
        assert web.num_threads() < before + 5
        assert call.recv(12) == b"HTTP/1.1 401"


@pytest.mark.parametrize("flood", ["with a key", "anonymous", "websocket"])
def test_unfinished_uploads_are_read_only_within_their_owners_share(site, send, flood):
    size, client = 16 * MEGABYTE, None if flood == "anonymous" else site.ana
    fitting = limiters.unread_input.share // size
    if flood == "websocket":
        uploads = [send(head("GET /ws/v1/generate", client, **UPGRADE)) for _ in range(fitting + 3)]
        for upload in uploads:
            assert upload.recv(1000).startswith(b"HTTP/1.1 101")
            upload.sendall(b"\x81\xff" + size.to_bytes(8) + bytes(4))
    else:
        uploads = [send(head("POST /v1/completions", client, Content_Length=size)) for _ in range(fitting + 3)]
    taken = offer(uploads, 4 * MEGABYTE, until_taken=fitting)

    assert site.ben.post("/v1/completions", json=LARGE_CALL).status_code == 200
    assert len(site.ana.abort(*(f"no such request {number}" for number in range(2000)))["not_found"]) == 2000
    waiting = [upload for upload in uploads if upload not in taken]
    sent = 0
    while sent < MEGABYTE and (writable := select.select([], waiting, [], 0.1)[1]):
        sent += writable[0].send(b" " * 2**14)
    assert len(waiting) == 3 and sent < MEGABYTE  # only the sockets' buffers took anything
    taken[0].close()
    offer(waiting, 4 * MEGABYTE, until_taken=1)


def test_a_large_body_may_come_in_chunks_of_any_size(ana):
    data = json.dumps(LARGE_CALL).encode()
    chunks = [*(data[at : at + 1] for at in range(3000)), data[3000:]]
    reply = ana.post("/v1/completions", content=iter(chunks))
    assert ana.record(reply.json()["id"])["input"] == LARGE_CALL


def test_a_large_reply_arrives_whole(ana):
    reply = ana.post("/tokenize", json={"prompt": " a" * 100_000})
    assert (len(reply.json()["tokens"]), int(reply.headers["Content-Length"])) == (100_000, len(reply.content))


def test_pipelined_calls_are_answered_in_order(ana, send):
    replies = send(head("GET /nowhere") + head("GET /v1/models", ana) + head("GET /v1/models", Connection="close"))
    statuses = [reply[:3] for reply in replies.makefile("rb").read().split(b"HTTP/1.1 ")[1:]]
    assert statuses == [b"404", b"200", b"401"]


def test_endless_pipelining_is_not_kept_and_hides_no_disconnect(site, ana, send):
    label, web = unique(), site.child("web")
    body = json.dumps({"prompt": "Once", "request_id": label} | ENDLESS).encode()
    connection = send(head("POST /v1/completions", ana, Content_Length=len(body)) + body)
    request_id, before = ana.generating(label), web.memory_info().rss
    connection.sendall(head("GET /health") * 1_000_000)
    assert web.memory_info().rss < before + 20 * MEGABYTE
    connection.close()
    assert ana.ended(request_id)["abort_reason"] == "disconnect"


@pytest.mark.parametrize("fragments", [1, 17])
def test_an_oversized_message_closes_the_socket_with_1009_and_aborts_its_requests(ana, fragments):
    with ana.websocket() as websocket:
        running = websocket.generate(prompt="Once", **ENDLESS)
        with pytest.raises(ConnectionClosed) as closed:
            websocket.connection.send(["x" * (17 * MEGABYTE // fragments)] * fragments)
            websocket.expect("never")
    assert closed.value.rcvd.code == 1009
    assert ana.ended(running)["abort_reason"] == "disconnect"


def test_a_burst_of_messages_in_any_fragments_is_answered_whole(ana):
    with ana.websocket() as websocket:
        text = json.dumps(LARGE_CALL | {"type": "generate", "ref": "large"})
        websocket.connection.send([*text[:500], "", text[500:]])
        for ref in range(200):
            websocket.send("nonsense", ref=ref)
        assert ana.record(websocket.expect("accepted", ref="large")["id"])["input"]["padding"] == "x" * MEGABYTE
        assert all(websocket.expect("error", ref=ref) for ref in range(200))


def test_a_refused_socket_keeps_none_of_what_it_is_sent(site, send):
    web, connection = site.child("web"), send(head("GET /ws/v1/generate", **UPGRADE))
    assert connection.recv(12) == b"HTTP/1.1 101"
    frame, before = Frame(Opcode.TEXT, b"x" * 10 * MEGABYTE).serialize(mask=True), web.memory_info().rss
    with suppress(ConnectionError):
        for _ in range(8):
            connection.sendall(frame)
    until(lambda: web.memory_info().rss < before + 30 * MEGABYTE)
    assert b"invalid_api_key" in connection.recv(10_000)


def test_input_that_finds_no_space_in_time_is_refused_with_the_limit(site, tmp_path):
    lines = ["from reins.settings import *", "from reins.server import limiters", "limiters.WAIT_SECONDS = 0.1"]
    (tmp_path / "hasty.py").write_text("\n".join([*lines, f"limiters.unread_input.share = {MEGABYTE}"]))
    client = site.another_web(DJANGO_SETTINGS_MODULE="hasty", PYTHONPATH=str(tmp_path))
    with socket.create_connection((client.base_url.host, client.base_url.port)) as unfinished:
        unfinished.sendall(head("POST /v1/completions", client, Content_Length=16 * MEGABYTE) + bytes(15 * MEGABYTE))
        refused = client.post("/v1/completions", json=LARGE_CALL)
        assert (refused.status_code, "1 MiB of input" in refused.json()["error"]["message"]) == (429, True)
        with client.websocket() as websocket, pytest.raises(ConnectionClosed) as closed:
            websocket.generate(**LARGE_CALL)
        assert closed.value.rcvd.code == 1013
    until(lambda: client.post("/v1/completions", json=LARGE_CALL).status_code == 200)
    client.process.terminate()
