import json
import re
import socket

import pytest
from websockets.frames import Frame, Opcode

from tests.harness.site import ENDLESS, HELLO, unique, until

LIMITS = {
    "REINS_MAX_BODY_BYTES": "2000",
    "REINS_MAX_JSON_DEPTH": "4",
    "REINS_MAX_PROMPTS": "3",
    "REINS_MAX_N": "8",
    "REINS_MAX_CHOICES": "10",
    "REINS_MAX_STOP_STRINGS": "2",
    "REINS_MAX_QUEUED": "4",
    "REINS_MAX_SOCKET_REQUESTS": "2",
    "REINS_MAX_UNSENT_BYTES": "10000",
    "REINS_PING_SECONDS": "3",
}
ONCE = {"prompt": "Once", "max_tokens": 1}


@pytest.fixture(scope="module")
def strict(fake_site):
    client = fake_site.another_web(**LIMITS)
    yield client
    client.process.terminate()


@pytest.fixture
def client(strict, site):
    return strict


@pytest.mark.parametrize(
    ("at_the_limit", "past_it", "words"),
    [
        ({"extra": [[[1]]]}, {"extra": [[[[1]]]]}, "4 levels"),
        ({"prompt": ["a"] * 3}, {"prompt": ["a"] * 4}, "3 prompts"),
        ({"n": 8}, {"n": 9}, "1 to 8"),
        ({"prompt": ["a"] * 2, "n": 5}, {"prompt": ["a"] * 2, "n": 6}, "10 outputs"),
        ({"stop": ["a", "b"]}, {"stop": ["a", "b", "c"]}, "2 strings"),
    ],
    ids=["nesting", "prompts", "n", "choices", "stop strings"],
)
def test_a_call_may_reach_a_limit_but_not_pass_it(client, at_the_limit, past_it, words):
    assert client.post("/v1/completions", json=ONCE | at_the_limit).status_code == 200
    refused = client.post("/v1/completions", json=ONCE | past_it)
    assert refused.status_code == 400
    assert words in refused.json()["error"]["message"]


def test_a_list_of_bodies_shares_the_limit_on_prompts(client):
    assert "3 prompts" in client.post("/api/requests/", json=[{"prompt": ["a", "b"]}] * 2).json()["error"]["message"]


@pytest.mark.parametrize("framing", [bytes, lambda data: iter([data])], ids=["with a length", "chunked"])
def test_a_body_may_reach_its_limit_but_not_pass_it(client, framing):
    replies = [
        client.post("/v1/completions", content=framing(json.dumps(ONCE).ljust(size).encode()))
        for size in (2000, 2001, 5_000_000)
    ]
    assert [reply.status_code for reply in replies] == [200, 413, 413]
    assert "2000 bytes" in replies[1].json()["error"]["message"]
    assert client.record(replies[2].headers["X-Request-Id"])["status"] == "rejected"


@pytest.mark.parametrize(
    "start",
    [
        "Content-Length: 99999999999\r\nExpect: 100-continue\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + "x" * 3000,
    ],
    ids=["with a length", "chunked"],
)
def test_a_body_that_is_too_big_is_refused_before_it_has_arrived(client, start):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {client.key}\r\n"
        connection.sendall((head + start).encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    ("target", "headers", "status"),
    [
        (b"/caf\xa9", b"", 400),
        (b"/health/live?\xa9", b"", 400),
        (b"/health/live", b"Upgrade: h2c\r\nUpgrade: websocket\r\n", 200),
    ],
    ids=["a path that is not ASCII", "such a query", "two upgrades"],
)
def test_an_odd_call_gets_its_answer_and_leaves_the_connection_usable(client, target, headers, status):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        odd = b"GET %b HTTP/1.1\r\nHost: test\r\n%b\r\n" % (target, headers)
        connection.sendall(odd + b"GET /health/live HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n")
        assert re.findall(rb"HTTP/1.1 (\d+)", connection.makefile("rb").read()) == [b"%d" % status, b"200"]


def test_a_full_queue_refuses_on_every_route_until_a_request_leaves_it(client):
    client.start_endless(n=8)
    queued = [client.background() for _ in range(4)]
    for route in ("/v1/completions", "/api/requests/"):
        refused = client.post(route, json=ONCE | {"stream": True})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
        assert client.record(refused.headers["X-Request-Id"])["error"]["code"] == "queue_full"
    with client.websocket() as websocket:
        websocket.send("generate", **ONCE)
        assert websocket.expect("error")["error"]["code"] == "queue_full"
        client.abort(queued[0])
        websocket.generate(**ONCE)


def test_a_full_socket_refuses_more_requests_and_can_still_abort(client):
    with client.websocket() as websocket:
        first, _ = (websocket.generate(**ONCE | ENDLESS) for _ in range(2))
        websocket.send("generate", ref="third", **ONCE)
        assert websocket.expect("error", ref="third")["error"]["code"] == "too_many_requests"
        websocket.send("abort", id=first)
        websocket.expect("done", id=first)


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped(client, site):
    label = unique()
    body = {"messages": HELLO, "n": 8, "stream": True, "request_id": label} | ENDLESS
    with client.send_raw("/v1/chat/completions", body):
        assert client.ended(client.generating(label))["abort_reason"] == "disconnect"
    assert "Dropped a client that stopped reading" in site.log


def test_a_client_that_reads_gets_a_reply_of_any_size(client, site):
    request_id = site.operator.background(max_tokens=1, padding="x" * 5_000_000)
    assert len(client.record(request_id)["input"]["padding"]) == 5_000_000


def test_a_websocket_peer_that_answers_no_ping_is_dropped_and_one_that_does_is_kept(client):
    label = unique()
    client.start_endless(n=8)  # This fills the engine, so the sockets carry nothing but pings.
    with (
        client.websocket() as answering,
        socket.create_connection((client.base_url.host, client.base_url.port)) as mute,
    ):
        kept = answering.generate(**ONCE)
        head = [
            *("GET /ws/v1/generate HTTP/1.1", "Host: test", f"Authorization: Bearer {client.key}"),
            *(
                "Upgrade: websocket",
                "Connection: Upgrade",
                "Sec-WebSocket-Version: 13",
                f"Sec-WebSocket-Key: {'A' * 22}==",
            ),
        ]
        mute.sendall("\r\n".join([*head, "", ""]).encode())
        assert mute.recv(12) == b"HTTP/1.1 101"
        frame = json.dumps(ONCE | {"type": "generate", "request_id": label}).encode()
        mute.sendall(Frame(Opcode.TEXT, frame).serialize(mask=True))
        [row] = until(lambda: client.rows(label=label))
        assert client.ended(row["id"])["abort_reason"] == "disconnect"
        assert client.record(kept)["status"] == "queued"
