"""The pages for API keys. A team's admin sees and changes the keys of their teams."""

from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.db import transaction
from django.db.models import Exists, OuterRef, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils import timezone
from django.utils.html import format_html

from requests_app.admin import sentences
from requests_app.admin.aborts import report
from requests_app.admin.formats import counted, format_amount, format_second, listed
from requests_app.admin.forms import add_error, is_first_submission
from requests_app.admin.key_forms import EDITABLE, KeyForm, NewKeyForm, RevokeForm, describe_limits
from requests_app.admin.pages import (
    ReadOnlyAdmin,
    caller_of,
    column,
    go_back,
    granted_in_teams,
    render,
    require_somewhere,
    url,
)
from requests_app.auth.callers import Actor, Caller
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent, writer
from requests_app.lifecycle.changes import EndedRequest
from requests_app.models import ApiKey, AuditEntry, Pause, Request
from requests_app.operations import key_changes
from requests_app.reporting import usage

HISTORY_SHOWN = 50


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("working", "Working"), ("dead", "Revoked, expired, disabled or suspended")]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if self.value() not in (None, "working", "dead"):
            raise IncorrectLookupParameters
        return queryset.filter(works=self.value() == "working") if self.value() else queryset


@admin.register(ApiKey)
class ApiKeyAdmin(ReadOnlyAdmin):
    list_title = "Keys"
    list_display = ["title", "user", "team", "state", "quotas", "tokens_today", "last_used", "expires"]
    list_filter = [StateFilter, ("team", admin.RelatedOnlyFieldListFilter)]
    list_select_related = ["user", "team"]
    list_per_page = 50
    search_fields = ["public_id", "name", "user__username", "team__name"]
    ordering = ["-id"]
    actions = ["revoke_selected"]
    has_add_permission = granted_in_teams("add_apikey")
    has_change_permission = granted_in_teams("change_apikey")
    has_revoke_permission = granted_in_teams("revoke_apikey")

    last_used = column("last_used_at", "last used", format_second, sortable=True)
    expires = column("expires_at", "expires", format_second, sortable=True)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return caller_of(request).can_somewhere("view_apikey") or self.has_change_permission(request)

    def get_queryset(self, request: HttpRequest) -> Any:
        caller = caller_of(request)
        keys = caller.keys("change_apikey" if caller.can("change_apikey") else "view_apikey")
        return keys.annotate(works=Exists(ApiKey.objects.working().filter(pk=OuterRef("pk"))))

    def get_urls(self) -> list[URLPattern]:
        revoke = self.admin_site.admin_view(self.revoke_view)
        return [path("<str:object_id>/revoke/", revoke, name="requests_app_apikey_revoke"), *super().get_urls()]

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        """Shows the secret in the reply itself. A message after a redirect would put the secret in a cookie."""
        caller, form = require_somewhere(request, "add_apikey"), NewKeyForm(request)

        @transaction.atomic
        def create(given: dict[str, Any]) -> tuple[ApiKey, str] | None:
            values = {name: given[name] for name in EDITABLE if given[name] is not None}
            if not is_first_submission(request):
                return None
            return key_changes.create(given["user"].username, values, caller.as_actor(given["note"]))

        if form.is_valid():
            try:
                made = writer.submit(create, form.cleaned_data).result()
            except ApiError as error:
                add_error(form, error)
            else:
                if made:
                    return render(request, "new_key", title="New API key", key=made[0], secret=made[1])
                said = "That form had already made its key, so no other was made. A secret is shown only once."
                self.message_user(
                    request, f"{said} If you missed it, revoke the key and make another.", messages.WARNING
                )
                return redirect(url("apikey_changelist") if self.has_view_permission(request) else "admin:index")
        lead = "An empty quota is no limit, except that the key can jump the queue only with a negative priority."
        page = {"title": "Create a key", "lead": lead, "form": form, "verb": "Create"}
        return render(request, "form", 400 if form.errors else 200, opts=self.opts, **page)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller, key = caller_of(request), self._find(request, object_id)
        may_change = caller.can_in(key.team_id, "change_apikey")
        if request.method == "POST" and not may_change:
            caller.require("change_apikey")
        if request.method == "POST" and key.revoked_at:
            raise ApiError("invalid_value", "This key has been revoked, so it cannot be changed.")
        form = KeyForm.for_key(request, key) if may_change and not key.revoked_at else None
        if form and form.is_valid():
            values = {name: form.cleaned_data[name] for name in form.changed_data if name in EDITABLE}
            try:
                changed = writer.submit(_change, key, values, caller.as_actor(form.cleaned_data["note"])).result()
            except ApiError as error:
                add_error(form, error)
            else:
                names = listed([f"“{form[name].label}”" for name in changed])
                said = f"Changed {names} of {key.public_id}." if changed else "Nothing was changed."
                self.message_user(request, said, messages.SUCCESS if changed else messages.WARNING)
                return redirect(request.path)
        return render(
            request,
            "key",
            400 if form and form.errors else 200,
            title=key.name,
            key=key,
            state=self.state(key),
            form=form,
            limits=self.quotas(key),
            times={
                "Created": format_second(key.created_at),
                "Made by": ", ".join(key.made_by) or "its user, or the shell",
                "Last used": format_second(key.last_used_at) or "never",
                "Expires": format_second(key.expires_at) or "never",
            },
            meters=_meters(key),
            history=_history(key, caller),
            may_revoke=not key.revoked_at and caller.can_in(key.team_id, "revoke_apikey"),
            may_pause=caller.can("pause") and not key.revoked_at and not Pause.objects.filter(key=key).exists(),
        )

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        return redirect(f"{url('apikey_change', self._find(request, object_id).pk)}#history")

    def revoke_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        key = self._find(request, object_id)
        return self._revoke(request, [key], url("apikey_change", key.pk), [])

    @admin.action(description="Revoke selected", permissions=["revoke"])
    def revoke_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        chosen = list(queryset)
        carried = [("action", "revoke_selected"), *(("_selected_action", key.pk) for key in chosen)]
        return self._revoke(request, chosen, request.get_full_path(), carried)

    def _revoke(self, http: HttpRequest, keys: list[ApiKey], back: str, carried: list[Any]) -> HttpResponse:
        caller, form = caller_of(http), RevokeForm(http.POST if "confirmed" in http.POST else None)
        needed = ["revoke_apikey", *["abort_request"] * (form.is_valid() and form.cleaned_data["abort"])]
        for permission in needed:
            if not all(caller.can_in(key.team_id, permission) for key in keys):
                caller.require(permission)
        if not form.is_valid():
            lead = f"{', '.join(map(str, keys))}: calls are refused and sockets closed. This cannot be undone."
            page: dict[str, Any] = {"title": f"Revoke {counted(len(keys), 'key')}", "lead": lead, "carried": carried}
            return render(http, "form", opts=self.opts, form=form, verb="Revoke", button_class="danger", **page)
        abort, actor = form.cleaned_data["abort"], caller.as_actor(form.cleaned_data["note"])
        results = [write_urgent(_revoke, key, abort, actor) for key in keys]
        revoked, stopped = sum(changed for changed, _ in results), [each for _, some in results for each in some]
        said = [f"Revoked {counted(revoked, 'key')}."] if revoked else []
        if revoked < len(keys):
            said.append(f"{counted(len(keys) - revoked, 'key')} had already been revoked.")
        said += [report(stopped)] if abort else []
        self.message_user(http, " ".join(said), messages.SUCCESS if revoked or stopped else messages.WARNING)
        return go_back(http, back)

    def _find(self, http: HttpRequest, object_id: str) -> ApiKey:
        """Finds a key by its primary key or by its public id."""
        is_number = object_id.isdecimal() and len(object_id) < 19
        keys = self.get_queryset(http).select_related("user", "team")
        key = object_id.isprintable() and keys.filter(Q(pk=object_id) if is_number else Q(public_id=object_id)).first()
        if not key:
            raise ApiError("not_found", "There is no such key.")
        return key

    @admin.display(description="key", ordering="name")
    def title(self, key: ApiKey) -> str:
        return format_html('{}<div class="label">{}</div>', key.name, key.public_id)

    def state(self, key: Any) -> str:
        has_expired = key.expires_at and key.expires_at <= timezone.now()
        stopped = "disabled" if not key.user.is_active else "expired" if has_expired else "suspended"
        ended = "revoked" if key.revoked_at else stopped
        return format_html('<span class="status {0}">{0}</span>', "working" if key.works else ended)

    @admin.display(description="limits")
    def quotas(self, key: ApiKey) -> str | None:
        return ", ".join(describe_limits(key) + ["any priority"] * (key.min_priority is None)) or None

    def tokens_today(self, key: ApiKey) -> str:
        return f"{usage.tokens_of(key, timezone.now().date()):,}"


@transaction.atomic
def _change(key: ApiKey, values: dict[str, Any], actor: Actor) -> list[str]:
    """Returns the fields that really changed. Someone else may have made the same edit meanwhile."""
    stored = ApiKey.objects.select_for_update(no_key=True).get(pk=key.pk)
    key_changes.change(key, values, actor)
    return [name for name, value in values.items() if value != getattr(stored, name)]


@transaction.atomic(savepoint=False)
def _revoke(key: ApiKey, abort: bool, actor: Actor) -> tuple[bool, list[EndedRequest]]:
    was_working = ApiKey.objects.filter(pk=key.pk, revoked_at=None).exists()
    return was_working, key_changes.revoke(key, abort, actor)


def _meters(key: ApiKey) -> list[dict[str, Any]]:
    """How much of each quota is used."""
    now, requests = timezone.now(), Request.objects.filter(key=key)
    recent = requests.filter(created_at__gt=now - timedelta(minutes=1)).exclude(status=Request.Status.REJECTED)
    used: dict[str, tuple[Any, Any]] = {
        "Live requests": (requests.among_live().count(), key.max_live_requests),
        "Requests in the last minute": (recent.count(), key.requests_per_minute),
        "Tokens today": (usage.tokens_of(key, now.date()), key.tokens_per_day),
        "Cost this month": (Decimal(usage.cost_this_month("key", key.pk, key.public_id)), key.budget_per_month),
    }

    def written(amount: Any) -> str:
        return format_amount(amount) if isinstance(amount, Decimal) else f"{amount:,}"

    return [
        {"name": name, "used": written(amount)}
        | ({} if most is None else {"most": written(most), "share": f"{min(1, amount / most) if most else 1:.3f}"})
        for name, (amount, most) in used.items()
    ]


def _history(key: ApiKey, caller: Caller) -> list[dict[str, Any]]:
    """Newest first. Someone who may not read the trail gets what the key's own row says."""
    if caller.can("view_auditentry"):
        entries = AuditEntry.objects.filter(created_at__gte=key.created_at, selector__contains=key.public_id)
        if found := list(entries.order_by("-pk")[:HISTORY_SHOWN]):
            return [{"at": format_second(each.created_at), "said": sentences.html(each)} for each in found]
    times = {"The key was revoked.": key.revoked_at, "The key was created.": key.created_at}
    return [{"at": format_second(at), "said": said} for said, at in times.items() if at]
