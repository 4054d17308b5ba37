from datetime import datetime
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize
from django.utils import timezone

from requests_app.admin.aborts import report
from requests_app.admin.pages import NoteForm, ReadOnlyAdmin, caller_of, granted_by, render
from requests_app.core.writer import write_urgent, writer
from requests_app.models import ApiKey
from requests_app.models.teams import QUOTAS
from requests_app.operations import key_changes
from requests_app.reporting import usage

EDITABLE = ("name", "expires_at", *QUOTAS)
QUOTA_FORMATS = ("{} live", "{} a minute", "{:,} tokens a day", "priority from {}")


class KeyForm(forms.ModelForm):
    note = NoteForm.base_fields["note"]
    expires_at = ApiKey._meta.get_field("expires_at").formfield()  # one input, where the admin would show two

    class Meta:
        model = ApiKey
        fields = EDITABLE

    def clean_expires_at(self) -> datetime | None:
        expiry = self.cleaned_data["expires_at"]
        if "expires_at" in self.changed_data and expiry and not (expiry.year < 9999 and expiry > timezone.now()):
            raise forms.ValidationError("Enter a time in the future.")
        return expiry


class NewKeyForm(KeyForm):
    field_order = ["user"]

    user = forms.ModelChoiceField(User.objects.filter(is_active=True).order_by("username"))


class RevokeForm(NoteForm):
    field_order = ["abort"]

    abort = forms.BooleanField(required=False, label="Also abort their queued and running requests", label_suffix="")


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("working", "Working"), ("dead", "Revoked, expired or disabled")]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if self.value() not in (None, "working", "dead"):
            raise IncorrectLookupParameters
        choose = {"working": queryset.filter, "dead": queryset.exclude}.get(self.value() or "")
        return choose(pk__in=ApiKey.objects.working()) if choose else queryset


@admin.register(ApiKey)
class ApiKeyAdmin(ReadOnlyAdmin):
    form = KeyForm
    list_display = ["public_id", "name", "user", "works", "quotas", "tokens_today", "last_used_at", "expires_at"]
    readonly_fields = ("public_id", "user", "works", "tokens_today", "created_at", "last_used_at", "revoked_at")
    list_filter = [StateFilter]
    list_select_related = ["user"]
    search_fields = ["public_id", "name", "user__username"]
    ordering = ["-id"]
    actions = ["revoke_selected"]
    has_add_permission = granted_by("add_apikey")
    has_change_permission = granted_by("change_apikey")
    has_revoke_permission = granted_by("revoke_apikey")

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return [*self.readonly_fields, *EDITABLE, *["note"] * self.has_change_permission(request)]

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        """Shows the secret in the reply itself. A message after a redirect would put the secret in a cookie."""
        caller = caller_of(request)
        caller.require("add_apikey")
        form = NewKeyForm(request.POST if request.method == "POST" else None, initial={"min_priority": 0})
        if not form.is_valid():
            lead = "An empty quota is no limit, except that the key can jump the queue only with a negative priority."
            return render(request, "form", title="Create a key", opts=self.opts, form=form, lead=lead)
        given = form.cleaned_data
        values = {name: given[name] for name in EDITABLE if given[name] is not None}
        made = writer.submit(key_changes.create, given["user"].username, values, caller.as_actor(given["note"]))
        key, secret = made.result()
        return render(request, "new_key", title="New API key", opts=self.opts, key=key, secret=secret)

    def save_model(self, request: HttpRequest, obj: ApiKey, form: Any, change: bool) -> None:
        """Saves only the fields that the form changed, because saving the whole row could undo a revocation."""
        values = {name: form.cleaned_data[name] for name in form.changed_data if name in EDITABLE}
        key_changes.change(obj, values, caller_of(request).as_actor(form.cleaned_data["note"]))

    @admin.action(description="Revoke selected", permissions=["revoke"])
    def revoke_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        form, chosen = RevokeForm(request.POST if "confirmed" in request.POST else None), list(queryset)
        count = f"{len(chosen)} key{pluralize(len(chosen))}"
        if not form.is_valid():
            lead = f"{', '.join(map(str, chosen))}: calls are refused and sockets closed. This cannot be undone."
            carried = [("action", "revoke_selected"), *(("_selected_action", key.pk) for key in chosen)]
            page: dict[str, Any] = {"title": f"Revoke {count}", "lead": lead, "carried": carried}
            return render(request, "form", opts=self.opts, form=form, **page)
        caller, abort = caller_of(request), form.cleaned_data["abort"]
        if abort:
            caller.require("abort_request")
        actor = caller.as_actor(form.cleaned_data["note"])
        stopped = [each for key in chosen for each in write_urgent(key_changes.revoke, key, abort, actor)]
        self.message_user(request, f"Revoked {count}. {report(stopped) if stopped else ''}")
        return redirect(request.get_full_path())

    @admin.display(boolean=True)
    def works(self, key: ApiKey) -> bool:
        return ApiKey.objects.working().filter(pk=key.pk).exists()

    def quotas(self, key: ApiKey) -> str | None:
        values = (getattr(key, name) for name in QUOTAS)
        return ", ".join(w.format(v) for w, v in zip(QUOTA_FORMATS, values, strict=True) if v is not None) or None

    def tokens_today(self, key: ApiKey) -> str:
        return f"{usage.tokens_of(key, timezone.now().date()):,}"
