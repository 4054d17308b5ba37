"""Applies a changed config file to a running server: all of it, or none.

Outgoing engines drain before the incoming ones start, since memory may not hold both. They are held until those have
loaded, and their requests wait meanwhile. So if one fails to load, the earlier engines come back and continue them.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from django.db import DatabaseError, connection, transaction
from django.db.models.functions import Now

from reins import cli
from reins.supervisor import config
from reins.supervisor.children import AssignedEngine, WarmParent
from reins.supervisor.config import ConfigError, EngineConfig
from reins.supervisor.processes import Supervisor, update_row
from reins.supervisor.reload_plan import ReloadPlan
from reins.supervisor.reload_requests import ReloadListener, ReloadRequest
from requests_app.core import database
from requests_app.core.errors import first_line
from requests_app.lifecycle import housekeeping
from requests_app.models import Process
from requests_app.models.processes import ProcessQuerySet
from requests_app.operations import audit

T = TypeVar("T")
State = Process.State

LOOK_SECONDS = 0.1

log = logging.getLogger(__name__)


class StoppingError(Exception):
    """The server is stopping, and ends all of its engines itself."""


class TrialError(Exception):
    def __init__(self, message: str, model: str | None = None) -> None:
        super().__init__(message)
        self.model = model  # the one that has failed to load


class Reloader(threading.Thread):
    """Takes one request at a time. It waits for files and for the database, which the supervisor must never do."""

    def __init__(
        self, path: Path | None, listener: ReloadListener, supervisor: Supervisor, warm_parent: WarmParent
    ) -> None:
        super().__init__(name="reloader", daemon=True)
        self.is_busy = False
        self._path, self._listener, self._supervisor, self._warm_parent = path, listener, supervisor, warm_parent
        self._waiting: deque[ReloadRequest] = deque()

    def run(self) -> None:
        while True:
            if request := self._waiting.popleft() if self._waiting else self._listener.next(LOOK_SECONDS):
                self.is_busy = True
                request.end(self._answer(request), has_config=self._path is not None)
                self.is_busy = False
                connection.close()

    def _answer(self, request: ReloadRequest) -> str | None:
        """Returns the error, if there is one."""
        try:
            self._reload(request)
        except ConfigError as error:
            return f"Nothing was changed. {error}"
        except TrialError as error:
            return f"The reload was undone, and every model keeps its earlier settings. {error}"
        except StoppingError:
            return "The server is stopping. It reads the file when it next starts."
        except Exception as error:
            log.exception("A reload has crashed")
            return f"The reload has failed: {first_line(error)}"
        return None

    def _reload(self, request: ReloadRequest) -> None:
        wanted = self._read()
        plan = self._call(lambda: ReloadPlan(self._running(), wanted))
        try:
            database.now()  # Once an engine has been stopped, an outage is waited out instead.
        except DatabaseError as error:
            raise ConfigError(cli.database_failure(error)) from None
        request.tell(f"Reloading {self._path}")
        for warning in plan.warnings():
            request.tell(warning)
        incoming = {AssignedEngine(plan.on_trial(each), self._warm_parent): each for each in plan.incoming}
        self._drain(plan.outgoing, request)
        try:
            self._try(list(incoming), request)
        except StoppingError:
            raise
        except Exception as error:
            self._drain(list(incoming), request)
            failed = {"failed": error.model} if isinstance(error, TrialError) and error.model else {}
            self._commit(request, {"undone": True} | failed, list(incoming), plan.added, {})
            self._call(lambda: self._supervisor.resume(plan.outgoing))
            raise
        self._commit(request, plan.changes, plan.outgoing, plan.removed, plan.kept | incoming)
        for line in plan.summary():
            request.tell(line)
        faults = _rows(self._running()).filter(error__isnull=False).values_list("model", "error")
        for model, fault in database.retry_until_available(lambda: list(faults.all())):
            request.tell(f"{model} has a fault. {fault}")

    def _read(self) -> list[EngineConfig]:
        if self._path is None:
            raise ConfigError("This `reins serve` was started without --config, so it has no file to reload.")
        return config.read_when_written(self._path)

    def _drain(self, engines: Sequence[AssignedEngine], request: ReloadRequest) -> None:
        if engines:
            request.tell(f"Stopping {_names(engines)}")
            self._call(lambda: self._supervisor.hold(engines))
            while not self._call(lambda: all(map(self._supervisor.is_listed_as_held, engines))):
                pass  # each call waits for a tick

    def _try(self, engines: Sequence[AssignedEngine], request: ReloadRequest) -> None:
        """Starts the engines, and waits until all have loaded. It has no time limit, since a download has none."""
        if not engines:
            return
        request.tell(f"Starting {_names(engines)}")
        self._call(lambda: self._supervisor.add(engines))
        while not database.retry_until_available(lambda: self._have_loaded(engines)):
            if later := self._listener.next(LOOK_SECONDS):
                self._waiting.append(later)
                self._give_way_if_unwanted(engines)
                later.tell("Waiting for an earlier reload")

    def _have_loaded(self, engines: Sequence[AssignedEngine]) -> bool:
        rows = list(_rows(engines).only("model", "state", "error", "unable_since"))
        for engine, crash in self._call(lambda: [(each, each.last_crash) for each in engines]):
            if crash:
                raise TrialError(f"Cannot load {engine.model}: its engine {crash}.", engine.model)
        if failed := next((each for each in rows if each.state == State.FAILED), None):
            raise TrialError(failed.error or "", failed.model)
        # An engine whose upstream has gone down since it loaded is listed as loading.
        return sum(bool(row.state in (State.READY, State.UNLOADED) or row.unable_since) for row in rows) == len(engines)

    def _give_way_if_unwanted(self, engines: Sequence[AssignedEngine]) -> None:
        """Otherwise the reload that corrects a mistake would wait for the download of the wrong model."""
        with suppress(ConfigError):
            wanted = self._read()
            if unwanted := [each for each in engines if not any(map(each.config.runs_like, wanted))]:
                raise TrialError(f"A later reload has changed {_names(unwanted)} again.")

    def _commit(
        self,
        request: ReloadRequest,
        result: dict[str, Any],
        ended: Sequence[AssignedEngine],
        removed: Sequence[str],
        configs: dict[AssignedEngine, EngineConfig],
    ) -> None:
        """Web processes read the catalog from the engines' rows, so one transaction moves all names at once."""

        def change_children() -> list[threading.Thread]:
            for engine, new in configs.items():
                engine.reassign(new)
            return self._supervisor.remove(ended)

        @transaction.atomic
        def record() -> None:
            for engine in configs:
                update_row(engine.public_id, engine, os.getpid(), **engine.names)
            for engine in ended:
                state = State.REMOVED if engine.model in removed else State.REPLACED
                _rows([engine]).update(state=state, beat_at=Now(), stopped_at=Now(), loss=None)
            audit.record(request.actor, audit.Action.CONFIG_RELOAD, {"config": str(self._path)}, result)

        for write in self._call(change_children):
            write.join()
        database.retry_until_available(record)
        database.retry_until_available(lambda: housekeeping.fail_unservable({each.model for each in ended}))

    def _running(self) -> list[AssignedEngine]:
        return [each for each in self._supervisor.engines if isinstance(each, AssignedEngine)]

    def _call(self, function: Callable[[], T]) -> T:
        """Runs it on the supervisor's thread."""
        result = self._supervisor.submit(function)
        while not wait([result], LOOK_SECONDS).done:
            if self._supervisor.is_stopping:
                raise StoppingError
        return result.result()


def _rows(engines: Sequence[AssignedEngine]) -> ProcessQuerySet:
    return Process.objects.filter(public_id__in=[each.public_id for each in engines])


def _names(engines: Sequence[AssignedEngine]) -> str:
    return ", ".join(dict.fromkeys(each.model for each in engines))
