"""What the engines that forward have in common: they share a number of open calls fairly between users."""

import asyncio
import logging
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from typing import Generic

from inference.interface.fairness import Capacity, Owner, WaitingQueue, must_yield
from inference.interface.output import EngineFailure, EngineOutput, StepResult
from inference.upstream.backoff import Backoff, R
from inference.upstream.health import Health

STEP_SECONDS = 0.01  # a step waits this long for output, unless a choice starts or ends, or a command comes
START_SECONDS = 0.02  # how long a step may spend on preparing new calls, while the open ones wait
MAX_DELAYED = 256  # requests that wait out a delay. Any more count against the free places
UNBOUNDED = 2**62

log = logging.getLogger(__name__)


class RelayingEngine(ABC, Generic[R]):
    """Its event loop runs only inside its methods."""

    cache_tokens_used = cache_tokens_total = 0  # the cache is the upstream's

    def __init__(self, loop: asyncio.AbstractEventLoop, health: Health, max_sequences: int) -> None:
        self._loop, self._health, self._max_sequences = loop, health, max_sequences
        self._waiting: WaitingQueue[R] = WaitingQueue()
        self._calls: dict[R, asyncio.Task[None]] = {}
        self._backoff: Backoff[R] = Backoff()
        self._outputs: list[EngineOutput] = []
        self._waited: asyncio.Future[None] = loop.create_future()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._calls) + len(self._backoff)

    @property
    def fault(self) -> str | None:
        """What is wrong with the upstream, as a sentence for operators that quotes no request."""
        return self._health.problem and f"The upstream {self._health.problem}."

    def capacity(self) -> Capacity:
        if self._health.problem:
            return Capacity(0, 0, 0, idle=False)
        delayed = self._backoff.owners()
        free = self._max_sequences - len(self._calls) - len(self._waiting) - max(0, len(delayed) - MAX_DELAYED)
        owners = [relay.owner for relay in self._calls] + delayed
        return self._waiting.capacity(free, UNBOUNDED, UNBOUNDED, not len(self), owners)

    def abort(self, key: str) -> None:
        """Closes the request's calls, which is how the upstream learns of an abort."""
        self._take_waiting(key)
        self._close([relay for relay in self._calls if relay.key == key])
        self._backoff.discard(key)
        self._outputs = [output for output in self._outputs if output.key != key]

    def step(self) -> StepResult:
        for relay in self._backoff.take_due():
            self._waiting.put_back(relay)
        self._start_calls()
        self._waited = self._loop.create_future()
        timer = self._loop.call_later(STEP_SECONDS, self._end_wait)
        if not any(call.done() for call in self._calls.values()):
            self._loop.run_until_complete(self._waited)
        timer.cancel()
        failures: dict[str, EngineFailure] = {}
        for relay in [relay for relay, call in self._calls.items() if call.done()]:
            error = self._calls.pop(relay).exception()
            if relay.key not in failures and (failure := self._end_call(relay, error)):
                failures[relay.key] = failure
        outputs, self._outputs = self._outputs, []
        for key in failures:
            self.abort(key)
        return StepResult(outputs, list(failures.values()))

    def interrupt(self) -> None:
        self._loop.call_soon_threadsafe(self._end_wait)

    def check_health(self) -> bool:
        self._health.update(has_calls=bool(self._calls), is_stepping=bool(len(self)))
        return not self._health.problem

    @abstractmethod
    async def _call(self, relay: R) -> None:
        """Makes one call, and gives its output to `_emit`."""

    @abstractmethod
    def _end_call(self, relay: R, error: BaseException | None) -> EngineFailure | None:
        """Decides what follows a call: nothing, another call, or the end of the request's attempt."""

    def _emit(self, output: EngineOutput) -> None:
        self._outputs.append(output)
        if output.position == 0:
            self._end_wait()

    def _end_wait(self, *call: object) -> None:
        if not self._waited.done():
            self._waited.set_result(None)

    def _start_calls(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline and self._backoff.may_start() and (relay := self._find_place()):
            self._waiting.take(relay)
            self._backoff.started()
            self._calls[relay] = self._loop.create_task(self._call(relay))
            self._calls[relay].add_done_callback(self._end_wait)
            self._loop.run_until_complete(asyncio.sleep(0))  # so that writing its body counts towards the deadline

    def _find_place(self) -> R | None:
        """The choice to start next. If every place is taken, a user with more than a fair share yields one."""
        held = Counter(relay.owner for relay in self._calls)
        for relay in self._waiting.firsts(held.elements()):
            if held[relay.owner] and not relay.can_continue and self._are_few_left_to_yield():
                continue
            return relay if len(self._calls) < self._max_sequences or self._preempt_for(relay, held) else None
        return None

    def _are_few_left_to_yield(self) -> bool:
        """Some choices cannot be interrupted. They must leave an eighth of the places, or a newcomer could get none."""
        return sum(not relay.can_continue for relay in self._calls) >= self._max_sequences * 7 // 8

    def _preempt_for(self, newcomer: R, held: Counter[Owner]) -> bool:
        candidates = [
            relay
            for relay, call in reversed(self._calls.items())  # the newest call has the least to compute again
            if must_yield(held[relay.owner], held[newcomer.owner] + 1) and relay.rank[0] >= newcomer.rank[0]
            if not call.done() and relay.can_yield
        ]
        if candidates:
            relay = max(candidates, key=lambda relay: held[relay.owner])
            self._close([relay])
            self._waiting.put_back(relay)
        return bool(candidates)

    def _take_waiting(self, key: str) -> list[R]:
        relays = [relay for relay in self._waiting if relay.key == key]
        for relay in relays:
            self._waiting.discard(relay)
        return relays

    def _close(self, relays: list[R]) -> None:
        if calls := [self._calls.pop(relay) for relay in relays]:
            for call in calls:
                call.cancel()
            self._loop.run_until_complete(asyncio.gather(*calls, return_exceptions=True))


def unexpected(key: str, error: BaseException) -> EngineFailure:
    frames = "".join(traceback.format_tb(error.__traceback__))  # the error's own text may quote a prompt
    log.error("%s while processing the output of %s:\n%s", type(error).__name__, key, frames.rstrip())
    return EngineFailure(key, "final", "The output could not be processed. The log says why.", "engine_error")
