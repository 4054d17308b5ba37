import json
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html_join
from django.utils.text import Truncator

from requests_app.admin.display import moment
from requests_app.admin.read_only import ReadOnlyAdmin
from requests_app.core.printable import printable
from requests_app.models import AuditEntry


@admin.register(AuditEntry)
class AuditAdmin(ReadOnlyAdmin):
    list_title = "Audit trail"
    list_display = ["at", "action", "who", "via", "brief_selector", "why", "outcome"]
    fields = ["public_id", "at", "action", "who", "key", "via", "whole_selector", "why", "outcome", "stopped"]
    list_filter = ["action", "via", "created_at"]
    search_fields = ["public_id", "actor", "note", "selector", "result"]
    search_help_text = "A name, a word of a note, or the id of a request or a key."
    ordering = ["-id"]

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        """By row number or by public id."""
        return super().get_object(request, object_id, None if object_id.isdecimal() else "public_id")

    @admin.display(description="when")
    def at(self, entry: AuditEntry) -> str | None:
        return moment(entry.created_at)

    def who(self, entry: AuditEntry) -> str | None:
        return printable(entry.actor)

    @admin.display(description="note")
    def why(self, entry: AuditEntry) -> str | None:
        return printable(entry.note) or None

    @admin.display(description="selector")
    def whole_selector(self, entry: AuditEntry) -> str | None:
        return _words(entry.selector)

    @admin.display(description="selector")
    def brief_selector(self, entry: AuditEntry) -> str:
        return Truncator(self.whole_selector(entry) or "").chars(100)

    @admin.display(description="result")
    def outcome(self, entry: AuditEntry) -> str | None:
        return _words({name: len(value) if name == "stopped" else value for name, value in entry.result.items()})

    def stopped(self, entry: AuditEntry) -> str | None:
        rows = [
            (reverse("admin:requests_app_request_change", args=[each["id"]]), each["id"], each["completion_tokens"])
            for each in entry.result.get("stopped", ())
        ]
        return format_html_join("", '<div><a href="{}">{}</a> after {} tokens</div>', rows) or None


def _words(values: dict[str, Any]) -> str | None:
    return printable(", ".join(f"{name}: {json.dumps(v, ensure_ascii=False)}" for name, v in values.items())) or None
