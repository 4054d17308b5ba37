"""The audit trail's pages."""

import json
from collections.abc import Sequence
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join

from requests_app.admin import audit_search, sentences
from requests_app.admin.actions import ActionsAdmin
from requests_app.admin.formats import counted, format_second, format_time
from requests_app.admin.pages import column, url
from requests_app.models import ApiKey, AuditEntry
from requests_app.models.fields import printable

LISTED_REQUESTS = 500


@admin.register(AuditEntry)
class AuditAdmin(ActionsAdmin):
    change_list_template = "reins/audit_list.html"
    list_title = "Audit trail"
    list_display = ["when", "what", "via"]
    list_per_page = 50
    fields = ["what", "at", "via", "key", "stopped", "public_id", "raw"]
    list_filter = ["action", "via", "created_at"]
    search_fields = ["public_id"]  # It only makes the box appear.
    search_help_text = "Words of a sentence or a note, such as “revoked”, or any name or id."
    ordering = ["-id"]

    when = column("created_at", "when", format_second)
    at = column("created_at", "when", format_time)

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        """Finds an entry by its primary key or by its public id."""
        return super().get_object(request, object_id, None if object_id.isdecimal() else "public_id")

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().render_change_form(
            request, context | {"title": "Audit entry", "subtitle": None}, *args, **kwargs
        )

    def get_search_results(self, request: Any, queryset: Any, search_term: str) -> tuple[Any, bool]:
        found, request.unsearched = audit_search.search(queryset, search_term)
        return found, False

    def get_changelist_instance(self, request: Any) -> Any:
        changelist = super().get_changelist_instance(request)
        if older := request.unsearched:
            changelist.searched_since = format_second(older.created_at)
            changelist.search_older = changelist.get_query_string({"id__lte": older.pk})
        return changelist

    def prepare_rows(self, request: HttpRequest, rows: Sequence[Any]) -> None:
        super().prepare_rows(request, rows)
        ids = {entry: str(entry.selector.get("key")) for entry in rows}
        known = ApiKey.objects.filter(public_id__in=filter(str.isprintable, ids.values()))
        names = dict(known.values_list("public_id", "name"))
        for entry in rows:
            entry.key_name = names.get(ids[entry])

    @admin.display(description="what happened")
    def what(self, entry: Any) -> str:
        return sentences.html(entry, entry.key_name)

    @admin.display(description="stopped requests")
    def stopped(self, entry: Any) -> str | None:
        stopped = entry.result.get("stopped")
        if not stopped or not isinstance(stopped, list):
            return None
        rows = [
            (url("request_change", each["id"]), each["id"], counted(each["completion_tokens"], "token"))
            for each in stopped[:LISTED_REQUESTS]
        ]
        more = f"and {len(stopped) - len(rows):,} more" if len(stopped) > len(rows) else ""
        line = (
            '<div><a href="{0}">{1}</a> after {2}</div>'
            if entry.viewer.can("view_request")
            else "<div>{1} after {2}</div>"
        )
        return format_html("{}{}", format_html_join("", line, rows), more)

    @admin.display(description="as JSON")
    def raw(self, entry: AuditEntry) -> str:
        text = json.dumps({"selector": entry.selector, "result": entry.result}, indent=2, ensure_ascii=False)
        return format_html('<details><summary>Show</summary><pre tabindex="0">{}</pre></details>', printable(text))
