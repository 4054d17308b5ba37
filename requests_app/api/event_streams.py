"""Sends a request's output as server-sent events, or as lines of JSON.

While its client keeps up, a stream is written from the broker's own callback, and its task sleeps from the first
event to the last. The task takes over for whatever must wait: a slow client, a large update, or a silence.
"""

import asyncio
import time
import typing
from collections.abc import AsyncIterator, Callable
from json.encoder import encode_basestring_ascii
from typing import Any, TypeVar

from django.conf import settings
from django.http import StreamingHttpResponse

from requests_app.api.protocol import Protocol
from requests_app.core import threads
from requests_app.models import Request
from requests_app.streaming.answering import learn_model
from requests_app.streaming.broker import ChoiceUpdate, Subscription

T = TypeVar("T")

INLINE_SIZE = 300  # about a millisecond of encoding, in the units of `size_of`


class Outlet(typing.Protocol):
    """The body of an HTTP reply that has started. The server offers one if no middleware changes that body."""

    @property
    def is_clear(self) -> bool:
        """Whether all that was written has left."""

    def write(self, data: bytes) -> None: ...

    def finish(self, data: bytes) -> None: ...


class EventStream(StreamingHttpResponse):
    _iterator: Any

    def __init__(self, events: AsyncIterator[bytes], headers: dict[str, str], kind: str = Protocol.stream_type) -> None:
        fixed = {"Content-Type": kind, "Cache-Control": "no-cache"}
        super().__init__(events, headers=headers | fixed | {"X-Accel-Buffering": "no"})
        self._events = events

    def __aiter__(self) -> Any:
        """Django would pass each event through two more generators."""
        return self._events if self.is_unchanged else super().__aiter__()

    @property
    def is_unchanged(self) -> bool:
        """Whether no middleware has replaced its content."""
        return self._iterator is self._events

    def complete_with(self, complete: Callable[[AsyncIterator[bytes]], AsyncIterator[bytes]]) -> None:
        """`complete` may change only the frames that have the protocol's `placeholder`."""
        self.streaming_content = self._events = complete(self._events)


async def encode_stream(
    protocol: Protocol, request: Request, subscription: Subscription, scope: dict[str, Any] | None = None
) -> AsyncIterator[bytes]:
    """By the time that it starts, the call's ASGI `scope` may have an `outlet`."""
    outlet: Outlet | None = scope.get("outlet") if scope else None
    stream = _Stream(protocol, subscription, outlet, protocol.repeated_size + request.choice_count)
    if protocol.repeats_prompts:  # Until it has output, it may be prepared again, for a model with another tokenizer.
        yield b""
        async for filler in _until_model_is_known(protocol, request, subscription, always=True):
            yield filler
        await threads.streaming.run(protocol.read_prompts, request)
    elif request.fallbacks and not request.background:  # The first event names the model.
        yield b""
        async for filler in _until_model_is_known(protocol, request, subscription):
            yield filler
    yield "".join(await build(stream.total, protocol.begin, request)).encode()  # Even an empty chunk sends the headers.
    if request.fallbacks:
        async for filler in _until_model_is_known(protocol, request, subscription):
            yield filler
    subscription.relay = stream if outlet else None
    while not subscription.final:
        await subscription.wait(until=stream.sent_at + stream.interval)
        if stream.taken is None and not stream.text:
            if subscription.final:  # The relay has sent the end.
                return
            stream.taken = subscription.take()
        if text := stream.text or await build(stream.size, stream.encode):
            stream.text = ""
            yield text.encode()
        if subscription.has_updates:
            await asyncio.sleep(0)


async def _until_model_is_known(
    protocol: Protocol, request: Request, subscription: Subscription, always: bool = False
) -> AsyncIterator[bytes]:
    while not await learn_model(request, subscription, time.monotonic() + settings.REINS_KEEPALIVE_SECONDS, always):
        yield protocol.filler


class _Stream:
    """Encodes a subscription's updates, and is its relay."""

    def __init__(self, protocol: Protocol, subscription: Subscription, outlet: Any, total: int) -> None:
        self._protocol, self._subscription, self._outlet = protocol, subscription, outlet
        self.interval: float = settings.REINS_KEEPALIVE_SECONDS
        self.sent_at = time.monotonic()
        self.total = total  # of all that the closing frames may repeat, in the units of `size_of`
        # What the relay leaves for the task: updates that are too large to encode at once, or frames to complete.
        self.taken: list[ChoiceUpdate] | None = None
        self.text = ""

    @property
    def size(self) -> int:
        """How much work `encode` would be."""
        return size_of(self.taken or []) + (self.total if self._subscription.final else 0)

    def encode(self) -> str:
        """The frames for the updates that were taken. The last ones share a write with the closing frames."""
        updates, self.taken, subscription = self.taken, None, self._subscription
        frames = self._protocol.encode(subscription, updates) if updates else []
        if subscription.final:
            return "".join(frames + self._protocol.finish(subscription))
        if updates and self._protocol.repeats_output:
            self.total += size_of(updates)
        # There is nothing to send while the request is queued, or in the middle of a tool call.
        if frames or time.monotonic() - self.sent_at >= self.interval:
            frames, self.sent_at = frames or self._protocol.keep_alive(), time.monotonic()
        return "".join(frames)

    def send_text(self, text: str) -> bool:
        if not ((around := self._protocol.around_text) and self._outlet.is_clear):
            return False
        if text:
            self._outlet.write(encode_basestring_ascii(text).encode().join(around))
            self.sent_at = time.monotonic()
        return True

    def send_updates(self) -> bool:
        if not self._outlet.is_clear:
            return False
        self.taken = self._subscription.take()
        if self.size > INLINE_SIZE:
            return False
        text = self.encode()
        if self._protocol.placeholder and self._protocol.placeholder in text:
            self.text = text
            return False
        if self._subscription.final:
            self._outlet.finish(text.encode())
        elif text:
            self._outlet.write(text.encode())
        return not self._subscription.has_updates


def size_of(updates: list[ChoiceUpdate]) -> int:
    """How many pieces and logprobs there are to encode."""
    size = len(updates)
    for update in updates:
        for _, marks in update.pieces:
            logprobs = marks and marks.get("logprobs")
            size += len(logprobs) * (1 + len(logprobs[-1][2])) if logprobs else 1
            if marks and "prompt_logprobs" in marks:
                size += len(marks["prompt_logprobs"]) * len(marks["prompt_logprobs"][-1])
    return size


async def build(size: int, make: Callable[..., T], *args: Any) -> T:
    """Builds a small part of a reply at once, and a large one off the event loop, on its user's time."""
    return make(*args) if size <= INLINE_SIZE else await threads.encoding.run_unchecked(make, *args)
