"""Turns a follower into a plain reply, or into a stream of server-sent events."""

from collections.abc import AsyncIterator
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
    error = ending.error or ending.abort_error
    if error is None:
        return JsonResponse(reply, headers=headers)
    status, _ = CODES[error["code"]]
    return JsonResponse({"error": error} | reply, status=status, headers=headers | {"X-Should-Retry": "false"})


def streamed_reply(follower: Follower, format: Format, include_usage: bool) -> StreamingHttpResponse:
    return StreamingHttpResponse(
        _events(follower, format, include_usage),
        content_type="text/event-stream; charset=utf-8",
        headers={"X-Request-Id": follower.public_id, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
    )


async def _events(follower: Follower, format: Format, include_usage: bool) -> AsyncIterator[bytes]:
    def chunks(deltas: list[dict[str, Any]]) -> bytes:
        return b"".join(_event(format.chunk([delta], **({"usage": None} if include_usage else {}))) for delta in deltas)

    unfinished = set(range(len(follower.offsets)))
    yield chunks([opening for index in sorted(unfinished) if (opening := format.opening(index))])  # sends the headers
    async for deltas in follower.deltas(patience=settings.REINS_KEEPALIVE_SECONDS):
        # Some clients time out on a stream that has only comments, so the keep-alive is an empty delta.
        keepalive = [format.delta(min(unfinished), "", None)] if unfinished and not deltas else []
        unfinished -= {delta.index for delta in deltas if delta.finish_reason}
        yield chunks(keepalive + [format.delta(delta.index, delta.text, delta.finish_reason) for delta in deltas])

    ending = follower.final()
    usage = _event(format.chunk([], usage=ending.usage)) if include_usage or ending.abort_reason else b""
    error = ending.error or ending.abort_error
    yield usage + (_event({"error": error}) if error else b"") + b"data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> bytes:
    return f"data: {compact_json(data)}\n\n".encode()
