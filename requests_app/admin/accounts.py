"""Django's pages for users and groups. Who may do what is part of the audit trail, so they write to it."""

from typing import Any

from django.contrib import admin
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.models import Group, User
from django.http import HttpRequest

from requests_app.admin.pages import caller_of
from requests_app.operations import audit


class Audited(admin.ModelAdmin):
    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        _record(request, obj, _standing(obj) | {"created": True})
        return super().log_addition(request, obj, message)

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        fields = [name for part in message if "changed" in part for name in part["changed"]["fields"]]
        if fields:
            _record(request, obj, _standing(obj) | {"changed": fields})
        return super().log_change(request, obj, message)

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        for each in queryset:
            _record(request, each, {"deleted": True})
        return super().log_deletions(request, queryset)


def _record(http: HttpRequest, account: User | Group, result: dict[str, Any]) -> None:
    selector = {"user" if isinstance(account, User) else "group": str(account)}
    audit.record(caller_of(http).as_actor(), audit.Action.ACCOUNT_CHANGE, selector, result)


def _standing(account: User | Group) -> dict[str, Any]:
    if isinstance(account, Group):
        return {"permissions": [permission.codename for permission in account.permissions.all()]}
    return {name: getattr(account, name) for name in ("is_active", "is_staff", "is_superuser")} | {
        "groups": [group.name for group in account.groups.all()],
        "permissions": [permission.codename for permission in account.user_permissions.all()],
    }


admin.site.unregister([User, Group])


@admin.register(User)
class AuditedUserAdmin(Audited, UserAdmin):
    pass


@admin.register(Group)
class AuditedGroupAdmin(Audited, GroupAdmin):
    pass
