"""The pages for API keys. A team's admin sees and changes the keys of their teams."""

from collections.abc import Sequence
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Exists, OuterRef, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils import timezone
from django.utils.html import format_html

from requests_app.admin import key_page, questions, revoking
from requests_app.admin.actions import ActionsAdmin, row_action
from requests_app.admin.edits import EditForm
from requests_app.admin.formats import format_second, listed
from requests_app.admin.forms import is_first_submission
from requests_app.admin.key_forms import EDITABLE, KeyForm, NewKeyForm, TokenForm, blanked_by, describe_limits
from requests_app.admin.pages import caller_of, column, go_back, granted_in_teams, render, require_somewhere, url
from requests_app.admin.questions import Touched
from requests_app.auth import keys
from requests_app.auth.callers import Actor, Caller
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer
from requests_app.models import ApiKey, Pause
from requests_app.operations import key_changes, key_states, own_keys
from requests_app.reporting import usage


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("working", "In force"), ("dead", "Revoked, expired, disabled or suspended")]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if self.value() not in (None, "working", "dead"):
            raise IncorrectLookupParameters
        if not self.value():
            return queryset
        works = Exists(ApiKey.objects.working().filter(pk=OuterRef("pk")))
        return queryset.filter(works if self.value() == "working" else ~works)


def _may_change(caller: Caller, key: ApiKey) -> bool:
    return caller.can_in(key.team_id, "change_apikey")


@admin.register(ApiKey)
class ApiKeyAdmin(ActionsAdmin):
    change_list_template = "reins/key_list.html"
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
        return caller.keys("change_apikey" if caller.can("change_apikey") else "view_apikey")

    def get_urls(self) -> list[URLPattern]:
        token = self.admin_site.admin_view(self.token_view)
        return [path("token/", token, name="requests_app_apikey_token"), *super().get_urls()]

    def prepare_rows(self, request: HttpRequest, rows: Sequence[Any]) -> None:
        super().prepare_rows(request, rows)
        states = key_states.states_of(rows)
        for key in rows:
            key.state = states[key.pk]

    def find(self, request: HttpRequest, object_id: str) -> Any:
        """Finds a key by its primary key or by its public id."""
        is_number = object_id.isdecimal() and len(object_id) < 19
        visible = self.get_queryset(request).select_related("user", "team")
        key = (
            object_id.isprintable() and visible.filter(Q(pk=object_id) if is_number else Q(public_id=object_id)).first()
        )
        if not key:
            raise ApiError("not_found", "There is no such key.")
        return key

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        """Shows the secret in the reply itself. A message after a redirect would put the secret in a cookie."""
        require_somewhere(request, "add_apikey")
        form, back = NewKeyForm(request), self.list_url(request)

        def create(actor: Actor) -> tuple[tuple[ApiKey, str] | None, list[Touched]]:
            given = form.cleaned_data
            values = {name: given[name] for name in EDITABLE if given[name] is not None}
            name = given["user"].username if given["user"] else given["new_user"]
            return key_changes.create(name, values, actor) if is_first_submission(request) else None, []

        if form.is_valid() and (made := form.attempt(create)):
            key, secret = made
            address = url("apikey_change", key.pk) if self.has_view_permission(request) else back
            lead = f"This is the key {key} for {key.user}. Copy it now: it is not stored, and cannot be shown again."
            return render(request, "secret", title="New API key", lead=lead, secret=secret, address=address)
        if form.is_saved:
            said = "That form had already made its key, so no other was made. A secret is shown only once."
            messages.warning(request, f"{said} If you missed it, revoke the key and make another.")
            return redirect(back)
        lead = "An empty quota is no limit, except that the key can jump the queue only with a negative priority."
        return form.page(title="Create a key", lead=lead, verb="Create", back=back)

    def token_view(self, request: HttpRequest) -> HttpResponse:
        caller, back = caller_of(request), self.list_url(request)
        caller.require_generation()
        form = TokenForm(request.POST if request.method == "POST" else None, label_suffix="")
        if not form.is_valid():
            lead = "A web page can call models with it, in your name and for one end user, until it expires."
            page = {"title": "Make a browser token", "lead": lead, "verb": "Create", "back": back}
            return render(request, "form", 400 if form.errors else 200, form=form, **page)
        end_user, seconds = form.cleaned_data["end_user"], form.cleaned_data["expires_in"]
        token, secret = writer.submit(keys.issue_token, caller.user, None, end_user, seconds).result()
        lead = f"It works for {end_user} until {format_second(token.expires_at)}. Copy it now: it is not stored."
        return render(request, "secret", title="New browser token", lead=lead, secret=secret, address=back)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller, key = caller_of(request), self.find(request, object_id)
        if request.method == "POST" and not _may_change(caller, key):
            caller.require("change_apikey")
        if request.method == "POST" and key.revoked_at:
            raise ApiError("invalid_value", "This key has been revoked, so it cannot be changed.")
        form = KeyForm.for_key(request, key) if _may_change(caller, key) and not key.revoked_at else None
        if form and form.is_valid() and (changed := form.attempt(lambda actor: _change(key, form, actor))) is not None:
            names = listed([f"“{form[name].label}”" for name in changed])
            said = f"Changed {names} of {key.public_id}." if changed else "Nothing was changed."
            self.message_user(request, said, messages.SUCCESS if changed else messages.WARNING)
            return redirect(request.path)
        self.prepare_rows(request, [key])
        page = {
            "title": key.name,
            "key": key,
            "limits": self.quotas(key),
            "times": {
                "Created": format_second(key.created_at),
                "Made by": ", ".join(key.made_by) or "its user, or the shell",
                "Last used": format_second(key.last_used_at) or "never",
                "Expires": format_second(key.expires_at) or "never",
            },
            "meters": key_page.meters(key),
            "history": key_page.history(key, caller),
            "hides_changes": not caller.can("view_auditentry"),
            "offered": self.offered(caller, key),
            "may_pause": caller.can("pause") and not key.revoked_at and not Pause.objects.filter(key=key).exists(),
            "verb": "Save",
        }
        return form.page("key", **page) if form else render(request, "key", **page)

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        return redirect(f"{url('apikey_change', self.find(request, object_id).pk)}#history")

    @row_action("Revoke", revoking.may_revoke, lambda key: not key.revoked_at)
    def revoke_row(self, request: HttpRequest, key: ApiKey) -> HttpResponse:
        return revoking.page(request, ApiKey.objects.filter(pk=key.pk), url("apikey_change", key.pk))

    @row_action("Clear its limits", _may_change, lambda key: key.revoked_at and own_keys.lifted_limits(key))
    def clear_row(self, request: HttpRequest, key: ApiKey) -> HttpResponse:
        form, back = EditForm(request, {}, {}), url("apikey_change", key.pk)

        def limits_of(limited: ApiKey) -> list[Touched]:
            return [Touched("Its limits", describe_limits(limited))]

        def clear(actor: Actor) -> tuple[None, list[Touched]]:
            stored = ApiKey.objects.select_for_update(no_key=True).get(pk=key.pk)
            key_changes.change(key, own_keys.lifted_limits(stored), actor)
            return None, limits_of(stored)

        if form.is_valid():
            form.attempt(clear)
        if form.is_saved:
            messages.success(request, f"Cleared the limits of {key.public_id}.")
            return go_back(request, back)
        lead = f"They keep {key.user} from making keys on their own page. Such keys will not have these limits."
        page = {"title": f"Clear the limits of {key}", "lead": lead, "verb": "Clear", "back": back}
        return questions.ask(request, limits_of(key), form=form, **page)

    @admin.action(description="Revoke selected", permissions=["revoke"])
    def revoke_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        return revoking.page(request, queryset, request.get_full_path(), questions.selection(request))

    @admin.display(description="key", ordering="name")
    def title(self, key: ApiKey) -> str:
        return format_html('{}<div class="label">{}</div>', key.name, key.public_id)

    def state(self, key: Any) -> str:
        return format_html('<span class="status {0}">{0}</span><div class="label">{1}</div>', *key.state)

    @admin.display(description="limits")
    def quotas(self, key: ApiKey) -> str | None:
        own = describe_limits(key) + ["any priority"] * (key.min_priority is None)
        shared = describe_limits(key.team) if key.team else []
        return "; ".join(filter(None, [", ".join(own), f"its team: {', '.join(shared)}" * bool(shared)])) or None

    def tokens_today(self, key: ApiKey) -> str:
        return f"{usage.tokens_of(key, timezone.now().date()):,}"


def _change(key: ApiKey, form: KeyForm, actor: Actor) -> tuple[list[str], list[Touched]]:
    """Returns the fields that really changed. Someone else may have made the same edit meanwhile."""
    stored = ApiKey.objects.select_for_update(no_key=True).get(pk=key.pk)
    changed = key_changes.change(key, values := form.edited(models=stored.models), actor)
    moved = [f"{stored}, of {stored.user}, joins {values['team']}"] if "team" in changed else []
    moving = Touched("A key can never leave its team, and loses its user's permissions", moved)
    return changed, [moving, blanked_by(values, stored)]
