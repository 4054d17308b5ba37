"""Puts an engine process together: its threads, and what happens when one of them stops."""

import asyncio
import gc
import logging
import os
import sys
import threading
import time
import traceback

from django.conf import settings
from django.db import connection

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from requests_app.core import database, supervision
from requests_app.core.errors import first_line
from requests_app.core.supervision import HANDOVER_EXIT, Assignment, Shutdown, SilenceTimer
from requests_app.lifecycle.bodies import ANY_VOCABULARY
from requests_app.operations import pauses
from requests_app.worker.cores import CoreTurns
from requests_app.worker.model_loop import EngineMailbox, ModelLoop
from requests_app.worker.publishing import publish
from requests_app.worker.residency import Residency
from requests_app.worker.worker import Worker

# The model fills every core, so an abort or a flush should come before it. But a higher niceness would starve it:
# beside a busy program, it gets 39% of a core at 2, and 10% at 10.
MODEL_NICENESS = 2

log = logging.getLogger(__name__)


class EngineProcess:
    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._shutdown = Shutdown().supervised()
        self._mailbox = EngineMailbox()
        self._assignment = Assignment.of_this_process()
        self._worker = Worker(self._mailbox, options.name, self._shutdown, self._assignment)
        self._loss: str | None = None  # what went wrong, as in "hung in one step for 60 s"
        self._crashed = False

    def run(self) -> None:
        """Serves until asked to stop, then ends the process. Raises ModelError if the model cannot be loaded."""
        worker = threading.Thread(target=self._run_worker, name="worker")
        worker.start()
        threading.Thread(target=asyncio.run, args=[self._worker.listen()], name="listener", daemon=True).start()
        if not self._assignment:  # otherwise the web process beside it does that, for all of the engines
            threading.Thread(target=self._worker.keep_house, name="housekeeper", daemon=True).start()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        if sys.platform == "linux":  # on Linux it applies only to this thread, and to those that it starts
            os.nice(MODEL_NICENESS)
        try:
            if self._worker.residency:
                self._run_assigned(self._worker.residency)
            else:
                self._load().run()
        except BaseException as error:
            self._crashed = True
            self._stop_as_lost(f"crashed: {first_line(error)}")
            raise
        finally:
            worker.join()

    def _run_assigned(self, residency: Residency) -> None:
        """It ends by handing over if the model cannot be loaded, or is not wanted yet."""
        residency.wait_after_failure()
        try:
            if residency.must_describe:
                from inference.local.loading import describe_local

                model = describe_local(self._options)
                database.retry_until_available(lambda: publish(self._worker.row, self._options, model))
                residency.hand_over()
            else:
                residency.wait_for_demand()
                self._load().run()
        except ModelError as error:
            log.error("%s", error)
            residency.hand_over(str(error))
        self._mailbox.worker_wake.set()

    def _load(self) -> ModelLoop:
        log.info("Loading %s", self._options.model)
        gc.disable()  # collecting while a million objects are being imported would add seconds to a restart
        # Imported here, since torch takes seconds, and the heartbeat should not wait.
        if self._options.forwards:
            from inference.upstream.chat.loading import load_chat_upstream as load
        elif self._options.upstream:
            from inference.upstream.loading import load_upstream as load
        else:
            from inference.local.loading import load_local as load

        loaded = load(self._options)
        engine, cache = loaded.engine, loaded.engine.cache_tokens_total
        revision = database.retry_until_available(lambda: publish(self._worker.row, self._options, loaded.description))
        database.retry_until_available(lambda: pauses.inherit(self._worker.row, loaded.device))
        connection.close()
        gc.collect()
        gc.enable()
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        log.info("Engine ready on %s: %s", loaded.device, loaded.details)
        vocabulary = ANY_VOCABULARY if self._options.upstream else engine.card.vocabulary_size  # an upstream checks ids
        self._worker.mark_ready(
            revision, vocabulary, device=loaded.device, details=loaded.details, kv_tokens_total=cache
        )
        takes_turns = self._assignment and self._assignment.takes_turns and loaded.device == "cpu"
        return ModelLoop(engine, self._mailbox, CoreTurns(settings.REINS_DATA_DIR) if takes_turns else None)

    def _run_worker(self) -> None:
        try:
            self._worker.run()
            database.retry_until_available(lambda: self._worker.leave(self._loss))
        except BaseException:
            log.exception("The engine can no longer keep the record, so it stops")
            os._exit(1)
        if self._worker.residency and self._worker.residency.is_handing_over:
            os._exit(HANDOVER_EXIT)
        if not self._crashed:
            os._exit(1 if self._loss else 0)  # only this ends a main thread that downloads, compiles or hangs

    def _watch(self) -> None:
        """Tells the supervisor that the process is alive, and stops the process if its model loop hangs."""
        silence, iterations = SilenceTimer(), 0
        while not silence.exceeds(settings.REINS_STALL_SECONDS):
            supervision.notify_alive(ready=iterations > 0)
            time.sleep(supervision.NOTIFY_SECONDS)
            if iterations != self._mailbox.iterations or not iterations:
                iterations = self._mailbox.iterations
                silence.end()
        stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
        log.error("The model loop has hung, so the engine stops. It is at:\n%s", "".join(stack[-8:]).rstrip())
        self._stop_as_lost(f"hung in one step for {settings.REINS_STALL_SECONDS:g} s")

    def _stop_as_lost(self, loss: str) -> None:
        self._loss = loss
        self._shutdown.ask(0)
