"""The thread that steps the engine, and the mailbox through which it talks to the worker's thread."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from inference.interface.backend import EngineBackend, EngineRequest
from inference.interface.fairness import Capacity
from inference.interface.output import EngineFailure, EngineOutput, StepResult
from requests_app.reporting.counts import observation
from requests_app.worker.cores import CoreTurns

STEPS_AHEAD = 100  # how far the model may run ahead of a worker that cannot write
IDLE_SECONDS = 0.5  # an idle loop wakes this often, for the watchdog and because only it runs signal handlers


@dataclass(frozen=True)
class EngineStats:
    sequences: int = 0
    kv_tokens_used: int = 0
    is_healthy: bool = True


class EngineMailbox:
    """All that the model loop and the worker share. The worker never waits for the loop."""

    def __init__(self) -> None:
        self.capacity: Capacity | None = None  # None while the model loads
        self.stats = EngineStats()
        self.iterations = 0  # of the model loop, for the watchdog
        self.untaken_steps = 0  # the steps whose results the worker has yet to take
        self.stopping = False
        self.worker_wake = threading.Event()
        self.interrupt_step: Callable[[], None] = lambda: None
        self._changed = threading.Condition()
        self._adds: list[EngineRequest] = []
        self._aborts: list[str] = []
        self._pending: dict[str, dict[int, EngineOutput]] = {}  # by key and choice
        self._failures: list[EngineFailure] = []
        self._urgent: set[str] = set()
        self._output_at: dict[str, dict[int, float]] = {}
        self._gaps: Counter[str] = Counter()

    # The worker calls these.

    @property
    def has_output(self) -> bool:
        return bool(self._pending or self._failures)

    @property
    def has_urgent(self) -> bool:
        """Whether a first token, a last token or a failure is pending, or the model would soon have to pause."""
        return bool(self._urgent or self._failures) or self.untaken_steps > STEPS_AHEAD // 2

    def submit(self, requests: list[tuple[EngineRequest, int]]) -> None:
        """Each request comes with the number of tokens that it needs to start."""
        with self._changed:
            for request, tokens in requests:
                if self.capacity:
                    self.capacity = self.capacity.after(request.priority, len(request.choices), tokens, request.owner)
                self._adds.append(request)
                self._output_at[request.key] = {}
            self._changed.notify()
        self.interrupt_step()

    def drop(self, keys: Iterable[str]) -> None:
        with self._changed:
            for key in keys:
                self._aborts.append(key)
                self._output_at.pop(key, None)
                self._pending.pop(key, None)
                self._urgent.discard(key)
            self._changed.notify()
        self.interrupt_step()

    def stop(self) -> None:
        with self._changed:
            self.stopping = True
            self._changed.notify()

    def take_results(self, everything: bool) -> StepResult:
        """One output for each choice that has any. Without `everything`, it takes only the urgent requests."""
        with self._changed:
            everything |= self.untaken_steps > STEPS_AHEAD // 2
            keys = [key for key in self._pending if everything or key in self._urgent]
            outputs = [output for key in keys for output in self._pending.pop(key).values()]
            failures, self._failures, self._urgent = self._failures, [], set()
            if not self._pending:
                self.untaken_steps = 0
                self._changed.notify()
        return StepResult(outputs, failures)

    def take_gaps(self) -> Counter[str]:
        """A histogram of the times between two tokens of a choice, since the last call."""
        with self._changed:
            gaps, self._gaps = self._gaps, Counter()
        return gaps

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
            had_output = self.has_output
            for output in result.outputs:
                self._keep(output)
            self._failures += result.failures
            self._urgent.update(failure.key for failure in result.failures)
            self.untaken_steps += steps if self._pending else 0
            may_claim = self.capacity is None or capacity.refused != self.capacity.refused
            self.stats = stats
            if not self._adds:  # otherwise this capacity leaves out requests that are on their way to the engine
                self.capacity = capacity
        if may_claim or self.has_urgent or (self.has_output and not had_output):
            self.worker_wake.set()

    def _keep(self, output: EngineOutput) -> None:
        if (output_at := self._output_at.get(output.key)) is None:
            return
        if output.finish_reason or output.index not in output_at:
            self._urgent.add(output.key)
        if output.index in output_at:
            self._gaps.update(observation(output.at - output_at[output.index]))
        output_at[output.index] = output.at
        if (earlier := self._pending.setdefault(output.key, {}).setdefault(output.index, output)) is not output:
            earlier.extend(output)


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
