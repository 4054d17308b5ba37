"""What a web process keeps running besides its server."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from django.db import DatabaseError

from requests_app.auth.watcher import CredentialWatcher
from requests_app.core import database, threads
from requests_app.core.errors import first_line
from requests_app.core.writer import writer
from requests_app.lifecycle import settling, transitions, vectors
from requests_app.lifecycle.changes import AbortCause
from requests_app.lifecycle.heartbeat import BEAT_SECONDS, Heartbeat
from requests_app.models import Process, Request
from requests_app.operations import expiry, retention
from requests_app.streaming.broker import StreamBroker
from requests_app.streaming.connection import Clients

T = TypeVar("T")
Loop = Callable[[], Coroutine[Any, Any, None]]

CLEANUP_SECONDS = 2
REST_SECONDS = 0.02  # Even with more to do, a task pauses, since other processes need the database's lock too.
SETTLE_SECONDS = 0.25  # while requests keep ending. A budget adds up the unsettled ones in each commit
VECTORS_AT_ONCE = 100  # requests whose vectors one write deletes
RECONCILE_SECONDS = 2
FINAL_REPLY_SECONDS = 3  # how long a stopping process takes, at most, to tell clients that their requests were aborted

log = logging.getLogger(__name__)


class WebRuntime:
    """A web process's heartbeat, its stream broker, its clients' connections, and its background tasks."""

    def __init__(
        self, prepare: Callable[[], None] = lambda: None, batches: Any = None, loops: Sequence[Loop] = ()
    ) -> None:
        """`batches` is the BatchRunner, and `loops` are the other tasks of the layers above.

        `prepare` is whatever else must succeed before the process can serve.
        """
        self.batches, self._prepare, self._loops = batches, prepare, loops
        self.watcher = CredentialWatcher()
        self.has_started = False
        self.write_error: Exception | None = None  # why the last heartbeat or start failed, if it did

    async def try_to_start(self) -> None:
        """Registers the process. A full disk can prevent that, and then `write_error` has the cause."""
        try:
            await threads.heartbeat.run_unchecked(self._prepare)
            self._heartbeat = await _write(Heartbeat, Process.Kind.WEB, Process.State.READY)
        except DatabaseError as error:
            self.write_error = error
            database.outage.begin(error)
        else:
            self.row = self._heartbeat.row
            self.broker = StreamBroker(self._heartbeat.row.pk)
            self.clients = Clients(self.broker, self._heartbeat.row)
            writer.count_clients = self.clients.connections.__len__
            self.has_started, self.write_error = True, None
            database.outage.end()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """On leaving, it aborts the foreground requests that are still live, and tells their clients."""
        if not self.has_started:
            await self.try_to_start()
            if self.write_error:
                raise self.write_error
        async with asyncio.TaskGroup() as group:
            loops = self.broker.listen, self.broker.poll, self.watcher.run, self._beat, self._reconcile, self._clean_up
            tasks = [group.create_task(loop()) for loop in (*loops, self._settle, *self._loops)]
            if self.batches:
                tasks.append(group.create_task(self.batches.run(self._heartbeat.row)))
            yield
            await self._shut_down()
            for task in tasks:
                task.cancel()
        with suppress(DatabaseError):
            await threads.heartbeat.run_unchecked(self._heartbeat.leave)
            await self._delete_vectors()

    async def drain(self, is_over: Callable[[], bool]) -> None:
        """Admit nothing more, and wait until every client has its reply, or until `is_over`."""
        self.clients.is_draining = True
        while self.clients.are_waiting and not is_over():  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _shut_down(self) -> None:
        self.clients.is_draining = True
        deadline, leased = time.monotonic() + FINAL_REPLY_SECONDS, Request.objects.held_by(self._heartbeat.row)
        try:
            while True:  # it repeats, since a call that was waiting for the writer can be admitted after an abort
                if stopped := await _write(transitions.abort, leased.all(), AbortCause(Request.Reason.SHUTDOWN)):
                    log.info("Shutting down: aborted %s", " ".join(request.public_id for request in stopped))
                if not self.clients.are_waiting or time.monotonic() > deadline:
                    return
                await asyncio.sleep(0.05)
        except DatabaseError as error:
            log.warning("Could not abort the foreground requests; another process will: %s", first_line(error))

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            try:
                await threads.heartbeat.run_unchecked(self._beat_once)
                self.write_error = None
                database.outage.end()
            except DatabaseError as error:
                self.write_error = error
                database.outage.begin(error)

    def _beat_once(self) -> None:
        with database.circuit_breaker.testing():
            self._heartbeat.beat()
            with database.tolerating("Housekeeping"):
                self._heartbeat.run_housekeeping()

    async def _reconcile(self) -> None:
        while True:
            await asyncio.sleep(RECONCILE_SECONDS)
            with suppress(DatabaseError):  # the heartbeat reports an outage
                await threads.streaming.run(self.clients.reconcile)

    async def _settle(self) -> None:
        while True:
            pause: float = CLEANUP_SECONDS
            with suppress(DatabaseError), database.tolerating("Settling"):
                if await threads.streaming.run(settling.is_due, self._heartbeat.row.pk):
                    pause = REST_SECONDS if await _write(settling.settle) else SETTLE_SECONDS
            await asyncio.sleep(pause)

    async def _clean_up(self) -> None:
        while True:
            has_more = False
            with suppress(DatabaseError), database.tolerating("Cleaning up"):
                has_more = await _remove_old_texts() | await self._delete_vectors() | await self._blank_unstored()
            await asyncio.sleep(REST_SECONDS if has_more else CLEANUP_SECONDS)

    async def _delete_vectors(self) -> bool:
        if unwanted := await threads.streaming.run(self.clients.unwanted_vectors):
            await _write(vectors.delete, unwanted[:VECTORS_AT_ONCE])
        return len(unwanted) > VECTORS_AT_ONCE

    async def _blank_unstored(self) -> bool:
        if unwanted := await threads.streaming.run(self.clients.unwanted_texts):
            await _write(retention.blank_these, unwanted[: retention.BATCH])
        return len(unwanted) > retention.BATCH


async def _remove_old_texts() -> bool:
    return any([await _write(write) for write in await threads.streaming.run(expiry.due_writes)])


async def _write(write: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(writer.submit(write, *args))
