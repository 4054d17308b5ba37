import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from django.conf import settings
from django.db import DatabaseError

from requests_app.auth.watcher import CredentialWatcher
from requests_app.core import database, threads
from requests_app.core.errors import ApiError
from requests_app.core.outages import first_line
from requests_app.core.writer import writer
from requests_app.lifecycle import settling, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.lifecycle.heartbeat import BEAT_SECONDS, Heartbeat
from requests_app.models import Process, Request
from requests_app.operations import retention
from requests_app.streaming.broker import StreamBroker
from requests_app.streaming.leases import Leases

if TYPE_CHECKING:
    from requests_app.streaming.connection import ClientConnection

T = TypeVar("T")
TIDY_SECONDS = 2
SETTLE_TOKENS = 500  # few, since an abort may be waiting for the writer
RECONCILE_SECONDS = 2
FAREWELL_SECONDS = 3

log = logging.getLogger(__name__)


class WebRuntime:
    """A web process's part in the record: its row, its hub, and its clients' tethers and holds."""

    def __init__(self) -> None:
        self.broker = StreamBroker()
        self.watcher = CredentialWatcher()
        self.tethers: set[ClientConnection] = set()
        self.closing = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """On leaving, the clients that are still waiting are told that their requests were aborted for a shutdown."""
        self._heartbeat = await _write(Heartbeat, Process.Kind.WEB, Process.State.READY)
        self.holds = Leases(self._heartbeat.row)
        async with asyncio.TaskGroup() as group:
            chores = [
                self.broker.listen(),
                self.broker.poll(),
                self._beat(),
                self._reconcile(),
                self._tidy(),
                self.watcher.watch(),
            ]
            tasks = [group.create_task(chore) for chore in chores]
            yield
            await self._shut_down()
            for task in tasks:
                task.cancel()
        with suppress(DatabaseError):
            await threads.heartbeat.run_unchecked(self._heartbeat.leave)

    @property
    def owes_answers(self) -> bool:
        return any(tether.owes_an_answer for tether in self.tethers)

    def require_open(self) -> None:
        if self.closing:
            raise ApiError("shutting_down", "This server is shutting down. Try again.")

    async def drain(self, is_over: Callable[[], bool]) -> None:
        """Admit nothing more, and wait for the clients to have their answers."""
        self.closing = True
        while self.owes_answers and not is_over():  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _shut_down(self) -> None:
        self.closing = True
        held = Request.objects.held_by(self._heartbeat.row)
        try:  # not as an urgent write, so that it follows the admissions that are already waiting
            stopped = await _write(transitions.abort, held, AbortCause(Request.Reason.SHUTDOWN))
        except DatabaseError as error:
            log.warning("Could not abort the foreground requests; another process will: %s", first_line(error))
            return
        if stopped:
            log.info("Shutting down: aborted %s", " ".join(request.public_id for request in stopped))
        deadline = time.monotonic() + FAREWELL_SECONDS
        await self.drain(lambda: time.monotonic() > deadline)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            try:
                await threads.heartbeat.run_unchecked(self._beat_once)
                database.outage.end()
            except DatabaseError as error:
                database.outage.begin(error)

    def _beat_once(self) -> None:
        with database.circuit_breaker.testing():
            self._heartbeat.beat()
            self._heartbeat.run_housekeeping()

    async def _reconcile(self) -> None:
        while True:
            await asyncio.sleep(RECONCILE_SECONDS)
            with suppress(DatabaseError):  # the heartbeat reports it
                await threads.streaming.run(self.holds.reconcile)

    async def _tidy(self) -> None:
        while True:
            more = False
            with suppress(DatabaseError):
                more = await _settle() | await _blank()
            await asyncio.sleep(0.02 if more else TIDY_SECONDS)  # other processes need the database's lock too


async def _settle() -> bool:
    is_due = await threads.streaming.run(Request.objects.to_settle().exists)
    return is_due and await _write(settling.settle, SETTLE_TOKENS)


async def _blank() -> bool:
    if settings.REINS_KEEP_TEXTS_SECONDS is None:
        return False
    cutoff = await threads.streaming.run(database.now) - timedelta(seconds=settings.REINS_KEEP_TEXTS_SECONDS)
    is_due = await threads.streaming.run(retention.to_blank(cutoff).exists)
    return is_due and await _write(retention.blank_batch, cutoff) == retention.BATCH


async def _write(write: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(writer.submit(write, *args))
