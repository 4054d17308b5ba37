"""Pins what reins.server.connections assumes of Twisted's and Daphne's private attributes.

test_limits.py does the same for the limit on bodies, through a real server.
"""

import asyncio
import socket
import struct
import sys
from unittest.mock import Mock

import pytest
from twisted.internet import protocol, tcp
from twisted.internet.testing import MemoryReactorClock

from reins.server import connections


@pytest.fixture
def transport():
    """Twisted's own transport on a real connection. Its reactor never runs, so only a test sends its data."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        accepted, address = listener.accept()
        with accepted:
            yield tcp.Server(accepted, protocol.Protocol(), address, Mock(), 0, MemoryReactorClock())


def was_aborted(transport):
    return bool(transport.reactor.getDelayedCalls())  # aborting schedules the call that closes the socket


def test_a_writer_waits_until_the_client_has_been_sent_enough(transport, settings):
    settings.REINS_MAX_UNSENT_BYTES = 100

    async def write():
        transport.write(b"x" * 101)
        waiting = asyncio.create_task(connections.wait_until_writable(transport))
        await asyncio.sleep(0)
        assert not waiting.done()
        transport.doWrite()
        await waiting

    asyncio.run(write())
    assert not was_aborted(transport)


def test_a_client_that_takes_nothing_is_dropped_and_the_writer_goes_on(transport, settings):
    settings.REINS_MAX_UNSENT_BYTES, settings.REINS_PING_SECONDS = 100, 0.1
    transport.write(b"x" * 101)
    asyncio.run(connections.wait_until_writable(transport))
    assert was_aborted(transport)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's tcp_info")
def test_only_a_client_that_has_acknowledged_nothing_for_two_pings_is_dropped(transport, settings):
    settings.REINS_PING_SECONDS = 20
    connections.drop_if_vanished(transport)
    transport.socket = Mock()
    for retransmits, silent_milliseconds in [(0, 41_000), (2, 39_000), (2, 41_000)]:
        assert not was_aborted(transport)
        # In linux/tcp.h, tcpi_retransmits is the third of 8 bytes, and tcpi_last_ack_recv the 13th integer after them.
        info = struct.pack("8B13I", 1, 0, retransmits, *[0] * 5, *[0] * 12, silent_milliseconds)
        transport.socket.getsockopt.return_value = info
        connections.drop_if_vanished(transport)
    assert was_aborted(transport)


def test_tcp_info_is_not_read_on_another_system(transport, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    transport.socket = Mock()
    connections.drop_if_vanished(transport)
    assert not transport.socket.getsockopt.called


@pytest.mark.parametrize("has_started", [False, True])
def test_a_failing_reply_is_a_500_before_it_has_started_and_a_broken_connection_afterwards(has_started):
    channel = Mock(**{"factory.server.server_name": "reins"})
    request = connections.AbortingRequest(channel)
    request.method, request.uri, request.clientproto = b"GET", b"/", b"HTTP/1.1"
    if has_started:
        request.handle_reply({"type": "http.response.start", "status": 200, "headers": []})
    request.handle_exception(RuntimeError())
    assert (request.code, channel.transport.abortConnection.called) == ((200, True) if has_started else (500, False))
