"""A client's TCP connection: when it is read, how much may wait to be sent on it, and when it is dropped.

This file, `http.py` and `websocket.py` are the only ones that use private attributes of Twisted, Daphne and Autobahn.
Their tests notice when one of those changes.
"""

import asyncio
import heapq
import logging
import resource
import socket
import struct
import sys
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from django.conf import settings
from twisted.internet import tcp

from reins.server.budgets import MEGABYTE, SMALL_BYTES
from reins.server.owners import ANONYMOUS, Owner

MAX_CONNECTIONS = 12_000
MAX_ANONYMOUS = 4000  # connections that are idle, or whose call has no valid credentials, or none yet
MAX_CONGESTED = 1000
CONGESTED_BYTES = 2**16  # a connection is congested while more than this is unsent
SHARED_UNSENT_BYTES = 16 * MEGABYTE  # the congested connections divide this among them
LARGE_READ_BYTES = 2**18
READ_SECONDS = 0.005  # how long the event loop reads and parses before it does its other work
_TCP_INFO = struct.Struct("2xB53xI")  # two fields of Linux's tcp_info: retransmits, and milliseconds since the last ACK

log = logging.getLogger(__name__)


class Connections:
    """The open connections of one server."""

    def __init__(self) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = MAX_CONNECTIONS if files == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, files * 2 // 3)
        self.all: set[Connection] = set()
        self.by_owner: defaultdict[Owner, OrderedDict[Connection, None]] = defaultdict(OrderedDict)
        self.congested: OrderedDict[Connection, None] = OrderedDict()
        self.reads = ReadScheduler()

    def make_space(self) -> None:
        """Drops the oldest connection of whoever has the most, so that nobody can keep a newcomer out."""
        if len(self.by_owner[ANONYMOUS]) >= MAX_ANONYMOUS:
            next(iter(self.by_owner[ANONYMOUS])).abortConnection()
        elif len(self.all) >= self._most:
            next(iter(max(self.by_owner.values(), key=len))).drop(f"had the most of {self._most} connections")

    def drop_dead(self) -> None:
        for connection in list(self.all):
            connection.drop_if_dead()


class ReadScheduler:
    """Spreads reading over the event loop's iterations, and reads last from the connections that cost most to parse.

    A few kilobytes of one-byte chunks or empty frames take milliseconds, and a client can send them on many sockets.
    """

    def __init__(self) -> None:
        self.spent = 0.0
        self._waiting: list[tuple[float, int, Connection]] = []
        self._is_serving = False

    @property
    def is_busy(self) -> bool:
        return not self._is_serving and (self.spent > READ_SECONDS or bool(self._waiting))

    def defer(self, connection: "Connection") -> None:
        if not self._waiting and not self._is_serving:
            asyncio.get_running_loop().call_soon(self._serve)
        connection.hold("turn")
        heapq.heappush(self._waiting, (time.monotonic() + 100 * connection.read_seconds, id(connection), connection))

    def _serve(self) -> None:
        self.spent, self._is_serving = 0.0, True
        while self._waiting and self.spent <= READ_SECONDS:
            heapq.heappop(self._waiting)[-1].take_turn()
        self._is_serving = False
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._serve)


class Connection(tcp.Server):
    bufferSize = SMALL_BYTES  # the size of the next read

    def __init__(self, connections: Connections, *arguments: Any) -> None:
        self.owner = ANONYMOUS
        self.read_seconds = 0.0  # what the last read cost
        self.backlog: Callable[[], None] | None = None  # parses what was read earlier, in place of the next read
        self._connections = connections
        self._holds: set[str] = set()  # the reasons not to read
        self._is_wanted = False  # whether Twisted would read
        self._has_sent = asyncio.Event()
        self._sent_at = time.monotonic()
        connections.make_space()
        connections.all.add(self)
        connections.by_owner[ANONYMOUS][self] = None
        super().__init__(*arguments)

    @property
    def is_open(self) -> bool:
        return bool(self.connected and not self._aborting)

    def assign(self, owner: Owner) -> None:
        if self.is_open:
            del self._connections.by_owner[self.owner][self]
            self._connections.by_owner[owner][self] = None
            self.owner = owner

    # Reading

    @property
    def is_held(self) -> bool:
        return bool(self._holds)

    def hold(self, reason: str) -> None:
        """Stops reading until every reason is released. TCP then makes the client wait."""
        self._holds.add(reason)
        super().stopReading()

    def release(self, reason: str) -> None:
        if reason in self._holds:
            self._holds.remove(reason)
            if self._should_read and self.backlog:
                self._connections.reads.defer(self)
            elif self._should_read:
                super().startReading()

    def expect(self, size: int, least: int = SMALL_BYTES) -> None:
        """Sizes the next read. `size` is how many bytes are known to need no parsing."""
        self.bufferSize = max(least, min(size, LARGE_READ_BYTES))

    def take_turn(self) -> None:
        self._holds.discard("turn")
        if self._should_read:
            super().startReading()
            self.reactor._readOrWrite(self, True)  # type: ignore[attr-defined]

    def startReading(self) -> None:
        self._is_wanted = True
        if not self._holds:
            super().startReading()

    def stopReading(self) -> None:
        self._is_wanted = False
        super().stopReading()

    def doRead(self) -> Any:
        reads = self._connections.reads
        if reads.is_busy:
            return reads.defer(self)
        read, self.backlog, started = self.backlog or super().doRead, None, time.monotonic()
        try:
            return read()
        finally:
            self.read_seconds = time.monotonic() - started
            reads.spent += self.read_seconds

    @property
    def _should_read(self) -> bool:
        return self._is_wanted and not self._holds and self.is_open

    # Writing

    @property
    def unsent_bytes(self) -> int:
        return len(self.dataBuffer) - self.offset + self._tempDataLen if self.is_open else 0

    @property
    def is_full(self) -> bool:
        unsent, share = self.unsent_bytes, SHARED_UNSENT_BYTES // (len(self._connections.congested) or 1)
        return unsent > settings.REINS_MAX_UNSENT_BYTES or unsent > max(share, CONGESTED_BYTES)

    async def wait_until_writable(self) -> None:
        """Daphne has no back-pressure of its own."""
        while self.is_full:
            self._has_sent.clear()
            await self._has_sent.wait()

    def startWriting(self) -> None:
        congested = self._connections.congested
        if self not in congested and self.unsent_bytes > CONGESTED_BYTES:
            congested[self] = None
            if len(congested) > MAX_CONGESTED:
                next(iter(congested)).drop(f"was the furthest behind of {MAX_CONGESTED} slow readers")
        super().startWriting()

    def doWrite(self) -> Any:
        """It is called only when the socket can take more, so a call means that the client is reading."""
        result = super().doWrite()
        self._sent_at = time.monotonic()
        if self.unsent_bytes <= CONGESTED_BYTES:
            self._connections.congested.pop(self, None)
        if not self.is_full:
            self._has_sent.set()
        return result

    # Ending

    def drop_if_dead(self) -> None:
        is_blocked = self.is_full or (self.disconnecting and self.unsent_bytes)
        if not is_blocked:
            self._sent_at = time.monotonic()
        if is_blocked and time.monotonic() - self._sent_at > settings.REINS_PING_SECONDS:
            self.drop(f"stopped reading, with {self.unsent_bytes} bytes unsent")
        elif self._has_vanished():
            self.drop("no longer answers")

    def drop(self, cause: str) -> None:
        log.info("Dropped a client that %s", cause)
        self.abortConnection()

    def abortConnection(self) -> None:
        super().abortConnection()
        self._forget()

    def connectionLost(self, reason: Any) -> None:
        self._forget()
        super().connectionLost(reason)
        self.dataBuffer, self._tempDataBuffer = b"", []  # reference cycles can keep this object for a long time

    def _forget(self) -> None:
        self._connections.all.discard(self)
        self._connections.by_owner[self.owner].pop(self, None)
        self._connections.congested.pop(self, None)
        self._has_sent.set()

    def _has_vanished(self) -> bool:
        """Whether the client acknowledges no data. Linux would resend for 15 minutes, with no keepalive meanwhile."""
        if sys.platform != "linux" or not self.is_open:  # other systems lay out tcp_info differently, or lack it
            return False
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, silent_milliseconds = _TCP_INFO.unpack(info)
        return bool(retransmits > 1 and silent_milliseconds > 2000 * settings.REINS_PING_SECONDS)
