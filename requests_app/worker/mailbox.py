import threading
from dataclasses import dataclass, field

from inference.interface.errors import SequenceError, StepError
from inference.interface.fairness import Capacity
from inference.interface.output import Output
from requests_app.worker.job import Job

STEPS_AHEAD = 100  # how far the model may run ahead of a worker that cannot write

Failure = SequenceError | StepError


@dataclass(frozen=True)
class Load:
    sequences: int = 0
    kv_tokens_used: int = 0
    is_able: bool = True


@dataclass
class Orders:
    start: list[Job] = field(default_factory=list)
    drop: list[Job] = field(default_factory=list)


@dataclass
class Results:
    outputs: list[Output] = field(default_factory=list)  # each one's key is (job, choice index)
    failures: dict[Job, Failure] = field(default_factory=dict)
    steps: int = 0

    @property
    def is_urgent(self) -> bool:
        return bool(self.failures) or any(output.position == 0 or output.finish_reason for output in self.outputs)


class EngineMailbox:
    """All that the model loop and the worker share. The worker never waits for the loop."""

    def __init__(self) -> None:
        self.room: Capacity | None = None  # None while the model loads
        self.load = Load()
        self.turns = 0  # of the model loop
        self.stopping = False
        self.worker_wake = threading.Event()
        self.worker_is_due = False  # it will come by itself soon, and waking it would take a core from the model
        self._ordered = threading.Condition()
        self._orders = Orders()
        self._results = Results()

    def stop(self) -> None:
        with self._ordered:
            self.stopping = True
            self._ordered.notify()

    # The worker's side.

    def start(self, job: Job) -> None:
        request = job.claim.request
        with self._ordered:
            tokens = request.prompt_tokens + request.completion_tokens
            self.room = self.room and self.room.after(request.priority, len(job.claim.choices), tokens, request.user_id)
            self._orders.start.append(job)
            self._ordered.notify()

    def drop(self, job: Job) -> None:
        with self._ordered:
            self._orders.drop.append(job)
            self._ordered.notify()

    def take_results(self) -> Results:
        with self._ordered:
            results, self._results = self._results, Results()
        return results

    # The model loop's side.

    @property
    def is_backed_up(self) -> bool:
        return self._results.steps >= STEPS_AHEAD

    def take_orders(self, wait: bool) -> Orders:
        self.turns += 1
        with self._ordered:
            if wait:
                # It wakes now and then to show that it moves, and since only this thread runs signal handlers.
                self._ordered.wait_for(lambda: self._orders.start or self._orders.drop or self.stopping, 0.5)
            orders, self._orders = self._orders, Orders()
        return orders

    def report(self, results: Results, room: Capacity, load: Load) -> None:
        with self._ordered:
            self._results.outputs += results.outputs
            self._results.steps += results.steps
            self._results.failures |= results.failures
            self.load = load
            if not self._orders.start:  # otherwise the loop's figures leave out jobs that are on their way to it
                self.room = room
        if not self.worker_is_due or results.is_urgent or self._results.steps > STEPS_AHEAD // 2:
            self.worker_wake.set()
