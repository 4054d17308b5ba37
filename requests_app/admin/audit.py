"""The audit trail's pages, and Django's pages for users and groups, which are made to write to the trail."""

import json
from typing import Any

from django.contrib import admin
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.models import Group, User
from django.http import HttpRequest
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils.html import format_html_join
from django.utils.text import Truncator

from requests_app.admin.pages import ReadOnlyAdmin, caller_of, column, format_time
from requests_app.models import AuditEntry
from requests_app.models.fields import printable
from requests_app.operations import audit


def _describe(values: dict[str, Any]) -> str | None:
    return printable(", ".join(f"{name}: {json.dumps(v, ensure_ascii=False)}" for name, v in values.items())) or None


def _describe_result(result: dict[str, Any]) -> str | None:
    return _describe({name: len(value) if name == "stopped" else value for name, value in result.items()})


@admin.register(AuditEntry)
class AuditAdmin(ReadOnlyAdmin):
    list_title = "Audit trail"
    list_display = ["at", "action", "who", "via", "brief_selector", "why", "outcome"]
    fields = ["public_id", "at", "action", "who", "key", "via", "whole_selector", "why", "outcome", "stopped"]
    list_filter = ["action", "via", "created_at"]
    search_fields = ["public_id", "actor", "note", "selector", "result"]
    search_help_text = "A name, a word of a note, or the id of a request or a key."
    ordering = ["-id"]

    at = column("created_at", "when", format_time)
    who = column("actor", "who")
    why = column("note", "note")
    whole_selector = column("selector", "selector", _describe)
    brief_selector = column("selector", "selector", lambda selector: Truncator(_describe(selector) or "").chars(100))
    outcome = column("result", "result", _describe_result)

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        """Finds an entry by its primary key or by its public id."""
        return super().get_object(request, object_id, None if object_id.isdecimal() else "public_id")

    def stopped(self, entry: AuditEntry) -> str | None:
        rows = [
            (reverse("admin:requests_app_request_change", args=[each["id"]]), each["id"], count, pluralize(count))
            for each in entry.result.get("stopped", ())
            for count in [each["completion_tokens"]]
        ]
        return format_html_join("", '<div><a href="{}">{}</a> after {} token{}</div>', rows) or None


class AuditedAdmin(admin.ModelAdmin):
    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        _record(request, obj, _access_rights(obj) | {"created": True})
        return super().log_addition(request, obj, message)

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        fields = [name for part in message if "changed" in part for name in part["changed"]["fields"]]
        if fields:
            _record(request, obj, _access_rights(obj) | {"changed": fields})
        return super().log_change(request, obj, message)

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        for each in queryset:
            _record(request, each, {"deleted": True})
        return super().log_deletions(request, queryset)


def _record(http: HttpRequest, account: User | Group, result: dict[str, Any]) -> None:
    selector = {"user" if isinstance(account, User) else "group": str(account)}
    audit.record(caller_of(http).as_actor(), audit.Action.ACCOUNT_CHANGE, selector, result)


def _access_rights(account: User | Group) -> dict[str, Any]:
    if isinstance(account, Group):
        return {"permissions": [permission.codename for permission in account.permissions.all()]}
    return {name: getattr(account, name) for name in ("is_active", "is_staff", "is_superuser")} | {
        "groups": [group.name for group in account.groups.all()],
        "permissions": [permission.codename for permission in account.user_permissions.all()],
    }


admin.site.unregister([User, Group])


@admin.register(User)
class AuditedUserAdmin(AuditedAdmin, UserAdmin):
    pass


@admin.register(Group)
class AuditedGroupAdmin(AuditedAdmin, GroupAdmin):
    pass
