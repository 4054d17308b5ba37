"""Pins what reins.server assumes of the private attributes of Twisted, Daphne and Autobahn.

test_limits.py and test_floods.py do the same through a real server.
"""

import asyncio
import socket
import struct
import sys
import time
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
from twisted.internet import protocol
from twisted.internet.testing import MemoryReactorClock

from reins.server import connections
from reins.server.connections import Connection, Connections
from reins.server.owners import Owner


@pytest.fixture
def connect():
    """Makes Twisted's own transport on a real connection. Its reactor never runs, so only a test sends its data."""
    with ExitStack() as stack:
        listener, shared = stack.enter_context(socket.create_server(("127.0.0.1", 0))), Connections()

        def connect():
            client = stack.enter_context(socket.create_connection(listener.getsockname()))
            accepted, address = listener.accept()
            reactor = MemoryReactorClock()
            reactor._readOrWrite = lambda connection, read: connection.doRead() if read else None
            made = Connection(shared, stack.enter_context(accepted), protocol.Protocol(), address, Mock(), 0, reactor)
            made.peer = client
            return made

        yield connect


@pytest.fixture
def transport(connect):
    return connect()


def was_aborted(transport):
    return bool(transport.reactor.getDelayedCalls())  # aborting schedules the call that closes the socket


@pytest.mark.parametrize("reads", [True, False])
def test_a_writer_waits_until_the_client_has_read_enough_or_has_been_dropped(transport, settings, reads):
    settings.REINS_MAX_UNSENT_BYTES, settings.REINS_PING_SECONDS = 100, 0

    async def write():
        transport.write(b"x" * 101)
        waiting = asyncio.create_task(transport.wait_until_writable())
        await asyncio.sleep(0)
        assert not waiting.done()
        if reads:
            transport.doWrite()
        transport.drop_if_dead()
        await waiting

    asyncio.run(write())
    assert was_aborted(transport) != reads


@pytest.mark.parametrize(("size", "waits"), [(10, False), (2**24, True)])
def test_writes_go_out_together_and_wait_for_the_selector_only_if_the_socket_is_full(transport, size, waits):
    transport.reactor._readOrWrite = lambda connection, read: connection.doWrite()

    async def write():
        for data in (b"a", b"b" * size):
            transport.write(data)
        await asyncio.sleep(0)

    asyncio.run(write())
    assert transport.peer.recv(3) == b"abb"
    assert (bool(transport.unsent_bytes), transport in transport.reactor.getWriters()) == (waits, waits)


def test_slow_readers_share_one_allowance_and_the_furthest_behind_is_dropped(connect, monkeypatch):
    monkeypatch.setattr(connections, "SHARED_UNSENT_BYTES", 250_000)
    monkeypatch.setattr(connections, "MAX_CONGESTED", 3)
    readers, states = [connect() for _ in range(4)], []

    async def write():
        for reader in readers:
            reader.write(b"x" * 100_000)
            states.append(reader.is_full)

    asyncio.run(write())
    assert states == [False, False, True, True]
    assert [was_aborted(reader) for reader in readers] == [True, False, False, False]


def test_a_newcomer_displaces_the_oldest_connection_of_whoever_has_the_most(connect, transport):
    transport._connections._most = 4
    transport.assign(Owner(1))
    greedy = [connect() for _ in range(3)]
    for each in greedy:
        each.assign(Owner(2))
    assert [was_aborted(each) for each in [connect(), transport, *greedy]] == [False, False, True, False, False]


def test_anonymous_connections_displace_only_each_other(connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_ANONYMOUS", 2)
    known = connect()
    known.assign(Owner(1))
    others = [connect() for _ in range(3)]
    assert [was_aborted(each) for each in [known, *others]] == [False, True, False, False]


def test_a_connection_is_read_only_when_neither_twisted_nor_any_reason_forbids_it(transport):
    def is_read():
        return transport in transport.reactor.getReaders()

    transport.hold("a")
    transport.hold("b")
    transport.resumeProducing()
    transport.release("a")
    assert not is_read()
    transport.pauseProducing()
    transport.release("b")
    assert not is_read()
    transport.resumeProducing()
    assert is_read()


@pytest.mark.parametrize("pieces", [0, 1000], ids=["many connections", "many pieces"])
def test_a_flood_is_read_a_little_at_a_time_and_a_neighbour_does_not_wait_for_it(connect, pieces):
    order = []

    def reader(user, pieces):
        connection = connect()
        connection.assign(Owner(user))
        connection.pieces = pieces
        connection.protocol.dataReceived = lambda data: (order.append(user), time.sleep(connections.READ_SECONDS))
        connection.peer.sendall(b"x")
        return connection

    async def iterate():
        for connection in [*(reader("flood", pieces) for _ in range(5)), reader("neighbour", 0)]:
            connection.doRead()
        while order.count("flood") < 5:
            order.append("other work")
            await asyncio.sleep(0)

    asyncio.run(iterate())
    assert order[: order.index("neighbour")].count("flood") <= 2
    assert "flood flood" not in " ".join(order)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's tcp_info")
def test_only_a_client_that_has_acknowledged_nothing_for_two_pings_is_dropped(transport, settings):
    settings.REINS_PING_SECONDS = 20
    transport.drop_if_dead()
    transport.socket = Mock()
    for retransmits, silent_milliseconds in [(0, 41_000), (2, 39_000), (2, 41_000)]:
        assert not was_aborted(transport)
        # In linux/tcp.h, tcpi_retransmits is the third of 8 bytes, and tcpi_last_ack_recv the 13th integer after them.
        info = struct.pack("8B13I", 1, 0, retransmits, *[0] * 5, *[0] * 12, silent_milliseconds)
        transport.socket.getsockopt.return_value = info
        transport.drop_if_dead()
    assert was_aborted(transport)


def test_tcp_info_is_not_read_on_another_system(transport, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    transport.socket = Mock()
    transport.drop_if_dead()
    assert not transport.socket.getsockopt.called
