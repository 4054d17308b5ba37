from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html

from requests_app.admin import record_page
from requests_app.admin.aborts import confirm_then_abort
from requests_app.admin.display import interval, printable
from requests_app.admin.read_only import ReadOnlyAdmin
from requests_app.database import one_moment
from requests_app.models import ModelRevision, Request


class ModelFilter(admin.SimpleListFilter):
    """Offers the models that have been served, not every name that a rejected call has made up."""

    title = parameter_name = "model"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, name) for name in ModelRevision.objects.values_list("name", flat=True).distinct()]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(model=self.value()) if self.value() else queryset


class LiveFilter(admin.SimpleListFilter):
    title = "stage"
    parameter_name = "stage"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("live", "Live"), ("ended", "Ended")]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(finished_at__isnull=self.value() == "live") if self.value() else queryset


@admin.register(Request)
class RequestAdmin(ReadOnlyAdmin):
    change_list_template = "reins/request_list.html"
    list_display = ["name", "state", "user", "model_name", "prompt", "output", "created", "first_token", "took"]
    list_filter = [LiveFilter, "status", "abort_reason", "user", ModelFilter, "endpoint", "transport", "created_at"]
    list_select_related = ["user"]
    ordering = ["-id"]
    search_fields = ["public_id"]
    search_help_text = "An id or its start, or a whole label, user name, end user or key id."
    show_full_result_count = False
    actions = ["abort_selected"]

    def has_abort_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("requests_app.abort_request")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        term = search_term.strip()
        if not term:
            return queryset, False
        starts_id = Q(public_id__gte=term, public_id__lt=f"{term}z")  # a range can use the index, and LIKE cannot
        named = Q(label=term) | Q(end_user=term) | Q(user__username=term) | Q(key__public_id=term)
        return queryset.filter(starts_id | named), False

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view
        return [
            path("abort-all/", view(self.abort_all), name="requests_app_request_abort_all"),
            path("<str:object_id>/abort/", view(self.abort_one), name="requests_app_request_abort"),
            *super().get_urls(),
        ]

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        with one_moment():
            record = self._find(object_id)
            page = record_page.describe(record) | {"title": record.public_id, "opts": self.opts}
        return TemplateResponse(request, "reins/request.html", self.admin_site.each_context(request) | page)

    @admin.action(description="Abort selected", permissions=["abort"])
    def abort_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        return confirm_then_abort(request, queryset, "Abort selected requests", request.get_full_path())

    def abort_all(self, request: HttpRequest) -> HttpResponse:
        self._require_abort_permission(request)
        back = reverse("admin:requests_app_request_changelist")
        return confirm_then_abort(request, Request.objects.all(), "Abort all live requests", back, everything=True)

    def abort_one(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self._require_abort_permission(request)
        record = self._find(object_id)
        back = reverse("admin:requests_app_request_change", args=[record.pk])
        return confirm_then_abort(request, Request.objects.filter(pk=record.pk), "Abort this request", back)

    def _require_abort_permission(self, request: HttpRequest) -> None:
        if not (self.has_abort_permission(request) and self.has_view_permission(request)):
            raise PermissionDenied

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
