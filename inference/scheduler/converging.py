"""Brings an engine to the state that operators want, between its steps. Files are read on a thread beside them."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from inference.interface.control import SLEEP, DesiredState, Reached, Tick, Version
from inference.interface.errors import cause_of
from inference.interface.output import StepResult
from inference.scheduler.backend import ScheduledBackend

log = logging.getLogger(__name__)


class Converger:
    def __init__(self, engine: ScheduledBackend, report: Callable[[StepResult], None], tick: Tick) -> None:
        """`report` takes the output that the engine has made before it stops."""
        self._engine, self._report, self._tick = engine, report, tick
        self.can_step, self.is_busy = True, False
        self._desired: DesiredState | None = None
        self._serial: int | None = None
        self._cache_resets: int | None = None
        self._loaded: Version | None = None
        self._is_asleep = False
        self._reader = ThreadPoolExecutor(2, "reading")
        self._reads: dict[str, Future[Any]] = {}
        self._outcomes = dict.fromkeys(engine.adapter_keys, "")

    @property
    def reached(self) -> Reached:
        return Reached(self._serial, self._loaded and self._loaded.name, dict(self._outcomes), self._is_asleep)

    def want(self, desired: DesiredState) -> None:
        self._desired, self.is_busy = desired, True
        wanted = {*desired.adapters, *(each.key for each in (desired.weights, desired.candidate) if each)}
        for key in self._engine.adapter_keys - wanted:
            self._engine.remove_adapter(key)
        self._reads = {key: read for key, read in self._reads.items() if key in wanted}
        self._outcomes = {key: outcome for key, outcome in self._outcomes.items() if key in wanted}

    def advance(self) -> None:
        """Call it between steps, for as long as `is_busy`."""
        desired = self._desired
        assert desired
        if desired.serial != self._serial:
            self._approach(desired)
        if desired.candidate:
            self._check(desired.candidate)
        for key, folder in () if self._is_asleep else desired.adapters.items():
            if key not in self._outcomes and (read := self._read(key, self._engine.read_adapter, folder)).done():
                self._try(key, lambda key=key, read=read: self._engine.add_adapter(key, read.result()))  # type: ignore[misc]
                del self._reads[key]
        is_reading = not (self._is_asleep and not desired.candidate) and self._reads.keys() - self._outcomes.keys()
        self.is_busy = desired.serial != self._serial or bool(is_reading)

    def _approach(self, desired: DesiredState) -> None:
        new = desired.weights if desired.weights != self._loaded else None
        must_clear = self._cache_resets not in (None, desired.cache_resets) or desired.sleep_level > 0
        if self.can_step and (desired.is_halted or new or must_clear):
            self.can_step = False
            self._report(self._engine.drain())
        if new and not self._check(new):
            return
        if must_clear:
            self._engine.clear_cache()
        self._cache_resets, weights = desired.cache_resets, self._engine.weights
        if desired.sleep_level and not self._is_asleep:
            self._is_asleep = self._try(SLEEP, lambda: weights.sleep(desired.sleep_level, desired.scratch, self._tick))
        elif self._is_asleep and not desired.sleep_level:
            self._is_asleep = not self._try(SLEEP, lambda: weights.wake(self._tick))
        if new and not (self._is_asleep or self._outcomes[new.key]):
            weights.load(self._reads.pop(new.key).result(), self._tick)  # A failure ends the process.
            self._loaded, new = new, None
            log.info("Loaded the weights of version %s", self._loaded.name)
        self._serial, self.can_step = desired.serial, not (desired.is_halted or self._is_asleep or new)

    def _check(self, version: Version) -> bool:
        """Returns whether its outcome is known."""
        if version.key not in self._outcomes:
            if not (read := self._read(version.key, self._engine.weights.check, version.folder)).done():
                return False
            self._try(version.key, read.result)
        return True

    def _read(self, key: str, read: Callable[[Any], Any], folder: Any) -> Future[Any]:
        if key not in self._reads:
            self._reads[key] = self._reader.submit(read, folder)
        return self._reads[key]

    def _try(self, key: str, work: Callable[[], Any]) -> bool:
        try:
            work()
        except Exception as error:
            self._outcomes[key] = cause_of(error)
        else:
            self._outcomes[key] = ""
        return not self._outcomes[key]
