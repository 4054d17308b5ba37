"""Puts an engine process together: its threads, its model process, and what happens when one of them stops."""

import asyncio
import gc
import logging
import os
import resource
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from django.conf import settings
from django.db import Error, connection, connections

from inference.interface.backend import Description
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from requests_app.core import database, supervision
from requests_app.core.errors import first_line
from requests_app.core.supervision import HANDOVER_EXIT, Assignment, Shutdown, SilenceTimer
from requests_app.lifecycle import housekeeping
from requests_app.lifecycle.adapters import apply_flags
from requests_app.lifecycle.bodies import ANY_VOCABULARY
from requests_app.models import ModelRevision, Process
from requests_app.operations import pauses
from requests_app.worker import copies, loading
from requests_app.worker.mailbox import EngineMailbox
from requests_app.worker.model_loop import ModelLoop
from requests_app.worker.model_process import ModelLostError, ModelProcess, stack_of_main_thread
from requests_app.worker.publishing import publish
from requests_app.worker.residency import Residency
from requests_app.worker.worker import Worker

log = logging.getLogger(__name__)


class EngineProcess:
    """A local model has a process of its own. An upstream's backend computes nothing, so the main thread steps it."""

    def __init__(self, options: EngineOptions, aliases: list[str], fallbacks: list[str]) -> None:
        """An engine of a config file has its aliases and fallbacks in its assignment, and not from its flags."""
        self._options = options
        self._assignment = Assignment.of_this_process()
        flagged = supervision.model_names(aliases, fallbacks) if aliases or fallbacks else {}
        names = self._assignment.names if self._assignment else flagged
        self._mailbox = EngineMailbox()
        connections.close_all()
        locks = settings.REINS_DATA_DIR if supervision.is_supervised() else None
        self._model = None if options.upstream else ModelProcess(options, locks)
        try:
            self._shutdown = Shutdown().supervised()
            self._worker = Worker(self._mailbox, options.name, self._shutdown, self._assignment, **names)
        except BaseException:
            self._end_model()
            raise
        self._loss: str | None = None  # what went wrong, as in "hung in one step for 60 s"
        self._killed_by: int | None = None  # the signal that ended the model process
        self._crashed = False

    @property
    def state(self) -> str:
        if self._shutdown.asked:
            return Process.State.STOPPING
        return Process.State.READY if self._worker.is_listed_as_loaded else Process.State.LOADING

    def run(self) -> None:
        """Serves until asked to stop, then ends the process. Raises ModelError if the model cannot be loaded."""
        worker = threading.Thread(target=self._run_worker, name="worker")
        worker.start()
        threading.Thread(target=asyncio.run, args=[self._worker.listen()], name="listener", daemon=True).start()
        if not self._assignment:  # otherwise the web process beside it does that, for all of the engines
            threading.Thread(target=self._worker.keep_house, name="housekeeper", daemon=True).start()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        try:
            if self._worker.residency:
                self._run_assigned(self._worker.residency)
            else:
                self._serve()
        except ModelLostError as error:
            if not self._mailbox.stopping:  # otherwise this process has ended it
                log.error("The model process %s, so the engine stops", error)
                self._killed_by = error.killed_by
                self._stop_as_lost(str(error))
        except BaseException as error:
            self._crashed = True
            if isinstance(error, ModelError) and supervision.is_restart():
                with suppress(Error):
                    housekeeping.fail_for_failed_restarts(self._worker.row, str(error))
            self._stop_as_lost(f"crashed: {first_line(error)}")
            raise
        finally:
            worker.join()

    def _run_assigned(self, residency: Residency) -> None:
        """Runs a config file's engine. It hands over to a new process if the model fails to load, or is not wanted."""
        residency.wait_after_failure()
        try:
            if residency.must_describe:
                adapters = copies.copy_flagged(self._worker.row, self._options.loras)
                self._publish(self._model.describe() if self._model else loading.describe(self._options), adapters)
                residency.hand_over()
            else:
                residency.wait_for_demand()
                self._serve()
        except ModelError as error:
            log.error("%s", error)
            residency.hand_over(str(error))
        self._mailbox.worker_wake.set()

    def _serve(self) -> None:
        log.info("Loading %s", self._options.model)
        if self._model:
            adapters = copies.copy_flagged(self._worker.row, self._options.loras)
            self._mark_ready(self._model.load(adapters), adapters)
            self._model.relay(self._mailbox)
        else:
            engine, ready = loading.load(self._options, {})
            self._mark_ready(ready, {})
            self._mailbox.interrupt_step = engine.interrupt
            ModelLoop(engine, self._mailbox).run()

    def _publish(self, model: Description, adapters: dict[str, Path]) -> ModelRevision:
        row, fingerprints = self._worker.row, {name: folder.name for name, folder in adapters.items()}
        database.retry_until_available(lambda: apply_flags(row, dict(self._options.loras), fingerprints))
        return database.retry_until_available(lambda: publish(row, self._options, model))

    def _mark_ready(self, ready: loading.Ready, adapters: dict[str, Path]) -> None:
        model, row = ready.description, self._worker.row
        revision = self._publish(model, adapters)
        database.retry_until_available(lambda: pauses.inherit(row, ready.device))
        connection.close()
        gc.freeze()  # a full collection over all that has been imported would stall every stream
        log.info("Engine ready on %s: %s", ready.device, ready.details)
        vocabulary = ANY_VOCABULARY if self._options.upstream else model.card.vocabulary_size  # an upstream checks ids
        if ready.is_controlled:
            self._worker.controller.start()
        self._worker.mark_ready(
            revision, vocabulary, device=ready.device, details=ready.details, kv_tokens_total=ready.cache_tokens
        )
        supervision.notify_alive()

    def _run_worker(self) -> None:
        try:
            self._worker.run()
            database.retry_until_available(lambda: self._worker.leave(self._loss))
        except BaseException:
            log.exception("The engine can no longer keep the record, so it stops")
            self._exit(1)
        if self._worker.residency and self._worker.residency.is_handing_over:
            self._exit(HANDOVER_EXIT)
        if not self._crashed:
            self._exit(1 if self._loss else 0)
        self._end_model()

    def _exit(self, status: int) -> NoReturn:
        """Ends the process, whatever its main thread waits for."""
        self._end_model()
        if self._killed_by:  # Whoever started the engine learns how its model ended, as when memory ran out.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), self._killed_by)
        os._exit(status)

    def _end_model(self) -> None:
        self._mailbox.stop()
        if self._model:
            self._model.end()

    def _watch(self) -> None:
        """Tells the supervisor that the process is alive, and stops the process if its model loop hangs."""
        silence, reports = SilenceTimer(), 0
        while not silence.exceeds(settings.REINS_STALL_SECONDS):
            supervision.notify_alive(ready=reports > 0)
            time.sleep(supervision.NOTIFY_SECONDS)
            if reports != self._mailbox.reports or not reports:
                reports = self._mailbox.reports
                silence.end()
        stack = self._model.stack() if self._model else stack_of_main_thread()
        log.error("The model loop has hung, so the engine stops. It is at:\n%s", stack)
        self._stop_as_lost(f"hung in one step for {settings.REINS_STALL_SECONDS:g} s")

    def _stop_as_lost(self, loss: str) -> None:
        self._loss = self._loss or loss
        self._shutdown.ask(0)
        self._mailbox.worker_wake.set()
