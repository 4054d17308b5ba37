"""/api/requests/: the record, and background requests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from django.http import HttpResponseBase

from requests_app.admission import calls
from requests_app.admission.requests import RequestContext
from requests_app.api import replies
from requests_app.api.aborts import NoteBody, abort_one
from requests_app.api.base import ApiView
from requests_app.api.control import pages, stored_records
from requests_app.api.control.filters import RequestFilters
from requests_app.api.control.serializers import summaries
from requests_app.api.openai.choices import ChatOrCompletionProtocol
from requests_app.api.schemas import HELLO, PAGING, array, named, operation, page, results
from requests_app.auth.callers import Caller
from requests_app.core import threads
from requests_app.core.errors import ApiError, no_such_request
from requests_app.core.reply_memory import Meter
from requests_app.models import Request

_ONE_BODY = {"anyOf": [named("ChatBody"), named("CompletionBody")]}


class BackgroundProtocol(ChatOrCompletionProtocol):
    """Takes one body or a list of them. The requests need no client, and the reply is their records."""

    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        """A list that is refused is recorded under the names that its first item gives."""
        first = body[0] if isinstance(body, list) and body else body
        return replace(super().identify(replace(context, background=True), first), body=body)

    def add_requests(self, call: calls.Call, context: RequestContext) -> None:
        if not call.is_list:
            return super().add_requests(call, context)
        if not (bodies := call.context.body):
            raise ApiError("invalid_value", "The list of bodies is empty.")
        calls.check_size(len(bodies), len(bodies))
        for index, body in enumerate(bodies):
            try:
                request = self.parse(self.identify(context, body))
            except ApiError as error:
                raise error.within(index) from None
            call.add(request)


class RequestsView(ApiView):
    @operation("list_requests", "List requests", page(named("Summary")), filters=RequestFilters, query=PAGING)
    def get(self, request: Any) -> HttpResponseBase:
        chosen = RequestFilters.read(request.query_params, self.caller.visible(), pages.PARAMETERS)

        def describe(pks: Sequence[int]) -> list[Any]:
            """A large page is read as it is sent, so it leaves out a request that has since stopped matching."""
            rows = summaries(chosen.qs.starting_from(Request.objects.filter(pk__in=pks)), self.caller)
            return [row.fields for row in sorted(rows, key=lambda row: (row.created_at, row.pk), reverse=True)]

        return pages.page(chosen.parts(self.caller.reach("view_request")), request, describe)

    @operation(
        "submit",
        "Run a body, or a list of them, in the background",
        {"anyOf": [named("Record"), results(named("Record"))]},
        {"anyOf": [_ONE_BODY, array(_ONE_BODY)]},
        HELLO,
        status=202,
        admits=True,
    )
    async def post(self, request: Any) -> HttpResponseBase:
        return await threads.reading.run(self._reply, *await self._admit())

    async def _admit(self) -> tuple[list[Request], bool]:
        call = await self.read_call(BackgroundProtocol())
        return await calls.admit(call), call.is_list

    def _reply(self, admitted: list[Request], is_list: bool) -> HttpResponseBase:
        caller, pks, public_id = self.caller, [row.pk for row in admitted], admitted[0].public_id
        if not is_list:
            location = f"{self.request.META['SCRIPT_NAME']}/api/requests/{public_id}/"
            return _record_reply(caller, pks[0], public_id, 202, {"X-Request-Id": public_id, "Location": location})

        def build(meter: Meter) -> Iterator[str]:
            yield '{"results":'
            yield from replies.joined(stored_records.encode_each(pks, caller, stored_records.as_json, meter))
            yield "}"

        return replies.json_reply(caller.user.pk, build, 202)


class RecordView(ApiView):
    @operation("read_request", "Read a request's record", named("Record"))
    def get(self, request: Any, public_id: str) -> HttpResponseBase:
        return _record(self.caller, public_id)


class RecordAbortView(ApiView):
    post_threads = threads.aborts

    @operation("abort_request", "Abort a request", named("Record"), NoteBody)
    def post(self, request: Any, public_id: str) -> HttpResponseBase:
        abort_one(self, public_id)
        return _record(self.caller, public_id)


def _record(caller: Caller, public_id: str) -> HttpResponseBase:
    if (pk := caller.visible().filter(public_id=public_id).values_list("pk", flat=True).first()) is None:
        raise no_such_request(public_id)
    return _record_reply(caller, pk, public_id)


def _record_reply(
    caller: Caller, pk: int, public_id: str, status: int = 200, headers: dict[str, str] | None = None
) -> HttpResponseBase:
    def build(meter: Meter) -> Iterator[str]:
        if (parts := next(stored_records.encode_each([pk], caller, stored_records.as_json, meter), None)) is None:
            raise no_such_request(public_id)
        return parts

    return replies.json_reply(caller.user.pk, build, status, headers)
