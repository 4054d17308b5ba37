import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.output import EngineFailure
from inference.text.processor import ProcessorFactory
from inference.upstream import wire
from inference.upstream.backoff import FAILURE_SECONDS, MAX_FAILURES
from inference.upstream.checker import OutputChecker
from inference.upstream.client import Stream, UpstreamClient
from inference.upstream.errors import (
    DeclinedError,
    OverloadedError,
    UpstreamDownError,
    UpstreamError,
    UpstreamLostError,
)
from inference.upstream.health import Health
from inference.upstream.relay import Relay
from inference.upstream.relaying import RelayingEngine, declined, unexpected
from inference.upstream.servers import UpstreamModel

TRAILING_EVENTS = 8  # the most that are read after a finish reason


class UpstreamEngine(RelayingEngine[Relay]):
    """The EngineBackend that sends token ids to an upstream's /v1/completions, and streams each choice from it."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        client: UpstreamClient,
        served: UpstreamModel,
        tokenizer: Tokenizer,
        card: ModelCard,
        max_sequences: int,
        wait: float,
    ) -> None:
        self.tokenizer, self.card = tokenizer, card
        super().__init__(loop, Health(loop, client, served.name), max_sequences, wait)
        self._client, self._served = client, served
        self._factory = ProcessorFactory(tokenizer, card, follows_grammars=False)
        self._token_limit = max(card.vocabulary_size, tokenizer.get_vocab_size())
        self._checker, self._reader = OutputChecker(), ThreadPoolExecutor(1, "logprobs")
        self._with_output: set[str] = set()  # the keys of the requests that the upstream has worked for

    def add(self, request: EngineRequest) -> EngineFailure | None:
        try:
            processors = self._factory.create(request)
        except SequenceError as error:
            return error.as_failure(request.key)
        if request.may_be_billed:
            self._with_output.add(request.key)
        for processor in processors:
            self._waiting.add(Relay(processor, self._factory, self._served), request.priority)
        if self._backoff.count_failures(request.key) and (relays := self._take_waiting(request.key)):
            self._backoff.delay(relays, FAILURE_SECONDS)
        return None

    def abort(self, key: str) -> None:
        super().abort(key)
        self._with_output.discard(key)

    def _end_call(self, relay: Relay, error: BaseException | None) -> EngineFailure | None:
        if isinstance(error, UpstreamError):
            self._health.note_call(error)
        try:
            failure = self._decide(relay, error)
        except DeclinedError as ended:
            failure = declined(relay.key, ended)
        is_refused = isinstance(error, UpstreamError) and not error.may_be_billed
        return failure and replace(failure, is_unbilled=is_refused and failure.key not in self._with_output)

    def _decide(self, relay: Relay, error: BaseException | None) -> EngineFailure | None:
        key = relay.key
        if isinstance(error, OverloadedError) and self._health.problem:
            error = UpstreamDownError(self._health.problem)  # another engine may be able to serve it
        match error:
            case None:
                if not relay.processor.finish_reason:  # a slice has ended
                    self._waiting.put_back(relay)
            case OverloadedError():
                seconds = self._backoff.refused(key, error.status, error.retry_after)
                return self._put_off(relay, error, seconds, requeues=not (relay.has_progressed or self._has_calls(key)))
            case DeclinedError():
                return declined(key, error)
            case UpstreamDownError():
                self._health.report(error.cause)
                return EngineFailure(key, "blameless", str(error), error.code)
            case UpstreamLostError() if self._health.problem:  # the request may be what brought the upstream down
                return EngineFailure(key, "suspect", f"lost its upstream, which {error.cause}")
            case UpstreamLostError() if self._backoff.failed(key):
                # It is not reported as suspect, because the worker would then claim nothing else until it had run.
                return EngineFailure(
                    key, "blameless", f"The engine lost its upstream, which {error.cause}.", error.code
                )
            case UpstreamLostError():
                message = f"The upstream failed this request {MAX_FAILURES} times running. The last time, it"
                return EngineFailure(key, "final", f"{message} {error.cause}.", "engine_error")
            case UpstreamError() if relay.ask_for_less(error):
                self._waiting.put_back(relay)
            case SequenceError():
                return error.as_failure(key)
            case _:
                return unexpected(key, error)
        return None

    async def _call(self, relay: Relay) -> None:
        """Returns at the end of the choice, or of a slice."""
        if (body := relay.begin_call()) is None:
            self._emit(relay.processor.append_text("", 0, "length"))
            return
        try:
            async with self._client.stream("completions", body, relay.longest_line) as events:
                async for chunk in self._chunks(relay, events):
                    self._with_output.add(relay.key)
                    if chunk.text or chunk.ids:
                        events.note_progress()
                    for output in relay.take(chunk):
                        self._accept(relay)
                        await self._checker.check(relay, output)
                        self._emit(output)
                    if chunk.finish_reason or relay.processor.finish_reason:
                        return
            raise UpstreamLostError("ended a stream with no finish reason")
        except UpstreamLostError:
            await self._health.probe()
            raise

    async def _chunks(self, relay: Relay, events: Stream) -> AsyncIterator[wire.Chunk]:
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
                counts = {name: getattr(later, name) for name in ("count", "prompt_tokens", "cached_tokens")}
                chunk = replace(chunk, **{name: value for name, value in counts.items() if value is not None})
            yield chunk
