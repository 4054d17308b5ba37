"""Turns a follower into a plain reply, or into a stream of server-sent events."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from django.conf import settings
from django.http import JsonResponse, StreamingHttpResponse

from requests_app.api.formats import Format
from requests_app.errors import CODES
from requests_app.following.follower import Follower
from requests_app.models.fields import compact_json


async def plain_reply(follower: Follower, format: Format) -> JsonResponse:
    texts: list[list[str]] = [[] for _ in follower.offsets]
    async for deltas in follower.deltas():
        for delta in deltas:
            texts[delta.index].append(delta.text)
    ending = follower.final()
    choices = [
        format.choice(index, "".join(texts[index]), reason) for index, reason in enumerate(ending.finish_reasons)
    ]
    reply, headers = format.reply(choices, ending.usage), {"X-Request-Id": follower.public_id}
    if ending.error is None:
        return JsonResponse(reply, headers=headers)
    status, _ = CODES[ending.error["code"]]
    return JsonResponse({"error": ending.error} | reply, status=status, headers=headers | {"X-Should-Retry": "false"})


def streamed_reply(follower: Follower, format: Format, include_usage: bool) -> StreamingHttpResponse:
    return StreamingHttpResponse(
        _events(follower, format, include_usage),
        content_type="text/event-stream; charset=utf-8",
        headers={"X-Request-Id": follower.public_id, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
    )


async def _events(follower: Follower, format: Format, include_usage: bool) -> AsyncIterator[bytes]:
    no_usage_yet = {"usage": None} if include_usage else {}
    unfinished = set(range(len(follower.offsets)))
    openings = [opening for index in sorted(unfinished) if (opening := format.opening(index))]
    yield _encode(format.chunk([opening], **no_usage_yet) for opening in openings)  # even b"" sends the headers

    async for deltas in follower.deltas(patience=settings.REINS_KEEPALIVE_SECONDS):
        choices = [format.delta(delta.index, delta.text, delta.finish_reason) for delta in deltas]
        if unfinished and not choices:  # some clients time out on a stream that has only comments
            choices = [format.delta(min(unfinished), "", None)]
        unfinished -= {delta.index for delta in deltas if delta.finish_reason}
        chunks = [format.chunk([choice], **no_usage_yet) for choice in choices]
        if chunks and follower.ending and follower.ending.abort_reason and not include_usage:
            # An abort always reports its usage, but this client may read `choices[0]` of every chunk.
            chunks[-1]["usage"] = follower.ending.usage
        yield _encode(chunks)

    ending = follower.final()
    closing = [format.chunk([], usage=ending.usage)] if include_usage else []
    if ending.error:
        closing.append({"error": ending.error})
    yield _encode(closing) + b"data: [DONE]\n\n"


def _encode(events: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"data: {compact_json(event)}\n\n" for event in events).encode()
