"""The worker's end of the way to the model loop."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from inference.interface.backend import EngineRequest
from inference.interface.control import DesiredState, Reached
from inference.interface.fairness import Capacity, Owner
from inference.interface.output import EngineFailure, EngineOutput, StepResult
from inference.text.logprobs import write_logprobs
from requests_app.reporting.counts import observation
from requests_app.worker.messages import STEPS_AHEAD, Commands, EngineStats, Report


@dataclass(slots=True)
class _Submitted:
    """A request that the engine still has."""

    unfinished: int  # of its choices
    output_at: dict[int, float] = field(default_factory=dict)  # by choice
    versions: dict[int, str] = field(default_factory=dict)  # of each choice's last token


class EngineMailbox:
    """All that the worker shares with the model loop, or with the threads that talk to its process.

    The worker never waits for the loop.
    """

    def __init__(self) -> None:
        self.capacity: Capacity | None = None  # None while the model loads
        self.stats = EngineStats()
        self.reports = 0  # of the model loop, for the watchdog
        self.reached: Reached | None = None
        self.stopping = False
        self.worker_wake = threading.Event()
        self.interrupt_step: Callable[[], None] = lambda: None
        self._changed = threading.Condition(threading.Lock())
        self._adds: list[EngineRequest] = []
        self._drops: list[str] = []
        self._desired: DesiredState | None = None
        self._has_commands = False
        self._submitted: dict[str, _Submitted] = {}
        # The arguments of `Capacity.after` for each request that the loop had not received by its last report.
        self._on_their_way: deque[tuple[int, int, int, Owner]] = deque()
        self._received_adds = self._reported_steps = self._taken_steps = 0
        self._pending: dict[str, dict[int, EngineOutput]] = {}  # by key and choice
        self._failures: list[EngineFailure] = []
        self._urgent: set[str] = set()
        self._spellings: dict[int, str] = {}
        self._gaps: Counter[str] = Counter()

    # The worker calls these.

    @property
    def has_output(self) -> bool:
        return bool(self._pending or self._failures)

    @property
    def has_urgent(self) -> bool:
        """Whether a failure is pending, or output that must not wait, or the model would soon have to pause."""
        return bool(self._urgent or self._failures) or self._is_far_behind

    def submit(self, requests: list[tuple[EngineRequest, int]]) -> None:
        """Each request comes with the number of tokens that it needs to start."""
        if not requests:
            return
        with self._changed:
            for request, tokens in requests:
                self._on_their_way.append(load := (request.priority, len(request.choices), tokens, request.owner))
                self.capacity = self.capacity and self.capacity.after(*load)
                self._adds.append(request)
                self._submitted[request.key] = _Submitted(len(request.choices))
            self._command()
        self.interrupt_step()

    def drop(self, keys: Iterable[str]) -> None:
        """No more output of these requests follows. The loop hears only of those that it has not finished."""
        with self._changed:
            unfinished = []
            for key in keys:
                self._pending.pop(key, None)
                self._urgent.discard(key)
                if self._submitted.pop(key, None):
                    unfinished.append(key)
            if not unfinished:
                return
            self._drops += unfinished
            self._command()
        self.interrupt_step()

    def want(self, desired: DesiredState) -> None:
        with self._changed:
            self._desired = desired
            self._command()

    def stop(self) -> None:
        with self._changed:
            self.stopping = True
            self._changed.notify()

    def take_results(self, everything: bool) -> StepResult:
        """One output for each choice that has any. Without `everything`, it takes only the urgent requests."""
        with self._changed:
            keys = [key for key in self._pending if everything or key in self._urgent or self._is_far_behind]
            outputs = [output for key in keys for output in self._pending.pop(key).values()]
            failures, self._failures, self._urgent = self._failures, [], set()
            # Telling the loop of every step would only cost it time.
            if not self._pending and self._reported_steps - self._taken_steps > STEPS_AHEAD // 8:
                self._taken_steps = self._reported_steps
                self._command()
        return StepResult(outputs, failures)

    def take_gaps(self) -> Counter[str]:
        """A histogram of the times between two tokens of a choice, since the last call."""
        with self._changed:
            gaps, self._gaps = self._gaps, Counter()
        return gaps

    # The model loop calls these, or else the threads that talk to its process do.

    def take_commands(self, seconds: float | None) -> Commands | None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_commands or self.stopping, seconds)
            if not self._has_commands:
                return None
            commands = Commands(self._adds, self._drops, self._taken_steps, self._desired)
            self._adds, self._drops, self._desired, self._has_commands = [], [], None, False
        return commands

    def report(self, report: Report) -> None:
        (outputs, failures), capacity = report.result, report.capacity
        self._spellings |= report.spellings or {}
        for output in outputs:
            write_logprobs(output, self._spellings.__getitem__)
        with self._changed:
            had_output, before = self.has_output, self.capacity
            for output in outputs:
                self._keep(output, was_held=report.spellings is not None)
            for failure in failures:
                if self._submitted.pop(failure.key, None):
                    self._failures.append(failure)
                    self._urgent.add(failure.key)
            for seconds, count in report.gaps or ():
                self._count_gaps(seconds, count)
            for _ in range(report.adds - self._received_adds):
                self._on_their_way.popleft()
            for load in self._on_their_way:
                capacity = capacity.after(*load)
            self.capacity, self.stats, self.reports = capacity, report.stats, self.reports + 1
            self._received_adds, self._reported_steps = report.adds, report.steps
            self.reached = report.reached or self.reached
        if (
            report.reached
            or self.has_urgent
            or (self.has_output and not had_output)
            or before is None
            or _opens(before, capacity)
        ):
            self.worker_wake.set()

    @property
    def _is_far_behind(self) -> bool:
        return self._reported_steps - self._taken_steps >= STEPS_AHEAD // 2

    def _command(self) -> None:
        self._has_commands = True
        self._changed.notify()

    def _keep(self, output: EngineOutput, was_held: bool) -> None:
        if not (submitted := self._submitted.get(output.key)):
            return
        if self.reached and (version := self.reached.version) and version != submitted.versions.get(output.index):
            _mark_version(output, version, submitted)
        if was_held or output.finish_reason or output.index not in submitted.output_at:
            self._urgent.add(output.key)
        if not was_held:
            if output.index in submitted.output_at:
                self._count_gaps(output.at - submitted.output_at[output.index], 1)
            submitted.output_at[output.index] = output.at
        if output.finish_reason:
            submitted.unfinished -= 1
            if not submitted.unfinished:
                del self._submitted[output.key]
        if (earlier := self._pending.setdefault(output.key, {}).setdefault(output.index, output)) is not output:
            earlier.extend(output)

    def _count_gaps(self, seconds: float, count: int) -> None:
        for part, value in observation(seconds).items():
            self._gaps[part] += value * count  # type: ignore[assignment]


def _mark_version(output: EngineOutput, version: str, submitted: _Submitted) -> None:
    if tokens := [at for at, piece in enumerate(output.tokens) if isinstance(piece, int)]:
        start = [version, output.token_count - len(tokens)]
        output.marks[tokens[0]], output.has_versions = (output.marks[tokens[0]] or {}) | {"version": start}, True
        submitted.versions[output.index] = version


def _opens(before: Capacity, after: Capacity) -> bool:
    """Whether the engine may now take a request that it would not take before."""
    return (
        after.sequences > before.sequences
        or after.spare > before.spare
        or after.cache_tokens > before.cache_tokens
        or after.step_tokens > 0 >= before.step_tokens
        or after.refused != before.refused
    )
