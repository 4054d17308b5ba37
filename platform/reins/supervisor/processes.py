"""Keeps the child processes of `reins serve` running, and lets none of them outlive it."""

import logging
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from django.db import connection, transaction
from django.db.models.functions import Now

from reins.supervisor.children import Child, Engine, WarmParent
from requests_app.core import database
from requests_app.core.supervision import HANDOVER_EXIT, Shutdown, notify_alive
from requests_app.lifecycle import housekeeping
from requests_app.lifecycle.heartbeat import BEAT_SECONDS
from requests_app.management.base import EXPLAINED_EXIT
from requests_app.models import Process

T = TypeVar("T")

TICK_SECONDS, SHORTEST_TICK_SECONDS = 0.05, 0.003
RELEASE_SECONDS = 5

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, listener: socket.socket, webs: Sequence[Child], engines: Sequence[Engine]) -> None:
        self._listener, self._webs = listener, webs
        self._engines: list[Engine] = []
        self._warm_parents: set[WarmParent] = set()
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._writes: dict[str, threading.Thread] = {}  # the last write to each process's row, by its id
        self._listed_at: dict[str, float] = {}
        self._held_ids: set[str] = set()  # of the held engines for which it has begun to beat
        self._stopping = False
        self.add(engines)

    @property
    def engines(self) -> Sequence[Engine]:
        return self._engines

    @property
    def is_stopping(self) -> bool:
        return self._stopping or self._stop.asked

    @property
    def _children(self) -> list[Child]:
        return [*self._warm_parents, *self._webs, *self._engines]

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
            cause = "has stopped" if engine.fails_alone and not engine.is_held else None
            self._write(engine.public_id, partial(_release, engine.public_id, cause))
        deadline = time.monotonic() + RELEASE_SECONDS
        for write in self._writes.values():
            write.join(max(0, deadline - time.monotonic()))

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Starts and restarts the children, until the condition is true or a signal arrives."""
        while not self._stop.asked and not until():
            while not self._calls.empty():
                function, result = self._calls.get()
                try:
                    result.set_result(function())
                except Exception as error:
                    result.set_exception(error)
            for child in self._children:
                if not child.is_running and time.monotonic() >= child.start_at:
                    self._start(child)
            self._tick()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Has `run` call it. Another thread changes the children only in this way. It is never called after a stop."""
        self._calls.put((function, result := Future[T]()))
        return result

    def add(self, engines: Sequence[Engine]) -> None:
        self._engines += engines
        self._warm_parents |= {each.warm_parent for each in engines if each.warm_parent}

    def hold(self, engines: Sequence[Engine]) -> None:
        """Drains the engines. Their rows stay alive, so that their requests wait until they are resumed or removed."""
        for engine in engines:
            engine.is_held, engine.start_at = True, 0
            engine.end_standby()
            if engine.is_running:
                engine.stop(drain=True)

    def is_listed_as_held(self, engine: Engine) -> bool:
        """Whether its process has ended, and its row says so."""
        return not (engine.is_running or self._is_writing(engine)) and engine.public_id in self._held_ids

    def resume(self, engines: Sequence[Engine]) -> None:
        for engine in engines:
            engine.is_held = False
            self._held_ids.discard(engine.public_id)

    def remove(self, engines: Sequence[Engine]) -> list[threading.Thread]:
        """Forgets held engines whose processes have ended. Returns the writes to their rows that may still run."""
        self.resume(engines)
        self._engines = [each for each in self._engines if each not in engines]
        return [self._writes[each.public_id] for each in engines if each.public_id in self._writes]

    def _is_writing(self, child: Child) -> bool:
        return child.public_id in self._writes and self._writes[child.public_id].is_alive()

    def _start(self, child: Child) -> None:
        if self._is_writing(child):
            return  # the child is to take that row over, and a late write would undo its own
        if isinstance(child, Engine) and child.is_held:
            # It has no model in memory, so it has no adapters, and no load waits for it.
            empty = dict.fromkeys(["stopped_at", "unable_since", "error", "loras", "outcomes"])
            if self._beat_for(child, os.getpid(), state=Process.State.STOPPING, **empty):
                self._held_ids.add(child.public_id)
        elif isinstance(child, Engine) and child.warm_parent and child.warm_parent.is_importing:
            self._beat_for(child, child.warm_parent.process.pid)
        else:
            self._listed_at.pop(child.public_id, None)
            child.start()

    def _beat_for(self, engine: Engine, pid: int, **fields: Any) -> bool:
        """Beats for an engine that has no process, so that calls to its model wait. Returns whether a beat was due."""
        if is_due := time.monotonic() > self._listed_at.get(engine.public_id, 0) + BEAT_SECONDS:
            self._listed_at[engine.public_id] = time.monotonic()
            self._write(engine.public_id, partial(update_row, engine.public_id, engine, pid, beat_at=Now(), **fields))
        return is_due

    def _tick(self) -> None:
        time.sleep(SHORTEST_TICK_SECONDS)  # a dying child's socket closes a moment before it has an exit status
        select.select([child for child in self._children if child.is_running], [], [], TICK_SECONDS)
        notify_alive()
        for child in self._children:
            if child.is_running and (status := child.poll()) is not None:
                ended_id, cause, was_ready = child.public_id, child.describe_exit(), child.is_ready
                delay, is_held = child.schedule_restart(), isinstance(child, Engine) and child.is_held
                if status == HANDOVER_EXIT:
                    continue
                self._write(ended_id, partial(_release, ended_id, None if is_held and not was_ready else cause))
                if self.is_stopping or is_held:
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
def update_row(public_id: str, engine: Engine, pid: int, **fields: Any) -> None:
    """An engine that has no row yet gets one, as loading, with `pid` in place of its own."""
    new = {"kind": Process.Kind.ENGINE, "state": Process.State.LOADING, "host": socket.gethostname(), "pid": pid}
    new |= {"model": engine.model, **engine.names, **fields}
    Process.objects.update_or_create(fields, new, public_id=public_id)
