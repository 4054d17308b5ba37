"""Steps an engine, between the commands that it takes and the reports that it makes."""

import time

from inference.interface.backend import EngineBackend
from inference.interface.control import Reached
from inference.interface.output import Gaps, StepResult
from inference.scheduler.backend import ScheduledBackend
from inference.scheduler.converging import Converger
from requests_app.worker.cores import CoreLock
from requests_app.worker.messages import STEPS_AHEAD, Channel, Commands, EngineStats, Report

HOLD_SECONDS = 0.05  # how long a token may wait to share a report and a commit, unless it is a first or a last one
IDLE_SECONDS = 0.5  # an idle loop reports this often, for the watchdog
CONVERGING_SECONDS = 0.005  # how often an idle loop looks whether files have been read


class ModelLoop:
    """Steps the engine. It never touches the database, so a slow commit does not slow the model."""

    def __init__(self, engine: EngineBackend, channel: Channel, cores: CoreLock | None = None) -> None:
        self._engine, self._channel, self._cores = engine, channel, cores
        self._holder = engine if isinstance(engine, ScheduledBackend) else None
        self._spellings = self._holder.hold_output() if self._holder is not None else None
        self._converger = Converger(self._holder, self._report_all, self._tick) if self._holder is not None else None
        self._reached: Reached | None = None
        self._reported_at = 0.0
        self._adds = self._steps = self._flushed_steps = self._taken_steps = 0
        self._flushed_at = 0.0
        self._has_backlog = False  # prompts fill the coming steps, so any step may make room for more
        self._report(StepResult([], []))

    def run(self) -> None:
        while not self._channel.stopping:
            can_step = self._can_step()
            if self._cores and not can_step:
                self._cores.release()
            is_converging = self._converger and self._converger.is_busy
            self.run_once(0 if can_step else CONVERGING_SECONDS if is_converging else IDLE_SECONDS)

    def run_once(self, wait_seconds: float = 0) -> None:
        while commands := self._channel.take_commands(wait_seconds):
            self._obey(commands)
            wait_seconds = 0
        if self._converger and self._converger.is_busy:
            self._converge(self._converger)
        if self._can_step():
            self._step()
        else:
            self._report(StepResult([], []))

    def _obey(self, commands: Commands) -> None:
        failures = [failure for request in commands.adds if (failure := self._engine.add(request))]
        for key in commands.drops:
            self._engine.abort(key)
        self._adds, self._taken_steps = self._adds + len(commands.adds), commands.taken_steps
        if commands.desired and self._converger:
            self._converger.want(commands.desired)
        if failures or commands.drops:
            self._report(StepResult([], failures))

    def _converge(self, converger: Converger) -> None:
        converger.advance()
        if (reached := converger.reached) != self._reached:
            self._reached = reached
            self._report(StepResult([], []), reached=reached)

    def _report_all(self, result: StepResult) -> None:
        self._flushed_steps = self._steps
        self._report(result)

    def _tick(self) -> None:
        if time.monotonic() > self._reported_at + IDLE_SECONDS:
            self._report(StepResult([], []))

    def _can_step(self) -> bool:
        if self._converger and not self._converger.can_step:
            return False
        return len(self._engine) > 0 and self._steps - self._taken_steps < STEPS_AHEAD

    def _step(self) -> None:
        if self._cores:
            self._cores.take()
        started_at = time.monotonic()
        result, gaps = self._engine.step(), None
        self._steps += 1
        if self._holder is None:
            self._flushed_steps = self._steps
        elif self._is_flush_due(started_at):
            self._flushed_steps, self._flushed_at = self._steps, time.monotonic()
            held, gaps = self._holder.flush()
            result.extend(held)
        if self._flushed_steps == self._steps or any(result) or self._has_backlog:
            self._report(result, gaps)

    def _is_flush_due(self, step_started_at: float) -> bool:
        """A flush is due after the step that ends nearest to its time, and before the loop would have to pause."""
        now = time.monotonic()
        return (
            now + (now - step_started_at) / 2 >= self._flushed_at + HOLD_SECONDS
            or self._steps - self._flushed_steps >= STEPS_AHEAD // 2
            or not self._can_step()
        )

    def _report(self, result: StepResult, gaps: Gaps | None = None, reached: Reached | None = None) -> None:
        engine = self._engine
        is_healthy = engine.check_health()
        capacity, stats = (
            engine.capacity(),
            EngineStats(len(engine), engine.cache_tokens_used, is_healthy, engine.fault),
        )
        spellings = self._spellings.new_in(result.outputs) if self._spellings else None
        self._has_backlog, self._reported_at = capacity.step_tokens <= 0, time.monotonic()
        self._channel.report(Report(result, capacity, stats, self._adds, self._flushed_steps, spellings, gaps, reached))
