"""The admin's pages for requests. The list uses the API's filters, and is built to stay fast with millions of rows."""

from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path

from requests_app.admin import aborts, filter_bar, listing, record_deletion, record_page, thread_page
from requests_app.admin.pages import ReadOnlyAdmin, caller_of, granted_in_teams, render, require_somewhere, url
from requests_app.api.control.filters import RequestFilters
from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.models import Request
from requests_app.models.requests import LIVE
from requests_app.operations.selectors import Selector
from requests_app.reporting import overview

ENDED = [status for status in Request.Status.values if status not in LIVE]
USUAL_FILTERS = ("last", "model", "team", "user", "key")
OTHER_FILTERS = (
    *("created_after", "created_before", "ended_after", "end_user", "label", "weight_version"),
    *("session", "conversation", "batch", "abort_reason"),
)


@admin.register(Request)
class RequestAdmin(ReadOnlyAdmin):
    has_view_permission = granted_in_teams("view_request")

    def get_queryset(self, request: HttpRequest) -> Any:
        return caller_of(request).visible()

    def get_urls(self) -> list[URLPattern]:
        abort, delete_texts = map(self.admin_site.admin_view, (self.abort_view, self.delete_texts_view))
        return [
            path("abort/", abort, name="requests_app_request_abort_some"),
            path("abort-all/", abort, {"stop_all": True}, name="requests_app_request_abort_all"),
            path("then/", self.admin_site.admin_view(self.live_then_view), name="requests_app_request_live_then"),
            path("thread/", self.admin_site.admin_view(self.thread_view), name="requests_app_request_thread"),
            path("<str:object_id>/abort/", abort, name="requests_app_request_abort"),
            path("<str:object_id>/delete-texts/", delete_texts, name="requests_app_request_delete_texts"),
            *super().get_urls(),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        caller = require_somewhere(request, "view_request")
        if request.method == "POST":
            require_somewhere(request, "abort_request")
            if request.POST.get("action") != "abort_selected":
                raise ApiError("invalid_value", "Requests can be aborted, but not changed or deleted.")
            return aborts.by_list(request)
        if redirection := filter_bar.tidied(request):
            return redirection
        form = RequestFilters(request.GET, Request.objects.none()).form
        if form.is_valid():
            filter_bar.check_model(form, caller)
        statuses = form["status"].value() or {"live": LIVE, "ended": ENDED}.get(request.GET.get("stage", ""), ())
        page: dict[str, Any] = {
            "title": "Requests",
            "search": filter_bar.fields(form, ["q"], caller)[0],
            "usual": filter_bar.fields(form, USUAL_FILTERS, caller),
            "others": filter_bar.fields(form, OTHER_FILTERS, caller),
            "shows_others": any(name in request.GET for name in OTHER_FILTERS),
            "statuses": [(status, status in statuses) for status in Request.Status.values],
            "status_errors": [*form.errors.get("status", ()), *form.errors.get("stage", ())],
            "is_filtered": any(name in request.GET for name in form.fields),
        }
        if form.errors:
            return render(request, "request_list", 400, **page)
        with database.read_snapshot():
            page |= self._results(listing.Listing(request.GET, caller))
        return render(request, "request_list", **page)

    def _results(self, shown: listing.Listing) -> dict[str, Any]:
        order = shown.order
        return {
            "rows": listing.first_rows(shown.pks(), shown.caller),
            "parts": shown.parts(),
            "filters": shown.link(**dict.fromkeys(listing.LIST_PARAMETERS)),
            "live_only": shown.link(stage="live", status=None, p=None),
            "sorting": {
                name: {
                    "link": shown.link(o=number if order == f"-{number}" else f"-{number}", p=None),
                    "direction": {number: "ascending", f"-{number}": "descending"}.get(order),
                }
                for number, name in listing.SORTED.items()
            },
        }

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller = require_somewhere(request, "view_request")
        with database.read_snapshot():
            record = self._find(request, object_id)
            page = record_page.describe(record, caller)
        may_delete = record_deletion.is_allowed(caller, record) and not record.blanked_at
        return render(request, "request", title=record.public_id, may_delete=may_delete, **page)

    history_view = change_view  # A request's history is its timeline.

    def thread_view(self, request: HttpRequest) -> HttpResponse:
        require_somewhere(request, "view_request")
        return thread_page.page(request)

    def live_then_view(self, request: HttpRequest) -> HttpResponse:
        """Leads to the requests that were live in a period. It adds where they start, so that the list has an index."""
        caller_of(request).require("view_request")
        if not (since := RequestFilters.read(request.GET, Request.objects.none()).given.get("ended_after")):
            raise ApiError("missing_field", "Give `ended_after`.")
        start = f"{overview.earliest_live_at(since):%Y-%m-%dT%H:%M}"
        return redirect(url("request_changelist", **request.GET.dict() | {"created_after": start}))

    def abort_view(self, request: HttpRequest, object_id: str | None = None, stop_all: bool = False) -> HttpResponse:
        for permission in ("abort_request", "view_request"):
            caller = require_somewhere(request, permission)
        if object_id:
            record = self._find(request, object_id)
            if not caller.abort_scope().requests.filter(pk=record.pk).exists():
                caller.require("abort_request")
            back = url("request_change", record.pk)
            return aborts.by_selector(request, Selector([record.public_id]), "Abort this request", back)
        back = url("request_changelist")
        if stop_all:
            return aborts.by_selector(request, Selector(stop_all=True), "Abort all live requests", back)
        return aborts.by_form(request, back)

    def delete_texts_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require_somewhere(request, "view_request")
        return record_deletion.page(request, self._find(request, object_id))

    def _find(self, http: HttpRequest, object_id: str) -> Request:
        """Finds a request by its primary key or by its public id."""
        is_number = object_id.isdecimal() and len(object_id) < 19
        named = Request.objects.filter(Q(pk=object_id) if is_number else Q(public_id=object_id))
        if (record := self.get_queryset(http).starting_from(named).first()) is None:
            raise ApiError("not_found", "There is no such request. A prune may have deleted it.")
        return record
