import asyncio
import json
from dataclasses import dataclass, field, replace

from inference.interface.backend import EngineRequest
from inference.interface.card import GENERATE, ModelCard
from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity, Owner
from inference.interface.output import EngineFailure, EngineOutput
from inference.upstream.backoff import FAILURE_SECONDS, MAX_FAILURES
from inference.upstream.chat.dialect import Dialect
from inference.upstream.chat.drafts import Draft, Lesson
from inference.upstream.chat.replies import ChatReply
from inference.upstream.chat.vectors import VectorCalls
from inference.upstream.checker import OutputChecker
from inference.upstream.client import UpstreamClient
from inference.upstream.errors import (
    DeclinedError,
    OverloadedError,
    RefusedError,
    UpstreamDownError,
    UpstreamError,
    UpstreamLostError,
)
from inference.upstream.health import Health
from inference.upstream.relaying import RelayingEngine, declined, unexpected

MOST_BYTES = 2**24  # of one event, or of the reply for one slice of inputs
MOST_ADAPTED_CALLS = 16  # for one choice
NOT_AGAIN = "and the call is not made again, since it may have been billed"
INTERRUPTED = "The upstream's call was interrupted. It is not made again, since it may have been billed."


@dataclass(eq=False)
class Attempt:
    """What the choices of one request share."""

    is_billed: bool = False  # some call may have been, so that no other engine may take the request over
    error: BaseException | None = None  # it will fail with this, once its open calls have ended with their counts
    unbilled: list[int] = field(default_factory=list)  # the choices that were given up at no cost


@dataclass(eq=False)
class ChatRelay:
    """One choice. Its call is never closed for another user's, since that would lose work that has been paid for."""

    request: EngineRequest
    key: str
    owner: Owner
    index: int
    attempt: Attempt
    vectors: VectorCalls | None
    rank: tuple[int, int, int] = (0, 0, 0)
    draft: Draft | None = None  # of its latest call
    reply: ChatReply | None = None  # likewise
    tried: dict[Lesson, bool] = field(default_factory=dict)
    adapted_calls: int = 0
    is_finished: bool = False
    can_continue = can_yield = False


class ChatHealth(Health):
    """A hosted API may have no list of models, and may limit its calls. So it is probed only once it is unreachable."""

    def update(self, has_calls: bool, is_stepping: bool) -> None:
        super().update(has_calls=True, is_stepping=is_stepping)

    async def _find_problem(self) -> None:
        try:
            await self._client.fetch("models")
        except UpstreamError as error:
            self.report(error.cause if isinstance(error, UpstreamDownError) else None)
        else:
            self.report(None)


class ChatUpstreamEngine(RelayingEngine[ChatRelay]):
    """The EngineBackend that forwards each request's texts. It repeats a call only if the upstream has refused it."""

    tokenizer = None

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        client: UpstreamClient,
        dialect: Dialect,
        card: ModelCard,
        max_sequences: int,
        wait: float,
    ) -> None:
        super().__init__(loop, ChatHealth(loop, client, ""), max_sequences, wait)
        self.card, self._client, self._dialect, self._checker = card, client, dialect, OutputChecker()
        self._api = dialect.provider.api
        self._tasks: set[str] = set()  # those that the upstream has done

    def capacity(self) -> Capacity:
        """While its upstream refuses calls, it claims one request at a time, and leaves the rest to other engines."""
        capacity = super().capacity()
        if not self._backoff.is_refusing:
            return capacity
        return replace(capacity, sequences=min(capacity.sequences, 1 - len(self._waiting)), idle=False)

    def add(self, request: EngineRequest) -> EngineFailure | None:
        if request.may_be_billed or any(choice.pieces for choice in request.choices):
            return EngineFailure(request.key, "final", INTERRUPTED, "upstream_error")
        attempt = Attempt()
        for choice in request.choices:
            vectors = None if request.params.task == GENERATE else VectorCalls(request, self._api)
            relay = ChatRelay(request, request.key, request.owner, choice.index, attempt, vectors)
            self._waiting.add(relay, request.priority)
        return None

    async def _call(self, relay: ChatRelay) -> None:
        relay.draft = relay.reply = None
        await (self._compute(relay, relay.vectors) if relay.vectors else self._stream(relay))

    async def _compute(self, relay: ChatRelay, vectors: VectorCalls) -> None:
        draft = relay.draft = self._dialect.vectors(vectors.next_body(), relay.tried)
        output, error = vectors.take(
            await self._client.compute(vectors.route, self._encode(draft), MOST_BYTES), draft.body
        )
        self._deliver(relay, [output])
        if error:
            raise error

    async def _stream(self, relay: ChatRelay) -> None:
        draft = relay.draft = self._dialect.chat(relay.request, relay.index, relay.tried)
        reply = relay.reply = ChatReply(relay.request, relay.index, self._api, draft)
        is_done = False
        try:
            async with self._client.stream(self._api.chat_route, self._encode(draft), MOST_BYTES) as events:
                async for event in events:
                    tokens = reply.tokens
                    self._deliver(relay, reply.take(event))
                    if reply.tokens != tokens:
                        events.note_progress()
                is_done = events.is_done
        except UpstreamLostError as error:
            if reply.reason is None or error.words:  # otherwise only the counts are lost
                raise
        ending = reply.end(is_done)
        await self._checker.require_matches(ending.checks)
        self._deliver(relay, reply.last_pieces(ending))

    def _encode(self, draft: Draft) -> bytes:
        return json.dumps(self._api.write(draft.body)).encode()

    def _deliver(self, relay: ChatRelay, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            if relay.draft and (output.position == 0 or relay.vectors):
                self._accept(relay)
                self._dialect.confirm(relay.draft, relay.tried)
                self._tasks.add(relay.request.params.task)
            relay.attempt.is_billed, relay.is_finished = True, output.finish_reason is not None
            self._emit(output)

    def _end_call(self, relay: ChatRelay, error: BaseException | None) -> EngineFailure | None:
        attempt, key = relay.attempt, relay.key
        if isinstance(error, UpstreamError):
            self._note(relay, error)
        if error and self._may_be_billed(relay, error):
            attempt.is_billed, attempt.error = True, attempt.error or error
            for output in relay.reply.last_pieces() if relay.reply and relay.reply.usage else ():
                self._emit(output)
        elif isinstance(error, UpstreamError) and (attempt.error or not self._adapts(relay, error)):
            try:
                return self._try_later(relay, error)
            except UpstreamError as final:
                attempt.error = attempt.error or final
                attempt.unbilled.append(relay.index)
        elif not relay.is_finished:
            self._waiting.put_back(relay)
        if attempt.error is None:
            return None
        attempt.unbilled += [each.index for each in self._take_waiting(key) + self._backoff.take(key)]
        return None if self._has_calls(key) else self._fail(relay, attempt.error)

    def _note(self, relay: ChatRelay, error: UpstreamError) -> None:
        """A server that chats is not at fault for having no route to rerank, nor for words that it quotes."""
        if error.evidence and relay.draft and error.evidence.lower() in json.dumps(relay.draft.body).lower():
            return
        if isinstance(error, UpstreamDownError):
            self._health.report(error.cause)
        elif not self._tasks or relay.request.params.task in self._tasks:
            self._health.note_call(error)

    def _may_be_billed(self, relay: ChatRelay, error: BaseException) -> bool:
        has_output = bool(relay.reply and (relay.reply.pieces or relay.reply.usage))
        return has_output or not isinstance(error, UpstreamError) or error.may_be_billed

    def _adapts(self, relay: ChatRelay, error: UpstreamError) -> bool:
        """Whether the next call will differ in a way that the refusal asks for."""
        if not (isinstance(error, RefusedError) and error.code != "context_length_exceeded" and relay.draft):
            return False
        changes = self._dialect.suggest(relay.draft, error.words)
        relay.tried |= changes
        relay.adapted_calls += 1
        return bool(changes) and relay.adapted_calls <= MOST_ADAPTED_CALLS

    def _try_later(self, relay: ChatRelay, error: UpstreamError) -> EngineFailure | None:
        """For a call that was not billed. Raises the error that ends the request, if waiting would not help."""
        key = relay.key
        if relay.attempt.error or not isinstance(error, OverloadedError | UpstreamLostError):
            raise error
        if isinstance(error, OverloadedError) or error.retry_after is not None:
            seconds = self._backoff.refused(key, error.status, error.retry_after)
        elif isinstance(error, UpstreamDownError) or self._has_calls(key):
            seconds = FAILURE_SECONDS
        elif self._backoff.failed(key):
            seconds = FAILURE_SECONDS * 2 ** (self._backoff.count_failures(key) - 1)
        else:
            raise DeclinedError(f"failed this request {MAX_FAILURES} times. The last time, it {error.cause}")
        failure = self._put_off(relay, error, seconds, requeues=not (relay.attempt.is_billed or self._has_calls(key)))
        return failure and replace(failure, is_unbilled=True)

    def _fail(self, relay: ChatRelay, error: BaseException) -> EngineFailure:
        key, is_billed = relay.key, relay.attempt.is_billed
        for index in relay.attempt.unbilled if is_billed and not relay.vectors else ():
            self._emit(EngineOutput(key, index, 0, [""], [""], [None], token_count=0, prompt_tokens=0))
        if not isinstance(error, SequenceError):
            return unexpected(key, error)
        failure = error.as_failure(key)
        if isinstance(error, DeclinedError) and not is_billed:
            failure = declined(key, error)
        elif isinstance(error, RefusedError) and error.code == "upstream_error":
            failure = replace(failure, code="invalid_value")  # a body that is refused is the caller's to correct
        elif isinstance(error, UpstreamLostError | OverloadedError):
            failure = replace(failure, message=error.explained(NOT_AGAIN), code="upstream_error")
        return replace(failure, is_unbilled=not is_billed)
