import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from django.db import DatabaseError

from requests_app import lifecycle, outputs
from requests_app.access import Caller
from requests_app.changes import Cause, Draft
from requests_app.errors import ApiError
from requests_app.following.hub import Hub
from requests_app.models import Process, Request
from requests_app.presence import Presence
from requests_app.writer import writer

if TYPE_CHECKING:
    from requests_app.following.tether import Tether

T = TypeVar("T")
BEAT_SECONDS = 1
COMPACT_AT_ONCE = 20  # few, since an abort may be waiting for the writer
FAREWELL_SECONDS = 5

log = logging.getLogger(__name__)


class Station:
    """A web process's part in the record: its row, its hub, and its clients' tethers."""

    def __init__(self) -> None:
        self.hub = Hub()
        self.tethers: set[Tether] = set()
        self._closing = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """On leaving, the clients that are still waiting are told that their requests were aborted for a shutdown."""
        self._presence = await _write(Presence, Process.Kind.WEB, Process.State.READY)
        async with asyncio.TaskGroup() as group:
            chores = [self.hub.listen(), self.hub.poll(), self._beat(), self._compact()]
            tasks = [group.create_task(chore) for chore in chores]
            yield
            self._closing = True
            # It is not urgent, so it follows the admissions that are already waiting for the writer.
            await _write(
                lifecycle.abort, Request.objects.filter(web=self._presence.row), Cause(Request.Reason.SHUTDOWN)
            )
            for _ in range(100 * FAREWELL_SECONDS):
                if not any(tether.owes_an_answer for tether in self.tethers):
                    break
                await asyncio.sleep(0.01)
            for task in tasks:
                task.cancel()
        await _write(self._presence.leave)

    def admit(self, drafts: Sequence[Draft], caller: Caller) -> Future[list[Request]]:
        if self._closing:
            raise ApiError("shutting_down", "The server is shutting down.")
        return writer.submit(lifecycle.admit, drafts, caller, self._presence.row)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            try:
                await asyncio.wrap_future(writer.submit(self._presence.beat, urgent=True))
            except DatabaseError as error:
                log.warning("Could not write the heartbeat: %s", error)

    async def _compact(self) -> None:
        while True:
            more = False
            with suppress(DatabaseError):  # the heartbeat reports it
                more = await _write(outputs.compact, COMPACT_AT_ONCE) == COMPACT_AT_ONCE
            await asyncio.sleep(0.05 if more else 5)  # other processes need the database's lock too


async def _write(write: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(writer.submit(write, *args))
