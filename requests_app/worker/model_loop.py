"""The thread that steps the engine, and the mailbox through which it talks to the worker's thread."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from inference.interface.backend import EngineBackend, EngineRequest
from inference.interface.fairness import Capacity
from inference.interface.output import StepResult
from requests_app.worker.cores import CoreTurns

STEPS_AHEAD = 100  # how far the model may run ahead of a worker that cannot write
IDLE_SECONDS = 0.5  # an idle loop wakes this often, for the watchdog and because only it runs signal handlers


@dataclass(frozen=True)
class EngineStats:
    sequences: int = 0
    kv_tokens_used: int = 0
    is_healthy: bool = True


def is_urgent(result: StepResult) -> bool:
    """A first token, a last token and a failure are committed at once."""
    return bool(result.failures) or any(output.position == 0 or output.finish_reason for output in result.outputs)


class EngineMailbox:
    """All that the model loop and the worker share. The worker never waits for the loop."""

    def __init__(self) -> None:
        self.capacity: Capacity | None = None  # None while the model loads
        self.stats = EngineStats()
        self.iterations = 0  # of the model loop, for the watchdog
        self.untaken_steps = 0  # the steps whose results the worker has yet to take
        self.stopping = False
        self.worker_wake = threading.Event()
        self.worker_is_due = False  # it will wake by itself soon, and waking it sooner would take a core from the model
        self.interrupt_step: Callable[[], None] = lambda: None
        self._changed = threading.Condition()
        self._adds: list[EngineRequest] = []
        self._aborts: list[str] = []
        self._results = StepResult([], [])

    # The worker calls these.

    def add(self, request: EngineRequest, tokens: int) -> None:
        with self._changed:
            if self.capacity:
                self.capacity = self.capacity.after(request.priority, len(request.choices), tokens, request.owner)
            self._adds.append(request)
            self._changed.notify()
        self.interrupt_step()

    def abort(self, key: str) -> None:
        with self._changed:
            self._aborts.append(key)
            self._changed.notify()
        self.interrupt_step()

    def stop(self) -> None:
        with self._changed:
            self.stopping = True
            self._changed.notify()

    def take_results(self) -> StepResult:
        with self._changed:
            if self.untaken_steps >= STEPS_AHEAD:
                self._changed.notify()
            results, self._results, self.untaken_steps = self._results, StepResult([], []), 0
        return results

    # The model loop calls these.

    def take_commands(self, wait: bool) -> tuple[list[EngineRequest], list[str]]:
        """The requests to add, and the keys to abort."""
        self.iterations += 1
        with self._changed:
            can_step = self.stats.sequences and self.untaken_steps < STEPS_AHEAD
            if wait and not (can_step or self._adds or self._aborts or self.stopping):
                self._changed.wait(IDLE_SECONDS)
            commands, self._adds, self._aborts = (self._adds, self._aborts), [], []
        return commands

    def report(self, result: StepResult, steps: int, capacity: Capacity, stats: EngineStats) -> None:
        with self._changed:
            self._results.outputs.extend(result.outputs)
            self._results.failures.extend(result.failures)
            self.untaken_steps += steps
            is_news = bool(result.outputs or result.failures) or (stats, capacity) != (self.stats, self.capacity)
            may_claim = self.capacity is None or capacity.refused != self.capacity.refused
            self.stats = stats
            if not self._adds:  # otherwise this capacity leaves out requests that are on their way to the engine
                self.capacity = capacity
        if (
            (is_news and not self.worker_is_due)
            or may_claim
            or is_urgent(result)
            or self.untaken_steps > STEPS_AHEAD // 2
        ):
            self.worker_wake.set()


class ModelLoop:
    """Steps the engine. It never touches the database, so a slow commit does not slow the model."""

    def __init__(self, engine: EngineBackend, mailbox: EngineMailbox, turns: CoreTurns | None = None) -> None:
        self._engine, self._turns = engine, turns
        mailbox.interrupt_step = engine.interrupt
        self._mailbox = mailbox
        self._is_healthy = True
        self._report(StepResult([], []))

    def run(self) -> None:
        while not self._mailbox.stopping:
            can_step = self._can_step()
            if self._turns and not can_step:
                self._turns.release()
            self.run_once(wait=not can_step)

    def run_once(self, wait: bool = False) -> None:
        adds, aborts = self._mailbox.take_commands(wait)
        if adds or aborts:
            failures = [failure for request in adds if (failure := self._engine.add(request))]
            for key in aborts:
                self._engine.abort(key)
            self._report(StepResult([], failures))
        if self._can_step():
            if self._turns:
                self._turns.take()
            self._report(self._engine.step(), steps=1)
        if self._engine.check_health() != self._is_healthy:
            self._is_healthy = not self._is_healthy
            self._report(StepResult([], []))

    def _can_step(self) -> bool:
        return len(self._engine) > 0 and self._mailbox.untaken_steps < STEPS_AHEAD

    def _report(self, result: StepResult, steps: int = 0) -> None:
        stats = EngineStats(len(self._engine), self._engine.cache_tokens_used, self._is_healthy)
        self._mailbox.report(result, steps, self._engine.capacity(), stats)
