"""/v1/responses: its protocol and its routes."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.http import HttpResponseBase
from rest_framework.response import Response

from requests_app.admission import catalog
from requests_app.admission.requests import GenerationRequest, RequestContext
from requests_app.api import replies
from requests_app.api.aborts import NoteBody, abort_one
from requests_app.api.base import ApiView, GenerationView
from requests_app.api.event_streams import EventStream, build, encode_stream, size_of
from requests_app.api.openai.choices import OpenAIProtocol
from requests_app.api.openai.responses import open_responses, stored_logprobs
from requests_app.api.openai.responses.builder import WARM_UP, ResponseBuilder, build_stored, find_stored, stored_fields
from requests_app.api.openai.responses.history import CONVERSATION_ID
from requests_app.api.openai.responses.input import ResponseBody, ResponseOptions
from requests_app.api.openai.responses.items import PLACEHOLDER
from requests_app.api.openai.responses.repeated import KeptFields, conversation_in, repeated_in
from requests_app.api.protocol import Json
from requests_app.api.schemas import BOOLEAN, EVENTS, INTEGER, TEXT, literal, named, obj, operation
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text, threads
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.core.reply_memory import Meter
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.operations import deleting
from requests_app.streaming.broker import ChoiceUpdate, Subscription


class ResponsesProtocol(OpenAIProtocol):
    endpoint, id_prefix = Request.Endpoint.RESPONSES, "resp_"
    placeholder, repeats_output = PLACEHOLDER, True

    def __init__(self, follows_specification: bool = False, starting_after: int = -1) -> None:
        """To resume a stream, give the number of the last event that the client has, and call `repeat`."""
        self._follows_specification, self._starting_after = follows_specification, starting_after
        self._plain_event: Json = {}  # The events for plain text differ from it only in their text and their number.

    def repeat(self, fields: Json) -> None:
        self._fields = KeptFields(fields)
        self.repeated_size = self._fields.size // 100

    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        fields, named_id = body if isinstance(body, dict) else {}, conversation_in(body) or ""
        conversation = named_id if CONVERSATION_ID.fullmatch(named_id) else None  # `parse` checks whose it is
        self.id_prefix = WARM_UP if fields.get("generate") is False else ResponsesProtocol.id_prefix
        context = replace(context, background=fields.get("background") is True, conversation=conversation)
        previous = fields.get("previous_response_id") or None  # `parse` checks this too, before it is stored
        return super().identify(replace(context, continues=previous), body)

    def parse(self, context: RequestContext) -> GenerationRequest:
        self._caller = context.caller
        self.streams = ResponseOptions.read(context.body).stream
        model_defaults = {}
        with suppress(ApiError):  # Admission reports that.
            model_defaults = catalog.resolve(context.model).card.defaults
        self.repeat(repeated_in(context.body, model_defaults))
        return ResponseBody.read(context.body).translate(context)

    def begin(self, request: Request) -> list[str]:
        self._builder = ResponseBuilder(request, self._fields.read)
        return self._frames(self._builder.begin())

    def encode(self, subscription: Subscription, updates: list[ChoiceUpdate]) -> list[str]:
        pieces = [piece for update in updates for piece in update.pieces]
        texts = [text for text, _ in pieces if text]
        if any(marks for _, marks in pieces) or not (plain := self._builder.add_plain(texts)):
            return self._frames(self._builder.add(pieces))
        event, numbers = plain
        if event != self._plain_event:
            frame = self._frame(event | {"sequence_number": 0})
            self._plain_event, self._plain_parts = event, frame.partition('"","sequence_number":0')
        before, _, after = self._plain_parts
        return [
            f'{before}{compact_json(text)},"sequence_number":{number}{after}'
            for number, text in zip(numbers, texts, strict=True)
            if number > self._starting_after
        ]

    def keep_alive(self) -> list[str]:
        """It sends a comment. An event would take a sequence number, which a resumed stream could not reproduce."""
        return [": waiting\n\n"]

    def finish(self, subscription: Subscription) -> list[str]:
        frames = self._frames(self._builder.end(subscription.result()))
        return [*frames, open_responses.END] if self._follows_specification else frames

    async def reply(self, request: Request, subscription: Subscription) -> Json:
        response = await self._response(request, subscription)
        return open_responses.response(response) if self._follows_specification else response

    async def _response(self, request: Request, subscription: Subscription) -> Json:
        builder, total = ResponseBuilder(request, self._fields.read), self.repeated_size
        if request.background:
            if request.status == Request.Status.QUEUED and not request.attempts:
                return await build(total, builder.live, "queued")
            return await threads.reading.run(_read, self._caller, request.public_id, Meter())  # a retry has joined it
        async for updates in subscription.updates():
            total += (size := size_of(updates))
            await build(size, builder.add, [piece for update in updates for piece in update.pieces])
        await build(total, builder.end, subscription.result())
        return await build(total, builder.ended, subscription.result())

    def _frames(self, events: list[Json]) -> list[str]:
        events = open_responses.events(events) if self._follows_specification else events
        return [self._frame(event) for event in events if event["sequence_number"] > self._starting_after]

    def _frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {encode_event(event)}\n\n"


@operation(
    "respond", "Create a response", named("Response"), ResponseBody, {"input": "Hi"}, streams=EVENTS, admits=True
)
class ResponsesView(GenerationView):
    protocol = ResponsesProtocol

    def new_protocol(self) -> ResponsesProtocol:
        return ResponsesProtocol(open_responses.HEADER in self.request.headers)

    async def post(self, request: Any) -> HttpResponseBase:
        reply = await super().post(request)
        return stored_logprobs.fill_reply(self.caller.user.pk, reply)


class ResponseView(ApiView):
    @operation(
        "read_response",
        "Read a response, or resume its stream",
        named("Response"),
        streams=EVENTS,
        query={"stream": {"type": "boolean"}, "starting_after": INTEGER | {"minimum": 0}},
    )
    def get(self, request: Any, public_id: str) -> HttpResponseBase:
        streams = request.query_params.get("stream", "false").lower()
        after = request.query_params.get("starting_after", "-1")
        if streams not in ("true", "false"):
            raise invalid("stream", f"must be true or false, not {quoted(streams)}")
        if not (after == "-1" or (after.isdecimal() and len(after) < 19)):
            raise invalid("starting_after", f"must be an event's `sequence_number`, not {quoted(after)}")
        if streams == "false":
            return _reply(self, public_id)
        row = find_stored(self.caller.visible(), self.caller, public_id)
        protocol = ResponsesProtocol(open_responses.HEADER in request.headers, int(after))
        protocol.repeat(stored_fields(row, Meter()))

        async def resume() -> AsyncIterator[bytes]:
            # Every event is built again, and those that the client has are left out. Subscribing needs the event loop.
            subscription = request.scope["connection"].attach(public_id, [0])
            async for data in encode_stream(protocol, row, subscription):
                yield data

        return EventStream(stored_logprobs.fill_stream(self.caller.user.pk, resume()), {"X-Request-Id": public_id})

    @operation(
        "delete_response",
        "Delete a response's texts",
        obj(id=TEXT, object=literal("response.deleted"), deleted=BOOLEAN),
    )
    def delete(self, request: Any, public_id: str) -> Response:
        responses = Request.objects.filter(public_id=public_id, endpoint=Request.Endpoint.RESPONSES)
        if (row := responses.filter(self.caller.scope()).first()) is None:
            if responses.filter(self.caller.within("view_request")).exists():
                raise ApiError("permission_denied", "You may see this response, but only its owner may delete it.")
            raise ApiError("not_found", f"There is no response {quoted(public_id)}.")
        deleting.delete_response(row, self.caller)
        return Response({"id": public_id, "object": "response.deleted", "deleted": True})


class CancelView(ApiView):
    post_threads = threads.aborts

    @operation("cancel_response", "Abort a response", named("Response"), NoteBody)
    def post(self, request: Any, public_id: str) -> HttpResponseBase:
        find_stored(self.caller.visible(), self.caller, public_id)
        abort_one(self, public_id)
        return _reply(self, public_id, is_held=True)  # With `store: false`, this is its last reply.


class UnsupportedView(ApiView):
    """The routes of OpenAI's that would otherwise be taken for a response's id."""

    def post(self, request: Any, name: str) -> Response:
        advice = "Send a summary as the next `input`" if name == "compact" else "A warm-up's `usage` has the count"
        raise ApiError("unsupported_feature", f"Reins does not support /v1/responses/{name}. {advice}.")


def encode_event(event: Json) -> str:
    """Any event but a delta can hold the whole output, or the fields that the response repeats."""
    return compact_json(event) if "delta" in event else json_text.dumps(event)


def _reply(view: ApiView, public_id: str, is_held: bool = False) -> HttpResponseBase:
    caller, follows_specification = view.caller, open_responses.HEADER in view.request.headers

    def text(meter: Meter) -> Iterator[str]:
        response = _read(caller, public_id, meter, is_held)
        response = open_responses.response(response) if follows_specification else response
        return stored_logprobs.fill(json_text.pieces(response), meter)

    return replies.json_reply(caller.user.pk, text)


def _read(caller: Caller, public_id: str, meter: Meter, is_held: bool = False) -> Json:
    with database.read_snapshot():
        request = find_stored(caller.visible(), caller, public_id, is_held=is_held)
        return build_stored(request, stored_fields(request, meter), meter)
