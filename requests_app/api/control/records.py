"""/api/requests/: the record, and background requests."""

import asyncio
from dataclasses import replace
from typing import Any

from django.http import JsonResponse
from rest_framework.response import Response

from requests_app.admission import calls
from requests_app.admission.prepare import RequestContext
from requests_app.api.aborts import NoteBody, abort_one
from requests_app.api.base import ApiView
from requests_app.api.control import pages
from requests_app.api.control.filters import RequestFilters
from requests_app.api.control.serializers import SummarySerializer, records
from requests_app.api.openai.choices import ChatOrCompletionProtocol
from requests_app.api.schemas import HELLO, PAGING, array, named, operation, page, results
from requests_app.auth.callers import Caller
from requests_app.core import threads
from requests_app.core.errors import ApiError, no_such_request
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
    def get(self, request: Any) -> Response:
        chosen = RequestFilters.read(request.query_params, self.caller.visible(), pages.PARAMETERS)
        return pages.page(chosen.qs.prefetch_related("user", "key"), request, SummarySerializer)

    @operation(
        "submit",
        "Run a body, or a list of them, in the background",
        {"anyOf": [named("Record"), results(named("Record"))]},
        {"anyOf": [_ONE_BODY, array(_ONE_BODY)]},
        HELLO,
        status=202,
        admits=True,
    )
    async def post(self, request: Any) -> JsonResponse:
        """The shield lets a client send a background request and leave at once."""
        return await asyncio.shield(self._submit())

    async def _submit(self) -> JsonResponse:
        call = await self.read_call(BackgroundProtocol())
        admitted = await calls.admit(call)
        return await threads.admission.run(self._reply, admitted, call.is_list)

    def _reply(self, admitted: list[Request], is_list: bool) -> JsonResponse:
        found = records(Request.objects.filter(pk__in=[row.pk for row in admitted]), self.caller)
        if is_list:
            by_id = {record["id"]: record for record in found}
            return JsonResponse({"results": [by_id[row.public_id] for row in admitted]}, status=202)
        public_id = admitted[0].public_id
        headers = {"X-Request-Id": public_id, "Location": f"/api/requests/{public_id}/"}
        return JsonResponse(found[0], status=202, headers=headers)


class RecordView(ApiView):
    @operation("read_request", "Read a request's record", named("Record"))
    def get(self, request: Any, public_id: str) -> Response:
        return Response(_record(self.caller, public_id))


class RecordAbortView(ApiView):
    post_threads = threads.aborts

    @operation("abort_request", "Abort a request", named("Record"), NoteBody)
    def post(self, request: Any, public_id: str) -> Response:
        abort_one(self, public_id)
        return Response(_record(self.caller, public_id))


def _record(caller: Caller, public_id: str) -> Any:
    found = records(caller.visible().filter(public_id=public_id), caller)
    if not found:
        raise no_such_request(public_id)
    return found[0]
