import asyncio
import logging
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity, FairQueue, Owner, must_yield
from inference.interface.features import unsupported_setting
from inference.interface.output import EngineFailure, EngineOutput, StepResult
from inference.text.processor import ProcessorFactory
from inference.upstream import wire
from inference.upstream.backoff import FAILURE_SECONDS, MAX_FAILURES, Backoff
from inference.upstream.checker import OutputChecker
from inference.upstream.client import UpstreamClient
from inference.upstream.errors import OverloadedError, UpstreamDownError, UpstreamError, UpstreamLostError
from inference.upstream.events import Event
from inference.upstream.health import Health
from inference.upstream.relay import Relay
from inference.upstream.servers import UpstreamModel

STEP_SECONDS = 0.01
START_SECONDS = 0.02  # how long a step may spend on preparing new calls, while the open ones wait
TRAILING_EVENTS = 8  # the most that are read after a finish reason
MAX_DELAYED = 256  # requests that wait out a delay. Any more count against the free places
UNBOUNDED = 2**62

log = logging.getLogger(__name__)


class UpstreamEngine:
    """The EngineBackend that streams each choice from an upstream. Its event loop runs only inside its methods."""

    cache_tokens_used = cache_tokens_total = 0  # the cache is the upstream's

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        client: UpstreamClient,
        served: UpstreamModel,
        tokenizer: Tokenizer,
        card: ModelCard,
        max_sequences: int,
    ) -> None:
        self.tokenizer, self.card = tokenizer, card
        self._loop, self._client, self._served, self._max_sequences = loop, client, served, max_sequences
        self._factory = ProcessorFactory(tokenizer, card, follows_grammars=False)
        self._token_limit = max(card.vocabulary_size, tokenizer.get_vocab_size())
        self._waiting: FairQueue[Relay] = FairQueue()
        self._calls: dict[Relay, asyncio.Task[None]] = {}
        self._backoff, self._checker, self._health = Backoff(), OutputChecker(), Health(loop, client, served.name)
        self._reader = ThreadPoolExecutor(1, "logprobs")
        self._outputs: list[EngineOutput] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._calls) + len(self._backoff)

    def capacity(self) -> Capacity:
        if self._health.problem:
            return Capacity(0, 0, 0, idle=False)
        delayed = self._backoff.owners()
        free = self._max_sequences - len(self._calls) - len(self._waiting) - max(0, len(delayed) - MAX_DELAYED)
        owners = [relay.owner for relay in self._calls] + delayed
        return self._waiting.capacity(free, UNBOUNDED, UNBOUNDED, not len(self), owners)

    def add(self, request: EngineRequest) -> EngineFailure | None:
        if unsupported := unsupported_setting(request.params, self.card.features):  # an older release admits these
            return EngineFailure(request.key, "final", unsupported[1], "unsupported_feature")
        try:
            processors = self._factory.create(request)
        except SequenceError as error:
            return error.as_failure(request.key)
        for processor in processors:
            self._waiting.add(Relay(processor, self._factory, self._served), request.priority)
        if self._backoff.has_failed(request.key) and (relays := self._take_waiting(request.key)):
            self._backoff.delay(relays, FAILURE_SECONDS)
        return None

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
        self._loop.run_until_complete(asyncio.sleep(STEP_SECONDS))
        failures: dict[str, EngineFailure] = {}
        for relay in [relay for relay, call in self._calls.items() if call.done()]:
            error = self._calls.pop(relay).exception()
            if relay.key not in failures and (failure := self._end_call(relay, error)):
                failures[relay.key] = failure
        outputs, self._outputs = self._outputs, []
        for key in failures:
            self.abort(key)
        return StepResult(outputs, list(failures.values()))

    def check_health(self) -> bool:
        self._health.update(has_calls=bool(self._calls), is_stepping=bool(len(self)))
        return not self._health.problem

    def _start_calls(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline and self._backoff.may_start() and (relay := self._find_place()):
            self._waiting.take(relay)
            self._backoff.started()
            self._calls[relay] = self._loop.create_task(self._call(relay))
            self._loop.run_until_complete(asyncio.sleep(0))  # so that writing its body counts towards the deadline

    def _find_place(self) -> Relay | None:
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

    def _preempt_for(self, newcomer: Relay, held: Counter[Owner]) -> bool:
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

    def _take_waiting(self, key: str) -> list[Relay]:
        relays = [relay for relay in self._waiting if relay.key == key]
        for relay in relays:
            self._waiting.discard(relay)
        return relays

    def _close(self, relays: list[Relay]) -> None:
        if calls := [self._calls.pop(relay) for relay in relays]:
            for call in calls:
                call.cancel()
            self._loop.run_until_complete(asyncio.gather(*calls, return_exceptions=True))

    def _end_call(self, relay: Relay, error: BaseException | None) -> EngineFailure | None:
        """Decides what follows a call: nothing, another call, or the end of the request's attempt."""
        key = relay.key
        if isinstance(error, OverloadedError) and self._health.problem:
            error = UpstreamDownError(self._health.problem)  # another engine may be able to serve it
        match error:
            case None:
                if not relay.processor.finish_reason:  # a slice has ended
                    self._waiting.put_back(relay)
            case OverloadedError():
                seconds = self._backoff.refused(key, error.status, error.retry_after)
                self._backoff.delay([relay, *self._take_waiting(key)], seconds)
            case UpstreamDownError():
                self._health.report(error.cause)
                return EngineFailure(key, "blameless", str(error))
            case UpstreamLostError() if self._health.problem:  # the request may be what brought the upstream down
                return EngineFailure(key, "suspect", f"lost its upstream, which {error.cause}")
            case UpstreamLostError() if self._backoff.failed(key, relay.has_progressed):
                # It is not reported as suspect, because the worker would then claim nothing else until it had run.
                return EngineFailure(key, "blameless", f"The engine lost its upstream, which {error.cause}.")
            case UpstreamLostError():
                message = f"The upstream failed this request {MAX_FAILURES} times running. The last time, it"
                return EngineFailure(key, "final", f"{message} {error.cause}.", "engine_error")
            case UpstreamError() if relay.ask_for_less(error):
                self._waiting.put_back(relay)
            case SequenceError():
                return error.as_failure(key)
            case _:
                frames = "".join(traceback.format_tb(error.__traceback__))  # the error's own text may quote a prompt
                log.error("%s while processing the output of %s:\n%s", type(error).__name__, key, frames.rstrip())
                return EngineFailure(
                    key, "final", "The output could not be processed. The log says why.", "engine_error"
                )
        return None

    async def _call(self, relay: Relay) -> None:
        """Returns at the end of the choice, or of a slice."""
        if (body := relay.begin_call()) is None:
            self._outputs.append(relay.processor.append_text("", 0, "length"))
            return
        try:
            async with self._client.stream("/v1/completions", body, relay.longest_line) as events:
                async for chunk in self._chunks(relay, events):
                    self._backoff.accepted(relay.key)
                    for output in relay.take(chunk):
                        await self._checker.check(relay, output)
                        self._outputs.append(output)
                    if chunk.finish_reason or relay.processor.finish_reason:
                        return
            raise UpstreamLostError("ended a stream with no finish reason")
        except UpstreamLostError:
            await self._health.probe()
            raise

    async def _chunks(self, relay: Relay, events: AsyncIterator[Event]) -> AsyncIterator[wire.Chunk]:
        """Counts can come after the finish reason, so they are merged into the chunk that has the finish reason."""
        async for event in events:
            if relay.awaits_prompt_logprobs:  # there can be millions, and the other streams must not wait for them
                chunk = await self._loop.run_in_executor(self._reader, wire.read, event, self._token_limit)
            else:
                chunk = wire.read(event, self._token_limit)
            if chunk.finish_reason == "abort":
                if problem := await self._health.probe():  # servers also abort their calls when they stop
                    raise UpstreamDownError(problem)
                raise SequenceError("upstream_error", "The request was aborted at the upstream.")
            if chunk.finish_reason == "error":
                await anext(events, None)  # the next event should be an error, which raises with the cause
                raise UpstreamLostError("failed, and gave no cause")
            for _ in range(TRAILING_EVENTS if chunk.finish_reason else 0):
                later = wire.read(await anext(events, {}), self._token_limit)
                counts = {name: getattr(later, name) for name in ("count", "cached_tokens")}
                chunk = replace(chunk, **{name: value for name, value in counts.items() if value is not None})
            yield chunk
