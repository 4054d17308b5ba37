"""The read-only pages for engines."""

from typing import Any

from django.contrib import admin
from django.db.models import Exists, OuterRef
from django.http import HttpRequest
from django.utils.html import format_html

from requests_app.admin.formats import format_second
from requests_app.admin.pages import ReadOnlyAdmin, column
from requests_app.models import Engine, Process
from requests_app.models.fields import printable

COLUMNS = ("public_id", "condition", "model", "device", "host", "sequences", "kv_cache", "heartbeat")


@admin.register(Engine)
class EngineAdmin(ReadOnlyAdmin):
    list_display = COLUMNS
    fields = [*COLUMNS, "pid", "details", "error", "weights_served", "started", "stopped"]
    ordering = ["-id"]

    heartbeat = column("beat_at", "last heartbeat", format_second, sortable=True)
    started = column("started_at", "started", format_second)
    stopped = column("stopped_at", "stopped", format_second)

    def get_queryset(self, request: HttpRequest) -> Any:
        living = Exists(Process.objects.living().filter(pk=OuterRef("pk")))
        return Engine.objects.engines().with_pause().annotate(is_living=living)

    @admin.display(description="state")
    def condition(self, engine: Any) -> str:
        if engine.is_living:
            state, cause = engine.shown_state, engine.error
        elif engine.loss or not engine.stopped_at:
            state, cause = "lost", engine.loss or "stopped answering"
        else:
            state, cause = "stopped", None
        html = '<span class="status {0}">{0}</span><div class="fault">{1}</div>'
        return format_html(html, state, printable(cause) or "")

    @admin.display(description="weights")
    def weights_served(self, engine: Any) -> str | None:
        return engine.weights

    @admin.display(description="KV tokens in use")
    def kv_cache(self, engine: Engine) -> str:
        return f"{engine.kv_tokens_used:,} of {engine.kv_tokens_total:,}"
