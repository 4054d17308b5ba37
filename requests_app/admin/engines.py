from typing import Any

from django.contrib import admin
from django.db.models import Exists, OuterRef
from django.http import HttpRequest

from requests_app.admin.display import moment
from requests_app.admin.read_only import ReadOnlyAdmin
from requests_app.models import Engine, Process

COLUMNS = ("public_id", "condition", "model", "device", "host", "pid", "sequences", "kv_cache", "last_beat")


@admin.register(Engine)
class EngineAdmin(ReadOnlyAdmin):
    list_display = COLUMNS
    fields = [*COLUMNS, "details", "revision", "started_at", "stopped_at"]
    ordering = ["-id"]

    def get_queryset(self, request: HttpRequest) -> Any:
        living = Exists(Process.objects.living().filter(pk=OuterRef("pk")))
        return Engine.objects.engines().with_pause().annotate(is_living=living)

    @admin.display(description="state")
    def condition(self, engine: Any) -> str:
        return engine.shown_state if engine.is_living else "stopped" if engine.stopped_at else "lost"

    @admin.display(description="KV tokens in use")
    def kv_cache(self, engine: Engine) -> str:
        return f"{engine.kv_tokens_used:,} of {engine.kv_tokens_total:,}"

    @admin.display(description="last heartbeat", ordering="beat_at")
    def last_beat(self, engine: Engine) -> str | None:
        return moment(engine.beat_at)
