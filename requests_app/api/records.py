"""/api/requests/: the record, and background requests."""

from typing import Any

from rest_framework.response import Response

from requests_app import lifecycle
from requests_app.admission import drafts, refusals
from requests_app.admission.door import Door
from requests_app.api import listing
from requests_app.api.aborts import NoteBody
from requests_app.api.base import ApiView
from requests_app.api.serializers import RecordSerializer, SummarySerializer
from requests_app.changes import Cause, Draft
from requests_app.errors import ApiError, no_such_request
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet
from requests_app.snapshot_reads import one_moment
from requests_app.writer import abort_now, writer


class RequestsView(ApiView):
    def get(self, request: Any) -> Response:
        pages = listing.RequestPages()
        requests = listing.filtered(self.caller.visible(), request.query_params).select_related("user", "key")
        return pages.get_paginated_response(
            SummarySerializer(pages.paginate_queryset(requests, request), many=True).data
        )

    def post(self, request: Any) -> Response:
        door = Door(self.caller, background=True, label=self.header_label())
        drafted = refusals.screen(door, self.read_body, _draft_one_or_all)
        many = isinstance(drafted, list)
        admitted = writer.submit(lifecycle.admit, drafted if many else [drafted], self.caller, None).result()
        records = _records(Request.objects.filter(pk__in=[row.pk for row in admitted]))
        if many:
            return Response({"results": records}, status=202)
        public_id = admitted[0].public_id
        return Response(
            records[0], status=202, headers={"X-Request-Id": public_id, "Location": f"/api/requests/{public_id}/"}
        )


class RecordView(ApiView):
    def get(self, request: Any, public_id: str) -> Response:
        return Response(_record(self.caller.visible(), public_id))


class RecordAbortView(ApiView):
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


def _draft_one_or_all(body: Any, door: Door) -> Draft | list[Draft]:
    return drafts.draft_all(body, door) if isinstance(body, list) else drafts.draft(body, door)


def _record(requests: RequestQuerySet, public_id: str) -> Any:
    found = _records(requests.filter(public_id=public_id))
    if not found:
        raise no_such_request(public_id)
    return found[0]


def _records(requests: RequestQuerySet) -> Any:
    whole = requests.select_related("user", "key", "body").defer("body__prompts").prefetch_related("events", "choices")
    with one_moment():
        return RecordSerializer(whole.order_by("pk"), many=True).data
