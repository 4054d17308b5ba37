"""/api/requests/: the record, and background requests."""

from typing import Any

from rest_framework.response import Response

from requests_app import lifecycle, threads
from requests_app.admission import calls, drafts
from requests_app.api import listing
from requests_app.api.aborts import NoteBody
from requests_app.api.base import ApiView
from requests_app.api.serializers import RecordSerializer, SummarySerializer
from requests_app.changes import Cause
from requests_app.database import one_moment
from requests_app.errors import ApiError, no_such_request
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet
from requests_app.writer import abort_now, writer


class RequestsView(ApiView):
    def get(self, request: Any) -> Response:
        pages = listing.RequestPages()
        requests = listing.filtered(self.caller.visible(), request.query_params).select_related("user", "key")
        return pages.get_paginated_response(
            SummarySerializer(pages.paginate_queryset(requests, request), many=True).data
        )

    def post(self, request: Any) -> Response:
        call = calls.screen(self.door(background=True), self.read_body, drafts.draft_one_or_list)
        try:
            admitted = writer.submit(call.enter, None).result()
        except ApiError as error:
            call.record_refusal(error)
            raise
        by_id = {record["id"]: record for record in _records(Request.objects.filter(pk__in=[r.pk for r in admitted]))}
        records = [by_id[row.public_id] for row in admitted]
        if isinstance(call.body, list):
            return Response({"results": records}, status=202)
        public_id = admitted[0].public_id
        return Response(
            records[0], status=202, headers={"X-Request-Id": public_id, "Location": f"/api/requests/{public_id}/"}
        )


class RecordView(ApiView):
    def get(self, request: Any, public_id: str) -> Response:
        return Response(_record(self.caller.visible(), public_id))


class RecordAbortView(ApiView):
    post_threads = threads.aborts

    def post(self, request: Any, public_id: str) -> Response:
        note = NoteBody.read(self.read_body(empty={})).get("note", "")
        visible, abortable = (
            rows.filter(public_id=public_id) for rows in (self.caller.visible(), self.caller.abortable())
        )
        if not visible.exists():
            raise no_such_request(public_id)
        if not abortable.exists():
            raise ApiError("permission_denied", "You may see this request, but not abort it.")
        abort_now(lifecycle.abort, abortable, Cause.requested(self.caller.user, Request.Via.API, note))
        return Response(_record(visible, public_id))


def _record(requests: RequestQuerySet, public_id: str) -> Any:
    found = _records(requests.filter(public_id=public_id))
    if not found:
        raise no_such_request(public_id)
    return found[0]


def _records(requests: RequestQuerySet) -> Any:
    whole = requests.select_related("user", "key", "body").defer("body__prompts").prefetch_related("events", "choices")
    with one_moment():
        return RecordSerializer(whole, many=True).data
