"""What the engines that forward have in common: they share a number of open calls fairly between users."""

import asyncio
import logging
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from typing import Generic

from inference.interface.fairness import SPARE, Capacity, Owner, WaitingQueue, must_yield
from inference.interface.output import EngineFailure, EngineOutput, StepResult
from inference.upstream.backoff import Backoff, R
from inference.upstream.errors import DeclinedError, UpstreamError
from inference.upstream.health import Health

STEP_SECONDS = 0.01  # a step waits this long for output, unless a choice starts or ends, or a command comes
START_SECONDS = 0.02  # how long a step may spend on preparing new calls, while the open ones wait
MAX_DELAYED = 256  # requests that wait out a delay. Any more count against the free slots
DECLINED_SECONDS = 10  # how long a request that this engine has declined is left to the others
BATCH_WAIT_SECONDS = 3600  # the least bound on the wait of a batch's line, which no client is waiting for
UNBOUNDED = 2**62

log = logging.getLogger(__name__)


class RelayingEngine(ABC, Generic[R]):
    """An engine that forwards its choices to an upstream. Its event loop runs only inside its methods."""

    cache_tokens_used = cache_tokens_total = 0  # the cache is the upstream's

    def __init__(self, loop: asyncio.AbstractEventLoop, health: Health, max_sequences: int, wait: float) -> None:
        """A request that the upstream keeps putting off waits for at most `wait` seconds."""
        self._loop, self._health, self._max_sequences, self._wait = loop, health, max_sequences, wait
        self._waiting: WaitingQueue[R] = WaitingQueue()
        self._calls: dict[R, asyncio.Task[None]] = {}
        self._backoff: Backoff[R] = Backoff()
        self._outputs: list[EngineOutput] = []
        self._waited: asyncio.Future[None] = loop.create_future()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._calls) + len(self._backoff)

    @property
    def fault(self) -> str | None:
        return self._health.fault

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
        self._backoff.take(key)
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

    def _put_off(self, relay: R, error: UpstreamError, seconds: float, requeues: bool) -> EngineFailure | None:
        """Has the choice wait. If it `requeues`, its record says why, and another upstream may take it.

        Raises DeclinedError if the wait would pass its bound.
        """
        bound = max(self._wait, BATCH_WAIT_SECONDS) if relay.rank[0] == SPARE else self._wait
        left = bound - self._backoff.waited(relay.key)
        if left <= 0 or (error.retry_after or 0) > left:
            asked = f"asked for a wait of {error.retry_after:,.0f} s, but " if error.retry_after else ""
            message = error.explained(f"and {asked}a request waits at most {bound:g} s")
            ended = DeclinedError(message.removeprefix("The upstream "), error.status, error.code)
            ended.retry_after = error.retry_after
            raise ended
        seconds = min(seconds, left)
        if not requeues:
            self._backoff.delay([relay, *self._take_waiting(relay.key)], seconds)
            return None
        message = error.explained(f"so it is asked again in {seconds:.1f} s, and for at most {left:.0f} s more")
        return EngineFailure(relay.key, "blameless", message, error.code, seconds)

    def _has_calls(self, key: str) -> bool:
        return any(relay.key == key for relay in self._calls)

    def _accept(self, relay: R) -> None:
        """The upstream has begun to answer."""
        self._backoff.accepted(relay.key)
        self._health.note_call(None)

    def _emit(self, output: EngineOutput) -> None:
        self._outputs.append(output)
        if output.position == 0:
            self._end_wait()

    def _end_wait(self, *call: object) -> None:
        if not self._waited.done():
            self._waited.set_result(None)

    def _start_calls(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline and self._backoff.may_start() and (relay := self._find_slot()):
            self._waiting.take(relay)
            self._backoff.started()
            self._calls[relay] = self._loop.create_task(self._call(relay))
            self._calls[relay].add_done_callback(self._end_wait)
            self._loop.run_until_complete(asyncio.sleep(0))  # so that writing its body counts towards the deadline

    def _find_slot(self) -> R | None:
        """The choice to start next. If every slot is taken, a user with more than a fair share yields one."""
        held = Counter(relay.owner for relay in self._calls)
        for relay in self._waiting.firsts(held.elements()):
            if held[relay.owner] and not relay.can_continue and self._are_few_left_to_yield():
                continue
            return relay if len(self._calls) < self._max_sequences or self._preempt_for(relay, held) else None
        return None

    def _are_few_left_to_yield(self) -> bool:
        """Some choices cannot be interrupted. They must leave an eighth of the slots, or a newcomer could get none."""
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


def declined(key: str, error: UpstreamError) -> EngineFailure:
    seconds = min(max(DECLINED_SECONDS, error.retry_after or 0), BATCH_WAIT_SECONDS)
    return EngineFailure(key, "declined", str(error), error.code, seconds)


def unexpected(key: str, error: BaseException) -> EngineFailure:
    frames = "".join(traceback.format_tb(error.__traceback__))  # the error's own text may quote a prompt
    log.error("%s while processing the output of %s:\n%s", type(error).__name__, key, frames.rstrip())
    return EngineFailure(key, "final", "The output could not be processed. The log says why.", "engine_error")
