"""Django's pages for users and groups. Here they save only what was edited, and write to the audit trail."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.models import Group, Permission, User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.text import capfirst

from requests_app.admin.forms import remember_shown_values
from requests_app.admin.pages import ClampingPaginator, caller_of
from requests_app.operations import audit

# Reins never asks about the permissions that Django makes for its own tables.
UNUSED_APPS = ("admin", "contenttypes", "sessions")


class AuditedAdmin(admin.ModelAdmin):
    paginator = ClampingPaginator
    show_facets = admin.ShowFacets.NEVER

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"title": capfirst(self.opts.verbose_name_plural)})

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        base: Any = super().get_form(request, obj, change=change, **kwargs)

        class RememberingForm(base):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options)
                remember_shown_values(self)

        return RememberingForm if obj else base

    def formfield_for_manytomany(self, db_field: Any, request: Any = None, **kwargs: Any) -> Any:
        field: Any = db_field.formfield(widget=forms.CheckboxSelectMultiple({"class": "choices"}), **kwargs)
        if db_field.related_model is Permission:
            field.queryset = Permission.objects.exclude(content_type__app_label__in=UNUSED_APPS).order_by("codename")
            field.label_from_instance = lambda permission: f"{permission.codename}: {permission.name}"
        return field

    def save_model(self, request: Any, obj: Any, form: Any, change: bool) -> None:
        if not change:
            return super().save_model(request, obj, form, change)
        request.account_before = _state(type(obj).objects.get(pk=obj.pk), form.changed_data)
        obj.save(update_fields=[each.name for each in obj._meta.concrete_fields if each.name in form.changed_data])
        obj.refresh_from_db()

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        if not change:
            return super().save_related(request, form, formsets, change)
        for field in form.instance._meta.many_to_many:
            if field.name in form.changed_data:
                getattr(form.instance, field.name).set(form.cleaned_data[field.name])

    def response_change(self, request: Any, obj: Any) -> HttpResponse:
        if request.account_before or "_popup" in request.POST:
            return super().response_change(request, obj)
        self.message_user(request, "Nothing was changed.", messages.WARNING)
        return redirect(request.get_full_path())

    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        _record(request, obj, _access_rights(obj) | {"created": True})
        return super().log_addition(request, obj, message)

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        fields = [name for part in message if "changed" in part for name in part["changed"]["fields"]]
        if before := getattr(request, "account_before", None):
            _record(
                request, obj, _access_rights(obj) | {"changed": fields, "before": before, "after": _state(obj, before)}
            )
        elif fields:  # The form for a new password names each of its boxes.
            _record(request, obj, _access_rights(obj) | {"changed": ["password"]})
        return super().log_change(request, obj, message)

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        for each in queryset:
            _record(request, each, {"deleted": True})
        return super().log_deletions(request, queryset)


def _record(http: HttpRequest, account: User | Group, result: dict[str, Any]) -> None:
    selector = {"user" if isinstance(account, User) else "group": str(account)}
    audit.record(caller_of(http).as_actor(), audit.Action.ACCOUNT_CHANGE, selector, result)


def _state(account: User | Group, fields: Any) -> dict[str, Any]:
    """These fields' values for the trail, which is kept for good, and so gets no real name or address."""
    rights = _access_rights(account)
    rights["user_permissions"] = rights["permissions"]
    names = {name: getattr(account, name) for name in ("username", "name") if name in fields}
    return {name: (rights | names).get(name) for name in fields}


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
    list_display = ["username", "email", "is_active", "is_staff", "last_login"]
    readonly_fields = ["last_login", "date_joined"]


@admin.register(Group)
class AuditedGroupAdmin(AuditedAdmin, GroupAdmin):
    pass
