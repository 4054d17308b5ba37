from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html

from requests_app.admin import aborts, record_page
from requests_app.admin.display import interval
from requests_app.admin.pages import caller_of, explaining, render, without_blanks
from requests_app.admin.read_only import ReadOnlyAdmin
from requests_app.admin.request_list import RequestList, ShortCountPaginator
from requests_app.core.database import read_snapshot
from requests_app.core.printable import printable
from requests_app.models import Request
from requests_app.operations.selectors import Selector

LIST = "admin:requests_app_request_changelist"


@admin.register(Request)
class RequestAdmin(ReadOnlyAdmin):
    change_list_template = "reins/request_list.html"
    list_display = ["name", "state", "owner", "model_name", "prompt", "output", "created", "first_token", "took"]
    ordering = ["-created_at", "-id"]
    paginator = ShortCountPaginator
    show_full_result_count = False
    actions = ["abort_selected"]

    def has_abort_permission(self, request: HttpRequest) -> bool:
        return caller_of(request).can("abort_request")

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return RequestList

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view
        return [
            path("abort/", view(self.abort_some), name="requests_app_request_abort_some"),
            path("abort-all/", view(self.abort_all), name="requests_app_request_abort_all"),
            path("<str:object_id>/abort/", view(self.abort_one), name="requests_app_request_abort"),
            *super().get_urls(),
        ]

    @explaining
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return without_blanks(request) or super().changelist_view(request)

    @explaining
    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("view_request")
        with read_snapshot():
            record = self._find(object_id)
            page = record_page.describe(record, caller_of(request))
        return render(request, "request", title=record.public_id, opts=self.opts, **page)

    @admin.action(description="Abort selected", permissions=["abort"])
    def abort_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        return aborts.by_list(request, queryset)

    @explaining
    def abort_some(self, request: HttpRequest) -> HttpResponse:
        self._require_abort_permission(request)
        return aborts.by_form(request, reverse(LIST))

    @explaining
    def abort_all(self, request: HttpRequest) -> HttpResponse:
        self._require_abort_permission(request)
        return aborts.by_selector(request, Selector(stop_all=True), "Abort all live requests", reverse(LIST))

    @explaining
    def abort_one(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self._require_abort_permission(request)
        record = self._find(object_id)
        back = reverse("admin:requests_app_request_change", args=[record.pk])
        return aborts.by_selector(request, Selector([record.public_id]), "Abort this request", back)

    def _require_abort_permission(self, request: HttpRequest) -> None:
        for permission in ("abort_request", "view_request"):
            caller_of(request).require(permission)

    def _find(self, object_id: str) -> Request:
        """By row number, as the admin's own links have it, or by public id."""
        is_number = object_id.isdecimal() and len(object_id) < 19
        record = Request.objects.filter(Q(pk=object_id) if is_number else Q(public_id=object_id)).first()
        if record is None:
            raise Http404
        return record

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

    @admin.display(description="tokens in", ordering="prompt_tokens")
    def prompt(self, record: Request) -> int:
        return record.prompt_tokens

    @admin.display(description="tokens out", ordering="completion_tokens")
    def output(self, record: Request) -> int:
        return record.completion_tokens

    @admin.display(description="created (UTC)", ordering="created_at")
    def created(self, record: Request) -> str:
        return record.created_at.strftime("%Y-%m-%d %H:%M:%S")

    @admin.display(description="first token")
    def first_token(self, record: Request) -> str | None:
        return interval(record.created_at, record.first_token_at)

    @admin.display(description="total")
    def took(self, record: Request) -> str | None:
        return interval(record.created_at, record.finished_at)
