"""Turns a follower into a plain reply, or into a stream of server-sent events."""

import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

from django.conf import settings
from django.http import JsonResponse, StreamingHttpResponse

from requests_app.api.openai.formats import Format
from requests_app.core.errors import CODES
from requests_app.lifecycle.pieces import OutputDelta, Piece
from requests_app.models.fields import compact_json
from requests_app.streaming.subscription import Subscription


async def plain_reply(subscription: Subscription, format: Format) -> JsonResponse:
    pieces: list[list[Piece]] = [[] for _ in subscription.offsets]
    async for deltas in subscription.deltas():
        for delta in deltas:
            pieces[delta.index] += delta.pieces
    ending = subscription.final()
    choices = [format.choice(i, OutputDelta.of(pieces[i]), reason) for i, reason in enumerate(ending.finish_reasons)]
    return ended(subscription, format.reply(choices, ending.usage))


def ended(subscription: Subscription, reply: dict[str, Any]) -> JsonResponse:
    """If the request's ending is an error, the reply stands beside it."""
    error, headers = subscription.final().error, {"X-Request-Id": subscription.public_id}
    if error is None:
        return JsonResponse(reply, headers=headers)
    status, _ = CODES[error["code"]]
    return JsonResponse(reply | {"error": error}, status=status, headers=headers | {"X-Should-Retry": "false"})


def streamed_reply(subscription: Subscription, format: Format, include_usage: bool) -> StreamingHttpResponse:
    return event_stream(_events(subscription, format, include_usage), subscription.public_id)


def event_stream(events: AsyncIterator[bytes], public_id: str) -> StreamingHttpResponse:
    headers = {"X-Request-Id": public_id, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingHttpResponse(events, content_type="text/event-stream; charset=utf-8", headers=headers)


async def _events(subscription: Subscription, format: Format, include_usage: bool) -> AsyncIterator[bytes]:
    no_usage_yet = {"usage": None} if include_usage else {}
    unfinished = set(range(len(subscription.offsets)))
    openings = [opening for index in sorted(unfinished) if (opening := format.opening(index))]
    yield _encode(format.chunk([opening], **no_usage_yet) for opening in openings)  # even b"" sends the headers

    patience, sent_at = settings.REINS_KEEPALIVE_SECONDS, time.monotonic()
    async for deltas in subscription.deltas(patience):
        choices = [
            c for d in deltas if d.is_news for c in format.deltas(d.index, OutputDelta.of(d.pieces), d.finish_reason)
        ]
        if not choices:  # it is queued, or in the middle of a tool call
            if not unfinished or (deltas and time.monotonic() - sent_at < patience):
                continue
            choices = format.deltas(min(unfinished), OutputDelta(), None)  # some clients time out on mere comments
        sent_at = time.monotonic()
        unfinished -= {delta.index for delta in deltas if delta.finish_reason}
        chunks = [format.chunk([choice], **no_usage_yet) for choice in choices]
        if subscription.ending and subscription.ending.abort_reason and not include_usage:
            # An abort always reports its usage, but this client may read `choices[0]` of every chunk.
            chunks[-1]["usage"] = subscription.ending.usage
        yield _encode(chunks)

    ending = subscription.final()
    closing = [format.chunk([], usage=ending.usage)] if include_usage else []
    if ending.error:
        closing.append({"error": ending.error})
    yield _encode(closing) + b"data: [DONE]\n\n"


def _encode(events: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"data: {compact_json(event)}\n\n" for event in events).encode()
