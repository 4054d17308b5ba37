"""A client's TCP connection: when it is read, how much may wait to be sent on it, and when it is dropped.

Only this file, `http.py`, `exchange.py` and `websocket.py` rely on the insides of Twisted, Daphne and Autobahn.
Their tests notice when one of those changes.
"""

import asyncio
import logging
import math
import resource
import socket
import struct
import sys
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from django.conf import settings
from twisted.internet import tcp

from inference.interface.fair_queue import FairQueue
from reins.server.limiters import MEGABYTE
from reins.server.owners import ANONYMOUS, Owner

MAX_CONNECTIONS = 12_000
MAX_ANONYMOUS = 4000  # connections that have not shown valid credentials
ACCEPTS = 8  # in one iteration of the event loop, which can read about as many
MAX_CONGESTED = 1000
CONGESTED_BYTES = 2**16  # a connection is congested while more than this is unsent
SHARED_UNSENT_BYTES = 16 * MEGABYTE  # the congested connections divide this among them
READ_BYTES = 2**12  # of unknown content, which may be 700 chunks or frames
LARGE_READ_BYTES = 2**18
DIRECT_BYTES = 2**14  # A larger write waits for the event loop, so that a long reply cannot keep it.
MANY_PIECES = 64  # a connection whose last read had more chunks or frames than this is read slowly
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
        self.reads, self.costly_reads = ReadQueue(), ReadQueue(rest=4)
        self.read_seconds = 0.0  # in this iteration of the event loop, of the reads that did not wait in a queue

    def accept_from(self, port: Any) -> None:
        """Twisted would accept ever more at once, and faster than they are read. They wait in the kernel instead."""
        accept = port.doRead

        def accept_a_few() -> None:
            port.numberAccepts = ACCEPTS
            accept()

        port.doRead, port.transport = accept_a_few, partial(Connection, self)

    def count_read(self, seconds: float) -> None:
        if not self.read_seconds:
            asyncio.get_running_loop().call_soon(setattr, self, "read_seconds", 0.0)
        self.read_seconds += seconds

    def make_space(self) -> None:
        """Drops the oldest connection of whoever has the most, so that nobody can keep a newcomer out."""
        if len(self.by_owner[ANONYMOUS]) >= MAX_ANONYMOUS:
            next(iter(self.by_owner[ANONYMOUS])).abortConnection()
        elif len(self.all) >= self._most:
            most = max(self.by_owner.values(), key=len)
            next(iter(most)).drop(f"had the most of {self._most} connections")

    def drop_dead(self) -> None:
        for connection in list(self.all):
            connection.drop_if_dead()


class ReadQueue:
    """Connections that wait to be read. Users share the time, and the event loop does its other work in between."""

    def __init__(self, rest: float = 0) -> None:
        """After reading for a while, it pauses for `rest` times as long."""
        self._rest = rest
        self._waiting: FairQueue[Connection] = FairQueue()
        self._is_scheduled = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, connection: "Connection") -> None:
        connection.hold("queued")
        self._waiting.push(connection.owner.user, connection)
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._serve)

    def _serve(self) -> None:
        spent = 0.0
        while spent <= READ_SECONDS and (found := self._waiting.pop()):
            started = time.monotonic()
            found[1].read_now()
            self._waiting.charge(found[0], seconds := time.monotonic() - started)
            spent += seconds
        self._is_scheduled = spent > 0
        if self._is_scheduled:
            asyncio.get_running_loop().call_later(self._rest * spent, self._serve)


class Connection(tcp.Server):
    bufferSize = READ_BYTES  # the size of the next read

    def __init__(self, connections: Connections, *arguments: Any) -> None:
        self.owner = ANONYMOUS  # it outlasts a call, since the next one is read before its owner is known
        self.pieces = 0  # how many chunks or frames the last read had
        self.backlog: Callable[[], None] | None = None  # parses what was read earlier, in place of the next read
        self.is_writing = False  # whether a write is scheduled, or waits for the socket to take more
        self.times_out_at = math.inf  # when its protocol will have waited too long for a call
        self._connections = connections
        self._holds: set[str] = set()  # the reasons not to read
        self._is_dequeued = False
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

    @cached_property
    def own_address(self) -> tuple[str, int]:
        return self.socket.getsockname()[:2]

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
                self._queue_read()
            elif self._should_read:
                super().startReading()

    def expect(self, size: int) -> None:
        """Sizes the next read. `size` is how many bytes are known to need no parsing."""
        self.bufferSize = max(READ_BYTES, min(size, LARGE_READ_BYTES))

    def read_now(self) -> None:
        self._holds.discard("queued")
        if self._should_read:
            super().startReading()
            self._is_dequeued = True
            self.reactor._readOrWrite(self, True)

    def startReading(self) -> None:
        self._is_wanted = True
        if not self._holds:
            super().startReading()

    def stopReading(self) -> None:
        self._is_wanted = False
        super().stopReading()

    def doRead(self) -> Any:
        shared, was_queued, self._is_dequeued = self._connections, self._is_dequeued, False
        if not was_queued and (shared.reads or shared.read_seconds > READ_SECONDS or self.pieces > MANY_PIECES):
            return self._queue_read()
        read, started = self.backlog or super().doRead, time.monotonic()
        self.backlog, self.pieces = None, 0
        result = read()
        if not was_queued:
            shared.count_read(time.monotonic() - started)
        return result

    def _queue_read(self) -> None:
        (self._connections.costly_reads if self.pieces > MANY_PIECES else self._connections.reads).add(self)

    @property
    def _should_read(self) -> bool:
        return self._is_wanted and not self._holds and self.is_open

    # Writing

    @property
    def unsent_bytes(self) -> int:
        return len(self.dataBuffer) - self.offset + self._tempDataLen if self.is_open else 0

    @property
    def is_full(self) -> bool:
        if not (unsent := self.unsent_bytes):
            return False
        share = SHARED_UNSENT_BYTES // (len(self._connections.congested) or 1)
        return unsent > settings.REINS_MAX_UNSENT_BYTES or unsent > max(share, CONGESTED_BYTES)

    def write_now(self, data: bytes) -> None:
        """Sends at once what the socket takes. Twisted keeps the rest, and finds out about any error."""
        if not self.is_writing and len(data) <= DIRECT_BYTES and self.connected and not self._aborting:
            try:  # noqa: SIM105 (`suppress` would take a tenth as long as the send)
                data = data[self.socket.send(data) :]
            except OSError:
                pass
        if data:
            self.write(data)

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
        if not self.is_writing:
            self.is_writing = True
            asyncio.get_running_loop().call_soon(self._write_now)

    def stopWriting(self) -> None:
        self.is_writing = False
        super().stopWriting()

    def _write_now(self) -> None:
        """A socket nearly always has room. Twisted would ask the selector first, which costs more than the write."""
        if self.is_writing and self.is_open:
            self.reactor._readOrWrite(self, False)
        if self.is_writing and self.is_open:
            super().startWriting()

    def doWrite(self) -> Any:
        """It is called only when all earlier data is sent or the socket can take more, so the client is reading."""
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
        elif time.monotonic() > self.times_out_at:
            self.times_out_at = math.inf
            self.protocol.timeoutConnection()

    def drop(self, cause: str) -> None:
        log.info("Dropped a client that %s", cause)
        self.abortConnection()

    def abortConnection(self) -> None:
        super().abortConnection()
        self._forget()

    def connectionLost(self, reason: Any) -> None:
        self._forget()
        super().connectionLost(reason)
        self.dataBuffer = b""  # reference cycles can keep this object for a long time
        self._tempDataBuffer.clear()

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
