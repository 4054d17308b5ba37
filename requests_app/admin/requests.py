"""The admin's pages for requests. The list uses the API's filters, and is built to stay fast with millions of rows."""

from functools import cached_property
from typing import Any

import django_filters as filters
from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html

from requests_app.admin import aborts, record_page
from requests_app.admin.pages import (
    ReadOnlyAdmin,
    caller_of,
    column,
    format_interval,
    granted_by,
    render,
    without_blanks,
)
from requests_app.api.control.filters import RequestFilters
from requests_app.core import database
from requests_app.models import Request
from requests_app.models.fields import printable
from requests_app.models.requests import RequestQuerySet
from requests_app.operations.selectors import Selector

MOST_COUNTED = 10_000
SHORTEST_ID_START = 4  # To search by the start of an id, give this many characters after a prefix such as `cmpl-`.
LIST_PARAMETERS = ("p", "o", "all")


class ListFilters(RequestFilters):
    stage = filters.ChoiceFilter(choices=[("live", "Live"), ("ended", "Ended")], method=lambda rows, *given: rows)
    q = filters.CharFilter(method="search", strip=False)

    def filter_queryset(self, visible: RequestQuerySet) -> RequestQuerySet:
        matching, stage = super().filter_queryset(visible), self.given.get("stage")
        return matching.among_live() if stage == "live" else matching.exclude(finished_at=None) if stage else matching

    def search(self, requests: RequestQuerySet, name: str, text: str) -> RequestQuerySet:
        """Tries each kind of name in turn, until one matches. One query for all kinds could not sort by an index."""
        term, everyone = text.strip() or text, Request.objects.all()
        if len(term.replace("_", "-").partition("-")[2]) >= SHORTEST_ID_START:
            starts = everyone.filter(public_id__gte=term, public_id__lt=f"{term}z")  # LIKE would not use the index.
            if found := list(starts.values_list("pk", flat=True)[:MOST_COUNTED]):
                return requests.filter(pk__in=found)
        for kind in ("label", "session", "user", "end_user", "key"):
            if self.filters[kind].filter(everyone, term).exists():
                return self.filters[kind].filter(requests, term)
        return requests.none()


class AtLeast(int):
    def __str__(self) -> str:
        return f"{int(self):,}+"


class CappedPaginator(Paginator):
    @cached_property
    def count(self) -> int:
        requests: Any = self.object_list
        count = requests.values("pk")[: MOST_COUNTED + 1].count()
        return count if count <= MOST_COUNTED else AtLeast(MOST_COUNTED)


class RequestList(ChangeList):
    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        self.chosen = ListFilters.read(request.GET, self.root_queryset, LIST_PARAMETERS)
        self.filter_specs: list[Any] = []
        return self.chosen.qs.order_by(*self.get_ordering(request, self.root_queryset)).prefetch_related("user")

    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        """Sorts the few live requests without an index, so that SQLite does not scan all requests to find them."""
        if self.params.get("stage") == "live" and "o" not in self.params:
            return [database.unindexed("pk").desc()]
        return super().get_ordering(request, queryset)

    def tabs(self) -> list[tuple[str, str, bool]]:
        """Returns each tab's name and URL, and whether it is selected."""
        kinds = [("All", {}), ("Live", {"stage": "live"}), *((s.label, {"status": s.value}) for s in Request.Status)]
        chosen = {name: self.params[name] for name in ("stage", "status") if name in self.params}
        return [(name, self.get_query_string(query, ["stage", "status"]), query == chosen) for name, query in kinds]

    def export_query(self) -> str | None:
        """The query string that exports this list, or None if the list has a filter that exports lack."""
        return None if {"q", "stage"} & self.params.keys() else self.get_query_string(remove=LIST_PARAMETERS)


@admin.register(Request)
class RequestAdmin(ReadOnlyAdmin):
    change_list_template = "reins/request_list.html"
    list_display = [
        *("name", "state", "owner", "model_name", "prompt_tokens", "completion_tokens"),
        *("created", "first_token", "took"),
    ]
    ordering = ["-created_at", "-id"]
    paginator = CappedPaginator
    show_full_result_count = False
    actions = ["abort_selected"]
    has_abort_permission = granted_by("abort_request")

    created = column("created_at", "created (UTC)", "{:%Y-%m-%d %H:%M:%S}".format, sortable=True)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return RequestList

    def get_urls(self) -> list[URLPattern]:
        abort = self.admin_site.admin_view(self.abort_view)
        return [
            path("abort/", abort, name="requests_app_request_abort_some"),
            path("abort-all/", abort, {"stop_all": True}, name="requests_app_request_abort_all"),
            path("<str:object_id>/abort/", abort, name="requests_app_request_abort"),
            *super().get_urls(),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return without_blanks(request) or super().changelist_view(request)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("view_request")
        with database.read_snapshot():
            record = self._find(object_id)
            page = record_page.describe(record, caller_of(request))
        return render(request, "request", title=record.public_id, opts=self.opts, **page)

    @admin.action(description="Abort selected", permissions=["abort"])
    def abort_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        return aborts.by_list(request, queryset)

    def abort_view(self, request: HttpRequest, object_id: str | None = None, stop_all: bool = False) -> HttpResponse:
        for permission in ("abort_request", "view_request"):
            caller_of(request).require(permission)
        if object_id:
            record = self._find(object_id)
            back = reverse("admin:requests_app_request_change", args=[record.pk])
            return aborts.by_selector(request, Selector([record.public_id]), "Abort this request", back)
        back = reverse("admin:requests_app_request_changelist")
        if stop_all:
            return aborts.by_selector(request, Selector(stop_all=True), "Abort all live requests", back)
        return aborts.by_form(request, back)

    def _find(self, object_id: str) -> Request:
        """Finds a request by its primary key, which the admin's own links use, or by its public id."""
        is_number = object_id.isdecimal() and len(object_id) < 19
        return get_object_or_404(Request, Q(pk=object_id) if is_number else Q(public_id=object_id))

    @admin.display(description="id and label")
    def name(self, record: Request) -> str:
        return format_html('{}<div class="label">{}</div>', record.public_id, printable(record.label) or "")

    @admin.display(description="status", ordering="status")
    def state(self, record: Request) -> str:
        reason = record.abort_reason or ""
        return format_html('<span class="status {0}">{0}</span><div class="label">{1}</div>', record.status, reason)

    @admin.display(description="user")
    def owner(self, record: Request) -> str:
        return format_html('{}<div class="label">{}</div>', record.user, printable(record.end_user) or "")

    @admin.display(description="model", ordering="model")
    def model_name(self, record: Request) -> str | None:
        name = printable(record.model)
        return name and format_html('<span title="{}">{}</span>', name, name.rpartition("/")[2])

    @admin.display(description="first token")
    def first_token(self, record: Request) -> str | None:
        return format_interval(record.created_at, record.first_token_at)

    @admin.display(description="total")
    def took(self, record: Request) -> str | None:
        return format_interval(record.created_at, record.finished_at)
