"""/api/requests/: the record, and background requests."""

from typing import Any

from rest_framework.response import Response

from requests_app.admission import calls, drafts
from requests_app.api.base import ApiView
from requests_app.api.control import pages
from requests_app.api.control.aborts import NoteBody
from requests_app.api.control.filters import RequestFilters
from requests_app.api.control.serializers import SummarySerializer, records
from requests_app.auth.callers import Caller
from requests_app.core import threads
from requests_app.core.errors import ApiError, no_such_request
from requests_app.core.writer import write_urgent, writer
from requests_app.models import Request
from requests_app.operations import aborting
from requests_app.operations.selectors import Selector


class RequestsView(ApiView):
    def get(self, request: Any) -> Response:
        chosen = RequestFilters.read(request.query_params, self.caller.visible(), pages.PARAMETERS)
        return pages.page(chosen.qs.prefetch_related("user", "key"), request, SummarySerializer)

    def post(self, request: Any) -> Response:
        call = calls.screen(self.door(background=True), self.read_body, drafts.draft_one_or_list)
        try:
            admitted = writer.submit(call.enter, None).result()
        except ApiError as error:
            call.record_refusal(error)
            raise
        found = records(Request.objects.filter(pk__in=[row.pk for row in admitted]), self.caller)
        by_id = {record["id"]: record for record in found}
        results = [by_id[row.public_id] for row in admitted]
        if isinstance(call.body, list):
            return Response({"results": results}, status=202)
        public_id = admitted[0].public_id
        return Response(
            results[0], status=202, headers={"X-Request-Id": public_id, "Location": f"/api/requests/{public_id}/"}
        )


class RecordView(ApiView):
    def get(self, request: Any, public_id: str) -> Response:
        return Response(_record(self.caller, public_id))


class RecordAbortView(ApiView):
    post_threads = threads.aborts

    def post(self, request: Any, public_id: str) -> Response:
        abort_one(self, public_id)
        return Response(_record(self.caller, public_id))


def abort_one(view: ApiView, public_id: str) -> None:
    note, caller = NoteBody.read(view.read_body(empty={})).get("note", ""), view.caller
    if not caller.visible().filter(public_id=public_id).exists():
        raise no_such_request(public_id)
    if not caller.abort_scope().requests.filter(public_id=public_id).exists():
        raise ApiError("permission_denied", "You may see this request, but not abort it.")
    write_urgent(aborting.abort, Selector([public_id]), caller.abort_scope(), caller.as_actor(note))


def _record(caller: Caller, public_id: str) -> Any:
    found = records(caller.visible().filter(public_id=public_id), caller)
    if not found:
        raise no_such_request(public_id)
    return found[0]
