"""The audit trail's pages."""

import json
from functools import reduce
from operator import or_
from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join

from requests_app.admin import sentences
from requests_app.admin.formats import counted, format_second, format_time
from requests_app.admin.pages import ReadOnlyAdmin, column, url
from requests_app.models import AuditEntry
from requests_app.models.fields import printable

MOST_WORDS = 8  # of a search
LISTED_REQUESTS = 500


@admin.register(AuditEntry)
class AuditAdmin(ReadOnlyAdmin):
    list_title = "Audit trail"
    list_display = ["when", "what", "via"]
    list_per_page = 50
    fields = ["what", "at", "via", "key", "stopped", "public_id", "raw"]
    list_filter = ["action", "via", "created_at"]
    search_fields = ["public_id"]  # It only makes the box appear.
    search_help_text = "A name, a word of a note, or the id of a request or a key."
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

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        """JSON is stored with escapes, and a database folds the case only of ASCII, so each spelling is looked for."""
        for word in search_term.split()[:MOST_WORDS]:
            spellings = {word, word.lower(), word.upper(), word.capitalize()}
            found = [Q(**{f"{name}__icontains": each}) for each in spellings for name in ("public_id", "actor", "note")]
            escaped = {json.dumps(each)[1:-1] for each in spellings}
            found += [Q(**{f"{name}__icontains": each}) for each in escaped for name in ("selector", "result")]
            queryset = queryset.filter(reduce(or_, found))
        return queryset, False

    @admin.display(description="what happened")
    def what(self, entry: AuditEntry) -> str:
        return sentences.html(entry)

    @admin.display(description="stopped requests")
    def stopped(self, entry: AuditEntry) -> str | None:
        stopped = entry.result.get("stopped")
        if not stopped or not isinstance(stopped, list):
            return None
        rows = [
            (url("request_change", each["id"]), each["id"], counted(each["completion_tokens"], "token"))
            for each in stopped[:LISTED_REQUESTS]
        ]
        more = f"and {len(stopped) - len(rows):,} more" if len(stopped) > len(rows) else ""
        return format_html("{}{}", format_html_join("", '<div><a href="{}">{}</a> after {}</div>', rows), more)

    @admin.display(description="as JSON")
    def raw(self, entry: AuditEntry) -> str:
        text = json.dumps({"selector": entry.selector, "result": entry.result}, indent=2, ensure_ascii=False)
        return format_html('<details><summary>Show</summary><pre tabindex="0">{}</pre></details>', printable(text))
