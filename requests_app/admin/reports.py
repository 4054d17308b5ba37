"""The read-only pages for usage and for engines."""

from typing import Any

from django.contrib import admin
from django.db.models import Exists, OuterRef
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils import timezone

from requests_app.admin.pages import ReadOnlyAdmin, caller_of, column, format_time, granted_by, render, without_blanks
from requests_app.api.control.filters import UsageFilters
from requests_app.models import Engine, Process, Request, Tally
from requests_app.models.fields import printable
from requests_app.reporting import usage

LISTED_GROUPS = 1000
ENGINE_COLUMNS = ("public_id", "condition", "model", "device", "host", "pid", "sequences", "kv_cache", "heartbeat")


@admin.register(Tally)
class UsageAdmin(ReadOnlyAdmin):
    has_view_permission = granted_by("view_request")

    def get_urls(self) -> list[URLPattern]:
        return [path("", self.admin_site.admin_view(self.changelist_view), name="requests_app_tally_changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        caller_of(request).require("view_request")
        if not request.META.get("QUERY_STRING"):
            return redirect(f"{request.path}?group_by=user&created_after={timezone.now():%Y-%m}-01")
        if redirection := without_blanks(request):
            return redirection
        query: QueryDict = request.GET.copy()
        if "group_by" in query:
            query["group_by"] = ",".join(query.getlist("group_by"))  # The form has a checkbox for each group.
        asked = UsageFilters.read(query, Request.objects.none())
        rows = list(usage.report(asked.groups, asked.given, caller_of(request)))
        most = max((row["prompt_tokens"] + row["completion_tokens"] for row in rows), default=0) or 1
        return render(
            request,
            "usage",
            title="Usage",
            query=query.urlencode(),
            groups=[(name, name.replace("_", " "), name in asked.groups) for name in usage.GROUPS],
            columns=[name.replace("_", " ") for name in asked.groups],
            statuses=Request.Status.values,
            rows=[
                {
                    "groups": [printable(row[name]) for name in asked.groups],
                    "sums": [f"{row[name]:,}" for name in usage.SUMS],
                    "shares": [f"{100 * row[name] / most:.1f}" for name in usage.SUMS[1:]],
                }
                for row in rows[:LISTED_GROUPS]
            ],
            unlisted=max(0, len(rows) - LISTED_GROUPS),
            totals=[f"{sum(row[name] for row in rows):,}" for name in usage.SUMS],
        )


@admin.register(Engine)
class EngineAdmin(ReadOnlyAdmin):
    list_display = ENGINE_COLUMNS
    fields = [*ENGINE_COLUMNS, "details", "error", "weights_served", "started_at", "stopped_at"]
    ordering = ["-id"]

    heartbeat = column("beat_at", "last heartbeat", format_time, sortable=True)

    def get_queryset(self, request: HttpRequest) -> Any:
        living = Exists(Process.objects.living().filter(pk=OuterRef("pk")))
        return Engine.objects.engines().with_pause().with_weights().annotate(is_living=living)

    @admin.display(description="state")
    def condition(self, engine: Any) -> str:
        return engine.shown_state if engine.is_living else "stopped" if engine.stopped_at else "lost"

    @admin.display(description="weights")
    def weights_served(self, engine: Any) -> str | None:
        return engine.shown_weights

    @admin.display(description="KV tokens in use")
    def kv_cache(self, engine: Engine) -> str:
        return f"{engine.kv_tokens_used:,} of {engine.kv_tokens_total:,}"
