import asyncio
import logging
import time
from collections.abc import AsyncIterator, Hashable, Iterable
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError, UpstreamLostError
from inference.interface.fairness import Capacity
from inference.interface.output import Output
from inference.interface.params import SamplingParams
from inference.scheduler.factory import SequenceFactory
from inference.scheduler.sequence import Sequence
from inference.scheduler.waiting import WaitingQueue
from inference.upstream import wire
from inference.upstream.relay import Relay
from inference.upstream.server import Server

STEP_SECONDS = 0.01
PROBE_SECONDS = 1
PROBE_WAIT_SECONDS = 0.2
UNBOUNDED = 2**62

log = logging.getLogger(__name__)


class UpstreamEngine:
    """One streamed call for each sequence. Its event loop runs only inside its methods, so one thread drives it."""

    cache_tokens_used = cache_tokens_total = 0  # the cache is the upstream's

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        server: Server,
        offer: wire.Offer,
        tokenizer: Tokenizer,
        card: ModelCard,
        max_sequences: int,
    ) -> None:
        self.tokenizer, self.card = tokenizer, card
        self.is_able = True  # while it is not, it takes no work
        self._loop, self._server, self._offer, self._max_sequences = loop, server, offer, max_sequences
        self._factory = SequenceFactory(tokenizer, card, constrains=False)
        self._waiting = WaitingQueue()
        self._relays: dict[Sequence, Relay] = {}
        self._calls: dict[Sequence, asyncio.Task[None]] = {}
        self._outputs: list[Output] = []
        self._failed: list[Sequence] = []
        self._probe: asyncio.Task[str | None] | None = None
        self._probed_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._relays)

    def room(self) -> Capacity:
        if not self.is_able:
            return Capacity(0, 0, 0, False, None)
        places = self._max_sequences - len(self)
        return Capacity(
            places, UNBOUNDED, UNBOUNDED, not len(self), self._waiting.first_priority, self._waiting.crowding
        )

    def add(
        self,
        key: Hashable,
        prompt: list[int],
        params: SamplingParams,
        past: Iterable[int | str] = (),
        surplus: int = 0,
        **more: Any,
    ) -> Sequence:
        past = list(past)
        sequence = self._factory.sequence(key, prompt, params, past, **more)
        sequence.surplus = surplus
        self._relays[sequence] = Relay(sequence, past, self.tokenizer)
        self._waiting.join(sequence)
        return sequence

    def drop(self, sequence: Sequence) -> None:
        """Closes its call, which is how the upstream learns of an abort."""
        self._waiting.leave(sequence)
        self._relays.pop(sequence, None)
        if call := self._calls.pop(sequence, None):
            call.cancel()
            self._loop.run_until_complete(asyncio.wait([call]))

    def step(self) -> list[Output]:
        while self._waiting and len(self._calls) < self._max_sequences:
            sequence = self._waiting.take_first()
            self._calls[sequence] = self._loop.create_task(self._run(self._relays[sequence]))
        self._loop.run_until_complete(asyncio.sleep(STEP_SECONDS))
        for sequence in [sequence for sequence, call in self._calls.items() if call.done()]:
            self._calls[sequence].result()
            self.drop(sequence)
        outputs, self._outputs = self._outputs, []
        return outputs

    def take_failed(self) -> list[Sequence]:
        failed, self._failed = self._failed, []
        return failed

    def tend(self) -> None:
        """Finds out, when nothing else would show it, that the upstream has gone or come back."""
        is_due = (not self.is_able or not len(self)) and time.monotonic() - self._probed_at > PROBE_SECONDS
        if is_due and not self._probe:
            self._probe = self._loop.create_task(self._trouble())
        if self._probe and not len(self):  # otherwise the steps run the loop
            self._loop.run_until_complete(asyncio.wait([self._probe], timeout=PROBE_WAIT_SECONDS))
        if self._probe and self._probe.done():
            probe, self._probe = self._probe, None
            self._note(probe.result())

    async def _run(self, relay: Relay) -> None:
        sequence = relay.sequence
        try:
            if relay.max_tokens <= 0:
                self._outputs.append(sequence.append_text("", 0, "length"))
                return
            markers = list(self._factory.markers.values()) if sequence.parser else []
            body = wire.body(self._offer, sequence, relay.prompt, relay.max_tokens, markers)
            async with self._server.stream("/v1/completions", body) as events:
                async for chunk in self._chunks(events):
                    self._outputs += relay.take(chunk)
                    if sequence.finish_reason:
                        return
            raise UpstreamLostError("ended a stream with no finish reason")
        except SequenceError as error:
            sequence.failure = error
            self._failed.append(sequence)
            if isinstance(error, UpstreamLostError):
                self._note(error.cause)

    async def _chunks(self, events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[wire.Chunk]:
        """The one that finishes is given the counts of those that follow it."""
        async for event in events:
            chunk = wire.read(event)
            if chunk.finish_reason == "abort":
                if trouble := await self._trouble():  # servers also abort their calls when they stop
                    raise UpstreamLostError(trouble, is_blameless=True)
                raise SequenceError("upstream_error", "The request was aborted at the upstream.")
            if chunk.finish_reason == "error":
                await anext(events, None)  # it should raise, with the cause
                raise UpstreamLostError("failed, and gave no cause")
            while chunk.finish_reason and (later := await anext(events, None)):
                told = {name: getattr(wire.read(later), name) for name in ("count", "cached_tokens")}
                chunk = replace(chunk, **{name: value for name, value in told.items() if value is not None})
            yield chunk

    async def _trouble(self) -> str | None:
        try:
            served = [model["id"] for model in (await self._server.ask("/v1/models"))["data"]]
        except UpstreamLostError as error:
            return error.cause
        except (SequenceError, LookupError, TypeError) as error:
            return f"does not list its models ({error})"
        return None if self._offer.model in served else f"no longer serves {self._offer.model}"

    def _note(self, trouble: str | None) -> None:
        if trouble and self.is_able:
            log.warning("The upstream %s. No work is taken until it answers", trouble.rstrip("."))
        elif not trouble and not self.is_able:
            log.info("The upstream answers again")
        self.is_able, self._probed_at = not trouble, time.monotonic()
