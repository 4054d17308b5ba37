"""Puts a long response's logprobs into its text as that is sent, by reading them again from the stored output.

A response repeats all of its logprobs in its last events, and they take kilobytes a token. So `OutputItems` keeps only
a few, and past that leaves a placeholder where each list belongs.
"""

import re
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from django.http import HttpResponseBase, StreamingHttpResponse

from requests_app.api import replies
from requests_app.api.event_streams import EventStream
from requests_app.api.openai.responses.items import PLACEHOLDER, OutputItems
from requests_app.core import limits
from requests_app.core.errors import texts_blanked
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs
from requests_app.models import Request

_PLACEHOLDERS = re.compile(rf'"{PLACEHOLDER} (\S+) ([0-9]+) ([0-9]+)"')
_PLACEHOLDER_BYTES = PLACEHOLDER.encode()


def fill(parts: Iterable[str], meter: Meter) -> Iterator[str]:
    """No part may end inside a JSON string."""
    for text in parts:
        start = 0
        for found in _PLACEHOLDERS.finditer(text):
            yield text[start : found.start()]
            entries = islice(_read(found[1], int(found[2]), meter), int(found[3]))
            yield from replies.json_list(replies.in_groups(entries, 32), meter)
            start = found.end()
        yield text[start:]


def fill_reply(user: int, reply: Any) -> HttpResponseBase:
    if isinstance(reply, EventStream):
        reply.complete_with(partial(fill_stream, user))
    elif reply.streaming:
        reply.streaming_content = fill_stream(user, reply.streaming_content)
    elif _PLACEHOLDER_BYTES in reply.content:
        blocks = replies.stream(user, partial(fill, [reply.content.decode()]))
        return StreamingHttpResponse(blocks, status=reply.status_code, headers=reply.headers)
    return reply


async def fill_stream(user: int, events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for data in events:
        if _PLACEHOLDER_BYTES in data:
            async for block in replies.stream(user, partial(fill, [data.decode()])):
                yield block
        else:
            yield data


def fill_frame(frame: str) -> str:
    """A websocket's frame is held whole. If its logprobs would make it larger than a body may be, they are null."""
    parts, size = [], 0
    for part in fill([frame], Meter()):
        parts.append(part)
        if (size := size + len(part)) > limits.BODY_BYTES:
            return _PLACEHOLDERS.sub("null", frame)
    return "".join(parts)


def _read(public_id: str, item: int, meter: Meter) -> Iterator[dict[str, Any]]:
    """Builds the events again, and yields the logprobs of one item's deltas."""
    if (request := Request.objects.filter(public_id=public_id).first()) is None:
        raise texts_blanked(public_id)
    [choice], items = outputs.stored_choices([request.pk])[request.pk], OutputItems(public_id)
    for piece in outputs.each_piece(choice, not request.is_live, meter):
        for event in items.add(piece):
            if (event["type"], event["output_index"]) == ("response.output_text.delta", item):
                yield from event["logprobs"]
