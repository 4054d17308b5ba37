"""Keeps the child processes of `reins serve` running, and lets none of them outlive it."""

import logging
import math
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from django.db import connection, transaction
from django.db.models.functions import Now

from reins.supervisor.children import Child, Engine
from requests_app.core import database
from requests_app.core.supervision import HANDOVER_EXIT, Shutdown, notify_alive
from requests_app.lifecycle import housekeeping
from requests_app.lifecycle.heartbeat import BEAT_SECONDS
from requests_app.management.base import EXPLAINED_EXIT
from requests_app.models import Process

TICK_SECONDS, SHORTEST_TICK_SECONDS = 0.05, 0.003
RELEASE_SECONDS = 5

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, listener: socket.socket, webs: Sequence[Child], engines: Sequence[Engine]) -> None:
        self._listener, self._webs, self._engines = listener, webs, engines
        self._warm_parents = list({each.warm_parent for each in engines if each.warm_parent})
        self._children = [*self._warm_parents, *webs, *engines]
        self._writes: dict[str, threading.Thread] = {}  # the last write to each process's row, by its id
        self._listed_at: dict[str, float] = {}
        self._stopping = False

    def __enter__(self) -> Self:
        self._stop = Shutdown().on_signals()
        return self

    def __exit__(self, *error: Any) -> None:
        """The web processes drain first, while the engines still serve their requests. Then those stop at once."""
        self._stopping = True
        self._listener.close()
        for engine in self._engines:
            engine.end_standby()
        for group in self._webs, [*self._engines, *self._warm_parents]:
            while running := [child for child in group if child.is_running]:
                for child in running:
                    child.stop(drain=group is self._webs and not self._stop.due)
                self._tick()
        for engine in self._engines:  # one may have handed over, or be waiting for the warm parent
            cause = "has stopped" if engine.fails_alone else None
            self._write(engine.public_id, partial(_release, engine.public_id, cause))
        deadline = time.monotonic() + RELEASE_SECONDS
        for write in self._writes.values():
            write.join(max(0, deadline - time.monotonic()))

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Starts and restarts the children, until the condition is true or a signal arrives."""
        while not self._stop.asked and not until():
            for child in self._children:
                if not child.is_running and time.monotonic() >= child.start_at:
                    self._start(child)
            self._tick()

    def _start(self, child: Child) -> None:
        if (write := self._writes.get(child.public_id)) and write.is_alive():
            return  # the child is to take that row over, and a late write would undo its own
        if isinstance(child, Engine) and child.warm_parent and child.warm_parent.is_importing:
            if time.monotonic() > self._listed_at.get(child.public_id, 0) + BEAT_SECONDS:
                self._listed_at[child.public_id] = time.monotonic()
                pid = child.warm_parent.process.pid
                self._write(child.public_id, partial(_list_as_loading, child.public_id, child, pid))
        else:
            self._listed_at.pop(child.public_id, None)
            child.start()

    def _tick(self) -> None:
        time.sleep(SHORTEST_TICK_SECONDS)  # a dying child's socket closes a moment before it has an exit status
        select.select([child for child in self._children if child.is_running], [], [], TICK_SECONDS)
        notify_alive()
        for child in self._children:
            if child.is_running and (status := child.poll()) is not None:
                ended_id, cause = child.public_id, child.describe_exit()
                delay = child.schedule_restart()
                if status == HANDOVER_EXIT:
                    continue
                self._write(ended_id, partial(_release, ended_id, cause))
                if self._stopping or self._stop.asked:
                    continue
                if status == EXPLAINED_EXIT and not (child.was_ever_ready or child.fails_alone):
                    raise SystemExit(1)  # the child has printed why it cannot start, and trying again would not help
                if delay == math.inf:
                    log.warning("%s %s; going on without it", child.title, cause)
                else:
                    log.warning("%s %s; starting another %s", child.title, cause, f"in {delay:g} s" if delay else "now")

    def _write(self, public_id: str, write: Callable[[], None]) -> None:
        """It runs on a thread, because the database may be down, or locked by a child. Each row's writes keep order."""
        self._writes = {name: thread for name, thread in self._writes.items() if thread.is_alive()}
        earlier = self._writes.get(public_id)

        def run() -> None:
            if earlier:
                earlier.join()
            with database.tolerating("Recording a process's state"):
                database.retry_until_available(write)
            connection.close()

        self._writes[public_id] = threading.Thread(target=run, daemon=True)
        self._writes[public_id].start()


def _release(public_id: str, cause: str | None) -> None:
    """Records that a process has ended and frees its requests, without waiting for its heartbeat to expire."""
    housekeeping.release(Process.objects.filter(public_id=public_id, stopped_at=None), cause)


@transaction.atomic
def _list_as_loading(public_id: str, engine: Engine, pid: int) -> None:
    """Beats for an engine whose libraries are being imported, so that calls to its model wait for it in the queue."""
    fields = {"kind": Process.Kind.ENGINE, "state": Process.State.LOADING, "host": socket.gethostname(), "pid": pid}
    fields |= {"model": engine.model, "aliases": engine.aliases}
    Process.objects.update_or_create({"beat_at": Now()}, fields, public_id=public_id)
