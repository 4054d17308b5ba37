import asyncio
import json
import re
from dataclasses import dataclass, replace
from typing import Any

from inference.interface.backend import EngineRequest
from inference.interface.card import GENERATE, ModelCard
from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity, Owner
from inference.interface.output import EngineFailure
from inference.upstream.backoff import FAILURE_SECONDS, FIRST_SECONDS, LONGEST_SECONDS, MAX_FAILURES
from inference.upstream.chat.replies import ChatReply
from inference.upstream.chat.vectors import VectorCalls
from inference.upstream.checker import OutputChecker
from inference.upstream.client import UpstreamClient
from inference.upstream.errors import OverloadedError, UpstreamDownError, UpstreamError, UpstreamLostError
from inference.upstream.health import Health
from inference.upstream.relaying import RelayingEngine, unexpected

MOST_BYTES = 2**24  # of one event, or of the reply for one slice of inputs
CUT_SHORT = "The output so far is kept, since a chat upstream cannot continue it exactly"
TOO_LONG = re.compile(r"context.(length|size|window)|too (long|large|many tokens)", re.IGNORECASE)


@dataclass(eq=False)
class ChatRelay:
    """One choice. Its call is never closed for another user's, since that would lose work that has been paid for."""

    request: EngineRequest
    key: str
    owner: Owner
    index: int
    vectors: VectorCalls | None
    rank: tuple[int, int, int] = (0, 0, 0)
    reply: ChatReply | None = None  # of its latest call
    limit_field: str = ""  # likewise
    refusals: int = 0
    is_finished: bool = False
    can_continue = can_yield = False


class ChatHealth(Health):
    """A hosted API may have no list of models, and may limit its calls. So it is probed only once it is unreachable."""

    def update(self, has_calls: bool, is_stepping: bool) -> None:
        super().update(has_calls=True, is_stepping=is_stepping)

    async def _find_problem(self) -> None:
        try:
            await self._client.fetch(f"{self._client.api}/models")
        except UpstreamError as error:
            self.report(error.cause if isinstance(error, UpstreamDownError) else None)
        else:
            self.report(None)


class ChatUpstreamEngine(RelayingEngine[ChatRelay]):
    """The EngineBackend that forwards each request's texts, with one call for each choice."""

    tokenizer = None

    def __init__(
        self, loop: asyncio.AbstractEventLoop, client: UpstreamClient, model: str, card: ModelCard, max_sequences: int
    ) -> None:
        super().__init__(loop, ChatHealth(loop, client, model), max_sequences)
        self.card, self._client, self._model, self._checker = card, client, model, OutputChecker()
        self._limit_field = "max_tokens"  # Ollama knows only this, and OpenAI's reasoning models refuse it
        self._with_output: set[str] = set()  # the keys of the requests that no other engine could take over

    def capacity(self) -> Capacity:
        """While its upstream refuses calls, it claims one request at a time, and leaves the rest to other engines."""
        capacity = super().capacity()
        if not self._backoff.is_refusing:
            return capacity
        return replace(capacity, sequences=min(capacity.sequences, 1 - len(self._waiting)), idle=False)

    def add(self, request: EngineRequest) -> EngineFailure | None:
        generates = request.params.task == GENERATE
        if generates and any(choice.pieces for choice in request.choices):
            return EngineFailure(request.key, "final", f"The engine stopped mid-stream. {CUT_SHORT}.", "upstream_error")
        for choice in request.choices:
            relay = ChatRelay(
                request, request.key, request.owner, choice.index, None if generates else VectorCalls(request)
            )
            self._waiting.add(relay, request.priority)
        return None

    def abort(self, key: str) -> None:
        super().abort(key)
        self._with_output.discard(key)

    async def _call(self, relay: ChatRelay) -> None:
        if vectors := relay.vectors:
            body = self._encode(vectors.next_body())
            output = vectors.take(await self._client.compute(self._client.api + vectors.path, body, MOST_BYTES))
        else:
            output = (await self._stream(relay)).finish()
            await self._checker.require_matches(output.checks)
        self._backoff.accepted(relay.key)
        self._with_output.add(relay.key)
        relay.is_finished = output.finish_reason is not None
        self._emit(output)

    async def _stream(self, relay: ChatRelay) -> ChatReply:
        params, relay.limit_field = relay.request.params, self._limit_field
        body: dict[str, Any] = (params.forwarded or {}) | {"stream": True, "stream_options": {"include_usage": True}}
        thinking = body.pop("reins_thinking", {"enabled": True})
        if effort := thinking.get("effort") if thinking["enabled"] else "none":
            body["reasoning_effort"] = effort
        body |= {relay.limit_field: params.max_tokens} if params.max_tokens else {}
        body |= {"seed": body["seed"] ^ relay.index} if "seed" in body else {}  # or all choices would be the same
        reply = relay.reply = ChatReply(relay.request, relay.index)
        try:
            path = f"{self._client.api}/chat/completions"
            async with self._client.stream(path, self._encode(body), MOST_BYTES) as events:
                async for event in events:
                    if output := reply.take(event):
                        self._backoff.accepted(relay.key)
                        self._with_output.add(relay.key)
                        self._emit(output)
        except UpstreamLostError:
            if reply.reason is None:  # otherwise only the counts are lost
                raise
        return reply

    def _encode(self, body: dict[str, Any]) -> bytes:
        return json.dumps({"model": self._model} | body).encode()

    def _end_call(self, relay: ChatRelay, error: BaseException | None) -> EngineFailure | None:
        if error is None or self._adapts_to(relay, error):
            if not relay.is_finished:
                self._waiting.put_back(relay)
            return None
        if not isinstance(error, UpstreamError):
            return error.as_failure(relay.key) if isinstance(error, SequenceError) else unexpected(relay.key, error)
        is_passing = isinstance(error, OverloadedError | UpstreamLostError) and error.own_code != "insufficient_quota"
        if not is_passing:
            return _refusal(relay.key, error)
        if relay.reply and relay.reply.pieces:
            return EngineFailure(relay.key, "final", f"{CUT_SHORT}. {error}", "upstream_error")
        return self._try_later(relay, error)

    def _adapts_to(self, relay: ChatRelay, error: BaseException) -> bool:
        is_refusal = isinstance(error, UpstreamError) and error.status == 400 and relay.limit_field == "max_tokens"
        if adapts := is_refusal and bool(re.search(r"\bmax_tokens\b.*max_completion_tokens.*instead", str(error))):
            self._limit_field = "max_completion_tokens"
        return adapts

    def _try_later(self, relay: ChatRelay, error: UpstreamError) -> EngineFailure | None:
        """A request with no output goes back to the queue, where an engine with another upstream may claim it."""
        key, relay.refusals = relay.key, relay.refusals + 1
        if isinstance(error, UpstreamDownError):
            self._health.report(error.cause)
            if key in self._with_output and not relay.vectors:
                return EngineFailure(key, "final", f"{CUT_SHORT}. {error}", "upstream_error")
            return EngineFailure(key, "blameless", str(error))
        if isinstance(error, OverloadedError) or error.retry_after is not None:
            tries = min(16, int(key.rpartition("/")[2]) + relay.refusals - 2)
            asked = min(FIRST_SECONDS * 2**tries, LONGEST_SECONDS) if error.retry_after is None else error.retry_after
            seconds = self._backoff.refused(key, error.status, asked)
        elif self._backoff.failed(key, has_progressed=False):
            seconds = FAILURE_SECONDS * 2 ** (self._backoff.count_failures(key) - 1)
        else:
            message = f"The upstream failed this request {MAX_FAILURES} times. The last time, it {error.cause}."
            return EngineFailure(key, "final", message, "upstream_error")
        if key not in self._with_output:
            return EngineFailure(key, "blameless", str(error), retry_after=seconds)
        self._backoff.delay([relay], seconds)
        return None


def _refusal(key: str, error: UpstreamError) -> EngineFailure:
    """A body that the upstream refuses is the caller's to correct. Its words about a key may quote part of that key."""
    if error.status == 401:
        return EngineFailure(key, "final", "The upstream answered 401, so it does not accept Reins's key.", error.code)
    if error.status not in (400, 413, 422):
        return error.as_failure(key)
    is_too_long = TOO_LONG.search(f"{error.own_code} {error.cause}")
    return EngineFailure(key, "final", str(error), "context_length_exceeded" if is_too_long else "invalid_value")
