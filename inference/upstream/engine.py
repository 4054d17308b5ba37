import asyncio
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity, FairQueue
from inference.interface.output import EngineFailure, StepResult
from inference.text.processor import ProcessorFactory
from inference.upstream import wire
from inference.upstream.client import UpstreamClient, UpstreamLostError
from inference.upstream.relay import Relay

STEP_SECONDS = 0.01
PROBE_SECONDS = 1
PROBE_WAIT_SECONDS = 0.2
UNBOUNDED = 2**62

log = logging.getLogger(__name__)


class UpstreamEngine:
    """The EngineBackend that makes one streamed call for each choice. Its event loop runs only inside its methods."""

    cache_tokens_used = cache_tokens_total = 0  # the cache is the upstream's

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        client: UpstreamClient,
        served: wire.UpstreamModel,
        tokenizer: Tokenizer,
        card: ModelCard,
        max_sequences: int,
    ) -> None:
        self.tokenizer, self.card = tokenizer, card
        self._loop, self._client, self._served, self._max_sequences = loop, client, served, max_sequences
        self._factory = ProcessorFactory(tokenizer, card, follows_grammars=False)
        self._waiting: FairQueue[Relay] = FairQueue()
        self._calls: dict[Relay, asyncio.Task[None]] = {}
        self._result = StepResult([], [])
        self._is_healthy = True
        self._probe: asyncio.Task[str | None] | None = None
        self._probed_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._calls)

    def capacity(self) -> Capacity:
        if not self._is_healthy:
            return Capacity(0, 0, 0, idle=False)
        return self._waiting.capacity(self._max_sequences - len(self), UNBOUNDED, UNBOUNDED, idle=not len(self))

    def add(self, request: EngineRequest) -> EngineFailure | None:
        try:
            for processor in self._factory.create(request):
                self._waiting.add(Relay(processor, self.tokenizer), request.priority)
        except SequenceError as error:
            return error.as_failure(request.key)
        return None

    def abort(self, key: str) -> None:
        """Closes the request's calls, which is how the upstream learns of an abort."""
        for relay in [relay for relay in self._waiting if relay.key == key]:
            self._waiting.discard(relay)
        if calls := [self._calls.pop(relay) for relay in list(self._calls) if relay.key == key]:
            for call in calls:
                call.cancel()
            self._loop.run_until_complete(asyncio.wait(calls))
        self._result.outputs[:] = [output for output in self._result.outputs if output.key != key]

    def step(self) -> StepResult:
        while self._waiting and len(self._calls) < self._max_sequences:
            relay = self._waiting.pop()
            self._calls[relay] = self._loop.create_task(self._run(relay))
        self._loop.run_until_complete(asyncio.sleep(STEP_SECONDS))
        for relay in [relay for relay, call in self._calls.items() if call.done()]:
            self._calls.pop(relay).result()
        result, self._result = self._result, StepResult([], [])
        for failure in result.failures:
            self.abort(failure.key)
        return result

    def check_health(self) -> bool:
        """Probes the upstream when no call would show that it has gone or come back."""
        is_due = (not self._is_healthy or not len(self)) and time.monotonic() - self._probed_at > PROBE_SECONDS
        if is_due and not self._probe:
            self._probe = self._loop.create_task(self._find_problem())
        if self._probe and not len(self):  # otherwise the steps run the loop
            self._loop.run_until_complete(asyncio.wait([self._probe], timeout=PROBE_WAIT_SECONDS))
        if self._probe and self._probe.done():
            probe, self._probe = self._probe, None
            self._set_health(probe.result())
        return self._is_healthy

    async def _run(self, relay: Relay) -> None:
        try:
            if relay.max_tokens <= 0:
                self._result.outputs.append(relay.processor.append_text("", 0, "length"))
                return
            body = wire.body(self._served, relay.processor, relay.prompt, relay.max_tokens)
            async with self._client.stream("/v1/completions", body) as events:
                async for chunk in self._chunks(events):
                    self._result.outputs.extend(relay.take(chunk))
                    if relay.processor.finish_reason:
                        return
            raise UpstreamLostError("ended a stream with no finish reason")
        except SequenceError as error:
            self._result.failures.append(error.as_failure(relay.key))
            if isinstance(error, UpstreamLostError):
                self._set_health(error.cause)

    async def _chunks(self, events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[wire.Chunk]:
        """Counts can come after the finish reason, so they are merged into the chunk that has the finish reason."""
        async for event in events:
            chunk = wire.read(event)
            if chunk.finish_reason == "abort":
                if problem := await self._find_problem():  # servers also abort their calls when they stop
                    raise UpstreamLostError(problem, is_blameless=True)
                raise SequenceError("upstream_error", "The request was aborted at the upstream.")
            if chunk.finish_reason == "error":
                await anext(events, None)  # the next event should be an error, which raises with the cause
                raise UpstreamLostError("failed, and gave no cause")
            while chunk.finish_reason and (later := await anext(events, None)):
                counts = {name: getattr(wire.read(later), name) for name in ("count", "cached_tokens")}
                chunk = replace(chunk, **{name: value for name, value in counts.items() if value is not None})
            yield chunk

    async def _find_problem(self) -> str | None:
        try:
            names = [model["id"] for model in (await self._client.fetch("/v1/models"))["data"]]
        except UpstreamLostError as error:
            return error.cause
        except (SequenceError, LookupError, TypeError) as error:
            return f"does not list its models ({error})"
        return None if self._served.name in names else f"no longer serves {self._served.name}"

    def _set_health(self, problem: str | None) -> None:
        if problem and self._is_healthy:
            log.warning("The upstream %s. No work is taken until it answers", problem.rstrip("."))
        elif not problem and not self._is_healthy:
            log.info("The upstream answers again")
        self._is_healthy, self._probed_at = not problem, time.monotonic()
