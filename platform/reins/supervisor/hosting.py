"""What a script's host does once Django is set up: it keeps one engine running, and serves the script's calls."""

import asyncio
import gc
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from channels.layers import get_channel_layer
from django.conf import settings
from django.core.management import CommandError
from django.db import connection
from django.db.backends.signals import connection_created
from django.db.models import Q

from inference.interface.errors import ModelError
from reins.environment import data_folder_errors
from reins.supervisor import config
from reins.supervisor.children import Engine, WarmParent
from reins.supervisor.processes import Supervisor
from requests_app.admission import catalog
from requests_app.api import readmission
from requests_app.api.library.calls import ScriptCall
from requests_app.core import database, threads
from requests_app.core.supervision import Assignment
from requests_app.core.writer import writer
from requests_app.management import base
from requests_app.management.engine_flags import engine_arguments
from requests_app.models import Process
from requests_app.models.processes import SCRIPT_MARK
from requests_app.reporting import tracing
from requests_app.streaming.runtime import WebRuntime

Tell = Callable[[dict[str, Any]], None]

LOOK_SECONDS = 0.02  # for the engine to be ready
# The delay before a restart doubles with each failed start. A script gets an error once it is this long, where a server
# would go on trying.
LAST_DELAY_SECONDS = 3

log = logging.getLogger(__name__)


def run(flags: dict[str, Any], script: int, control: socket.socket, tell: Tell) -> None:
    """`script` is the id of the script's process. It raises a ValueError for a bad flag."""
    chosen = _read(flags)
    connection_created.connect(database.bound_session)
    log.info("Keeping records in %s", database.describe())
    get_channel_layer()  # it fails here, with a clear message, if the data folder cannot store its sockets
    tracing.start()
    if warm_parent := WarmParent().if_useful_to(chosen.options):
        warm_parent.start()  # it imports while this process migrates
    with data_folder_errors(f"lock a file in {settings.REINS_DATA_DIR}"):
        base.migrate(before_changes=_require_safe_to_migrate)
    gc.freeze()
    gc.set_threshold(50_000)  # A long list is millions of objects that are no garbage.
    asyncio.run(_Host(script, control, tell).run(chosen, warm_parent))


class _Host:
    def __init__(self, script: int, control: socket.socket, tell: Tell) -> None:
        self._script, self._control, self._tell = script, control, tell
        self._runtime = WebRuntime(loops=[readmission.run])
        self._calls: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def run(self, chosen: config.EngineConfig, warm_parent: WarmParent | None) -> None:
        loop = asyncio.get_running_loop()
        async with self._runtime.running():
            self._model = await asyncio.wrap_future(writer.submit(_reserve, chosen.options.name, self._runtime.row))
            catalog.restrict_to(self._model)
            arguments = engine_arguments(chosen.flags | {"served_model_name": self._model})
            self._engine = Engine(self._model, arguments, warm_parent)
            self._engine.has_standby = False  # It would take memory and time from every script, for a rare crash.
            loop.add_reader(self._control, self._accept)
            with Supervisor(self._control.dup(), [], [self._engine]) as supervisor:
                greeting = asyncio.create_task(self._greet())
                await asyncio.to_thread(self._supervise, supervisor)
                loop.remove_reader(self._control)
                for task in (tasks := [greeting, *self._calls]):
                    task.cancel()
                await asyncio.wait(tasks)
        if not self._engine.was_ever_ready:
            raise CommandError(await threads.reading.run(self._load_failure))

    def _supervise(self, supervisor: Supervisor) -> None:
        with suppress(SystemExit):  # The engine could not start, and its row says why.
            supervisor.run(until=self._is_over)

    def _is_over(self) -> bool:
        """A fork of the script keeps the socket open, so a script's end may show only as a new parent."""
        engine = self._engine
        has_failed = engine.start_at > (time.monotonic() + LAST_DELAY_SECONDS if engine.was_ever_ready else 0)
        return self._is_closed or has_failed or os.getppid() != self._script

    async def _greet(self) -> None:
        while not self._engine.is_ready:  # noqa: ASYNC110
            await asyncio.sleep(LOOK_SECONDS)
        try:
            model = await threads.admission.run(catalog.resolve, self._model)
            self._tell({"model": self._model, "defaults": model.card.defaults})
        except Exception:
            log.exception("The model's card cannot be read")
            self._is_closed = True

    def _accept(self) -> None:
        descriptors = []
        with suppress(ConnectionError):
            descriptors = socket.recv_fds(self._control, 1, 1)[1]
        if not descriptors:
            self._is_closed = True
            asyncio.get_running_loop().remove_reader(self._control)
            return
        call = ScriptCall(self._runtime.clients, base.shell_actor().name, self._model)
        self._calls.add(task := asyncio.create_task(call.serve(socket.socket(fileno=descriptors[0]))))
        task.add_done_callback(self._calls.discard)

    def _load_failure(self) -> str:
        engines = Process.objects.engines().filter(model=self._model, pk__gt=self._runtime.row.pk)
        loss = engines.order_by("pk").values_list("loss", flat=True).first() or "has stopped"
        return loss.removeprefix("crashed: ") if ": " in loss else f"The engine {loss} while it loaded the model."


def _read(flags: dict[str, Any]) -> config.EngineConfig:
    try:
        chosen = config.read_engine(flags, Path.cwd())
    except (config.ConfigError, ModelError) as error:
        raise ValueError(f"LLM(): {error}") from None
    if chosen.assignment != Assignment():
        raise ValueError("LLM(): aliases, fallbacks and loading on demand are only for the config file of a server.")
    if chosen.options.forwards:
        raise ValueError("LLM(): a chat upstream gives no tokens. Call it with its own client, or through a server.")
    return chosen


def _require_safe_to_migrate() -> None:
    """Nobody has asked a script to migrate, so it must harm neither another program nor a running server."""
    tables = connection.introspection.table_names()
    if Process._meta.db_table in tables:
        if Process.objects.living().exists():
            raise CommandError(
                f"An earlier release of Reins is using {database.describe()}. Upgrade it, or keep this script's "
                "records elsewhere, with REINS_DATA_DIR or DATABASE_URL."
            )
    elif database.is_postgresql() and any(not name.startswith(("auth_", "django_")) for name in tables):
        raise CommandError(
            f"The database {database.describe()} has another program's tables. To use the data folder instead, pass "
            'settings={"DATABASE_URL": ""}. To share that database, run `reins migrate` once.'
        )


def _reserve(model: str, host: Process) -> str:
    """Finds a name for the script's model that no other has now, and stores it in the host's row.

    Names are used again, so that reports have few of them. One whose engine was left paused would pass the pause on.
    """
    database.advisory_lock("reins scripts")
    in_use = Q(stopped_at=None) | Q(pause__isnull=False)
    taken = set(Process.objects.filter(in_use, model__startswith=model + SCRIPT_MARK).values_list("model", flat=True))
    name = next(name for number in count(1) if (name := f"{model}{SCRIPT_MARK}{number})") not in taken)
    Process.objects.filter(pk=host.pk).update(model=name)
    return name
