"""/v1/responses."""

from collections.abc import AsyncIterator
from typing import Any

from django.conf import settings
from django.http import HttpResponseBase, JsonResponse
from rest_framework.response import Response

from requests_app.admission.calls import Call
from requests_app.api.base import ApiView
from requests_app.api.control.records import abort_one
from requests_app.api.generation import GenerationView
from requests_app.api.openai import replies
from requests_app.api.openai.responses import stored
from requests_app.api.openai.responses.builder import ResponseBuilder
from requests_app.api.openai.responses.items import Event
from requests_app.core import database, threads
from requests_app.core.errors import invalid, quoted
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.streaming.connection import ClientConnection
from requests_app.streaming.subscription import Subscription


class ResponsesView(GenerationView):
    endpoint = Request.Endpoint.RESPONSES

    async def answer(self, call: Call, row: Request, subscription: Subscription) -> HttpResponseBase:
        builder = ResponseBuilder(row, call.body)
        if call.body.get("stream") is True:
            return replies.event_stream(_events(builder, subscription), row.public_id)
        if row.background:  # a retry may have joined one that has got further
            is_new = row.status == Request.Status.QUEUED and not row.attempts
            reply = builder.live("queued") if is_new else await threads.reading.run(_read, self, row.public_id)
            return JsonResponse(reply, headers={"X-Request-Id": row.public_id})
        async for deltas in subscription.deltas():
            builder.take(piece for delta in deltas for piece in delta.pieces)
        builder.end(subscription.final())
        return replies.ended(subscription, builder.final(subscription.final()))


class ResponseView(ApiView):
    def get(self, request: Any, public_id: str) -> HttpResponseBase:
        streams = request.query_params.get("stream", "false").lower()
        after = request.query_params.get("starting_after", "-1")
        if streams not in ("true", "false"):
            raise invalid("stream", f"must be true or false, not {quoted(streams)}")
        if not (after == "-1" or (after.isdecimal() and len(after) < 19)):
            raise invalid("starting_after", f"must be an event's `sequence_number`, not {quoted(after)}")
        if streams == "false":
            return Response(_read(self, public_id))
        row = stored.find(self.caller.visible(), self.caller, public_id)
        return replies.event_stream(_resume(request.scope["tether"], row, int(after)), public_id)


class CancelView(ApiView):
    post_threads = threads.aborts

    def post(self, request: Any, public_id: str) -> Response:
        stored.find(self.caller.visible(), self.caller, public_id)
        abort_one(self, public_id)
        return Response(_read(self, public_id))


def _read(view: ApiView, public_id: str) -> dict[str, Any]:
    with database.read_snapshot():
        return stored.response(stored.find(view.caller.visible(), view.caller, public_id))


async def _resume(tether: ClientConnection, row: Request, after: int) -> AsyncIterator[bytes]:
    """Every event is made again, and those that the client has are left out. Leaving aborts nothing."""
    async for data in _events(ResponseBuilder(row, row.body.input or {}), tether.attach(row.public_id, [0]), after):
        yield data


async def _events(builder: ResponseBuilder, subscription: Subscription, after: int = -1) -> AsyncIterator[bytes]:
    def encode(events: list[Event]) -> bytes:
        wanted = (event for event in events if event["sequence_number"] > after)
        return "".join(f"event: {event['type']}\ndata: {compact_json(event)}\n\n" for event in wanted).encode()

    yield encode(builder.begin())
    async for deltas in subscription.deltas(patience=settings.REINS_KEEPALIVE_SECONDS):
        # With nothing to say it sends a comment: an event would take a number that a later reading could not repeat.
        yield encode(builder.take(piece for delta in deltas for piece in delta.pieces)) or b": waiting\n\n"
    yield encode(builder.end(subscription.final()))
