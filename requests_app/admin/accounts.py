"""Django's pages for users and groups. Here they save only what was edited, and write to the audit trail."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.forms import AdminPasswordChangeForm, UserChangeForm
from django.contrib.auth.models import Group, Permission, User
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.text import capfirst

from requests_app.admin import account_deletion, questions
from requests_app.admin.edits import merged, remember_shown_values, shown_value
from requests_app.admin.formats import format_second
from requests_app.admin.pages import ClampingPaginator, caller_of, column
from requests_app.auth.grants import granted
from requests_app.core.errors import ApiError
from requests_app.operations import accounts

# Reins never asks about the permissions that Django makes for its own tables.
UNUSED_APPS = ("admin", "contenttypes", "sessions")
STAFF_HELP = (
    "Opens the console, where the permissions below count only with this box. Staff may also use the playground."
)


class AuditedAdmin(admin.ModelAdmin):
    paginator = ClampingPaginator
    show_facets = admin.ShowFacets.NEVER
    actions = ["delete_selected"]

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
        stored = type(obj).objects.select_for_update(no_key=True).get(pk=obj.pk)
        before = _state(stored, form.changed_data)
        edited = [each.name for each in obj._meta.concrete_fields if each.name in form.changed_data]
        changed = [name for name in edited if getattr(obj, name) != getattr(stored, name)]
        obj.save(update_fields=changed)
        obj.refresh_from_db()
        changed += [each.name for each in obj._meta.many_to_many if _save_ticks(form, each.name)]
        if changed:
            labels, before = [str(form[name].label) for name in changed], {name: before[name] for name in changed}
            result = {"changed": labels, "before": before, "after": _state(obj, changed)}
            accounts.record(obj, accounts.access_rights(obj) | result, caller_of(request).as_actor())
        request.has_changed_account = bool(changed)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        if not change:
            super().save_related(request, form, formsets, change)
            result = accounts.access_rights(form.instance) | {"created": True}
            accounts.record(form.instance, result, caller_of(request).as_actor())

    def response_change(self, request: Any, obj: Any) -> HttpResponse:
        if not request.has_changed_account and "_popup" not in request.POST:
            self.message_user(request, "Nothing was changed.", messages.WARNING)
            return redirect(request.get_full_path())
        viewer, needed = User.objects.get(pk=request.user.pk), f"auth.change_{self.opts.model_name}"
        if not (viewer.is_staff and viewer.has_perm(needed)):
            self.message_user(request, f"Changed {obj}. That has ended your own access to this page.", messages.WARNING)
            return redirect("admin:index")
        return super().response_change(request, obj)

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        if not self.has_delete_permission(request):
            raise ApiError("permission_denied", f"This needs the permission `auth.delete_{self.opts.model_name}`.")
        if not object_id.isprintable() or (account := self.get_object(request, object_id)) is None:
            raise Http404
        back = reverse(f"admin:auth_{self.opts.model_name}_changelist")
        return account_deletion.page(request, self, self.model.objects.filter(pk=account.pk), back)

    @admin.action(description="Delete selected", permissions=["delete"])
    def delete_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        return account_deletion.page(request, self, queryset, request.get_full_path(), questions.selection(request))


def _save_ticks(form: Any, name: str) -> bool:
    """Applies the boxes that were ticked or cleared, and leaves the others as they are stored. Says if any differed."""
    if name not in form.changed_data:
        return False
    related, offered = getattr(form.instance, name), {str(each.pk) for each in form.fields[name].queryset}
    stored = [str(each.pk) for each in related.all()]
    shown = offered.intersection(map(str, shown_value(form, name) or ()))
    wanted = merged(stored, shown, (str(each.pk) for each in form.cleaned_data[name]))
    related.set(wanted)
    return wanted != stored


def _state(account: User | Group, fields: Any) -> dict[str, Any]:
    """These fields' values for the trail, which is kept for good, and so gets no real name or address."""
    rights = accounts.access_rights(account)
    rights["user_permissions"] = rights["permissions"]
    names = {name: getattr(account, name) for name in ("username", "name") if name in fields}
    return {name: (rights | names).get(name) for name in fields}


class UserForm(UserChangeForm):
    class Meta(UserChangeForm.Meta):
        help_texts = {"is_staff": STAFF_HELP}

    def clean(self) -> Any:
        for name in "is_superuser", "is_staff", "is_active":
            if name in self.changed_data and not self.cleaned_data[name]:
                try:
                    accounts.require_another_superuser(self.instance)
                except ApiError as error:
                    self.add_error(name, error.message)
        return super().clean()


class PasswordForm(AdminPasswordChangeForm):
    def save(self, commit: bool = True) -> Any:
        """`AuditedUserAdmin.log_change` stores the password, together with its audit entry."""
        return super().save(commit=False)


admin.site.unregister([User, Group])


@admin.register(User)
class AuditedUserAdmin(AuditedAdmin, UserAdmin):
    form, change_password_form = UserForm, PasswordForm
    list_display = ["username", "email", "is_active", "is_staff", "signed_in"]
    readonly_fields = ["last_login", "date_joined"]

    signed_in = column("last_login", "last login", format_second, sortable=True)

    def log_change(self, request: Any, obj: Any, message: Any) -> Any:
        if request.resolver_match.url_name == "auth_user_password_change":
            accounts.save_password(obj, caller_of(request).as_actor())
        return super().log_change(request, obj, message)

    def response_change(self, request: Any, obj: Any) -> HttpResponse:
        response = super().response_change(request, obj)
        if obj.is_active and not obj.is_staff and (obj.is_superuser or granted(obj.pk)):
            said = f"{obj} lacks “Staff status”, so their permissions count for their keys, but not in the console."
            self.message_user(request, said, messages.WARNING)
        return response


@admin.register(Group)
class AuditedGroupAdmin(AuditedAdmin, GroupAdmin):
    pass
