"""Pins what Exchange assumes of Twisted's HTTPChannel, and what it writes."""

import asyncio
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from twisted.internet.testing import MemoryReactorClock

from reins.server.connections import Connection, Connections
from reins.server.http import Channel

GET = b"GET /a%20b?c=d HTTP/1.1\r\nHost: test\r\n\r\n"


def exchange(application, sent, then=lambda connection: None):
    """Returns what the client reads, and the server's end of the connection. Its reactor never runs."""

    async def run():
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as client,
        ):
            accepted, address = listener.accept()
            channel, reactor = Channel(), MemoryReactorClock()
            reactor._readOrWrite = Mock()
            channel.factory = SimpleNamespace(server=SimpleNamespace(application=application))
            channel.timeOut, channel.callLater = 60, reactor.callLater
            with accepted:
                connection = Connection(Connections(), accepted, channel, address, Mock(), 0, reactor)
                channel.makeConnection(connection)
                channel.dataReceived(sent)
                while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                    await asyncio.wait(tasks)
                then(connection)
            return client.makefile("rb").read(), connection

    return asyncio.run(run())


def replying(status, *parts, headers=(), ends=True):
    async def application(scope, receive, send):
        await send({"type": "http.response.start", "status": status, "headers": list(headers)})
        for part in parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        if not ends:
            raise RuntimeError("it broke")
        await send({"type": "http.response.body"})

    return application


@pytest.mark.parametrize(
    ("sent", "status", "headers", "expected"),
    [
        (GET, 200, [], b"HTTP/1.1 200 OK|Server: reins|Transfer-Encoding: chunked||2|ab|1|c|0||"),
        (GET, 429, [(b"Content-Length", b"3")], b"HTTP/1.1 429 Too Many Requests|Content-Length: 3|Server: reins||abc"),
        (GET, 304, [], b"HTTP/1.1 304 Not Modified|Server: reins||"),
        (GET.replace(b"GET", b"HEAD"), 200, [], b"HTTP/1.1 200 OK|Server: reins||"),
        (GET.replace(b"1.1", b"1.0"), 200, [], b"HTTP/1.0 200 OK|Server: reins||abc"),
    ],
    ids=["chunked", "with a length", "not modified", "HEAD", "HTTP/1.0"],
)
def test_a_reply_is_framed_as_its_call_and_its_status_require(sent, status, headers, expected):
    reply, connection = exchange(replying(status, b"ab", b"", b"c", headers=headers), sent)
    assert reply.replace(b"\r\n", b"|") == expected
    assert bool(connection.disconnecting) == (b"1.0" in sent)


def test_a_client_that_asks_for_it_is_told_that_the_connection_closes():
    reply, connection = exchange(replying(200), GET.replace(b"Host", b"Connection: close\r\nHost"))
    assert b"\r\nConnection: close\r\n" in reply
    assert connection.disconnecting


def test_pipelined_calls_are_answered_in_order_each_with_its_own_body():
    seen = []

    async def application(scope, receive, send):
        seen.append((scope["path"], scope["query_string"], scope["headers"], (await receive())["file"].read()))
        await replying(200, b"%d" % len(seen))(scope, receive, send)

    post = b"POST /b HTTP/1.1\r\nContent-Length: 2\r\nX_Forged: 1\r\n\r\nhi"
    reply, _ = exchange(application, GET + post)
    assert seen == [("/a b", b"c=d", [(b"host", b"test")], b""), ("/b", b"", [(b"content-length", b"2")], b"hi")]
    assert reply.index(b"\r\n1\r\n1\r\n") < reply.index(b"\r\n1\r\n2\r\n")


def test_a_failing_reply_is_a_500_before_it_has_started_and_a_broken_connection_afterwards():
    async def failing(scope, receive, send):
        raise RuntimeError("it broke")

    reply, connection = exchange(failing, GET)
    assert reply.startswith(b"HTTP/1.1 500 ")
    assert connection.is_open
    reply, connection = exchange(replying(200, b"a", ends=False), GET)
    assert reply.endswith(b"\r\n1\r\na\r\n")
    assert not connection.is_open


@pytest.mark.parametrize(("seconds", "closes"), [(59, False), (61, True)])
def test_a_connection_that_sends_no_next_call_is_closed(seconds, closes):
    def wait(connection):
        connection.times_out_at -= seconds
        connection.drop_if_dead()

    assert bool(exchange(replying(200), GET, wait)[1].disconnecting) == closes
