"""The pages for teams and for prices."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db import transaction
from django.db.models import Count, Exists, OuterRef
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from requests_app.admin import filter_bar
from requests_app.admin.formats import format_amount, listed
from requests_app.admin.forms import NamesField, NoteForm, add_error, remember_shown_values
from requests_app.admin.key_forms import describe_limits, limit_fields
from requests_app.admin.pages import (
    ReadOnlyAdmin,
    buttons,
    caller_of,
    column,
    go_back,
    granted_by,
    granted_in_teams,
    render,
    url,
)
from requests_app.auth.callers import Actor
from requests_app.core import limits, money
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer
from requests_app.lifecycle import gate
from requests_app.models import ApiKey, Price, Team
from requests_app.models.teams import LIMITS
from requests_app.operations import teams
from requests_app.reporting import usage

PEOPLE = ("members", "admins")


class EditForm(NoteForm):
    def __init__(self, request: HttpRequest, fields: dict[str, Any], initial: dict[str, Any]) -> None:
        super().__init__(request.POST if request.method == "POST" else None, initial=initial, label_suffix="")
        self.fields = fields | self.fields
        remember_shown_values(self)

    def edited(self) -> dict[str, Any]:
        return {name: self.cleaned_data[name] for name in self.changed_data if name != "note"}

    def shown(self, name: str) -> Any:
        """What the field held when the page was opened."""
        return self.fields[name].to_python(self.data.get(f"initial-{name}", self.initial[name]))

    def attempt(self, request: HttpRequest, change: Callable[..., Any], *arguments: Any) -> Any:
        """Makes the change. If it is refused, the form gets the error."""
        try:
            return writer.submit(change, *arguments, caller_of(request).as_actor(self.cleaned_data["note"])).result()
        except ApiError as error:
            add_error(self, error)
            return None


class EditedAdmin(ReadOnlyAdmin):
    def page(self, request: HttpRequest, form: forms.Form, title: str, lead: str, verb: str = "Save") -> HttpResponse:
        page: dict[str, Any] = {"title": title, "lead": lead, "form": form, "opts": self.opts, "verb": verb}
        return render(request, "form", 400 if form.errors else 200, **page)

    def done(self, request: HttpRequest, change: str | None) -> HttpResponse:
        self.message_user(request, change or "Nothing was changed.", messages.SUCCESS if change else messages.WARNING)
        return go_back(request, url(f"{self.opts.model_name}_changelist"))

    def find(self, request: HttpRequest, object_id: str) -> Any:
        is_number = object_id.isdecimal() and len(object_id) < 19
        return get_object_or_404(self.get_queryset(request), pk=object_id if is_number else 0)


@admin.register(Team)
class TeamAdmin(EditedAdmin):
    list_display = ["name", "members", "spent", "quotas", "links"]
    list_per_page = 50
    search_fields = ["name"]
    has_view_permission = granted_in_teams("view_team")
    has_add_permission = granted_by("change_team")

    def get_queryset(self, request: HttpRequest) -> Any:
        caller = caller_of(request)
        visible = Team.objects.all() if caller.can("view_team") else Team.objects.filter(pk__in=caller.teams)
        has_keys = Exists(ApiKey.objects.filter(team=OuterRef("pk")))
        return visible.annotate(member_count=Count("memberships"), has_keys=has_keys).order_by("name")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("change_team")
        name = forms.SlugField(max_length=64, help_text="It cannot be changed later.")
        form = EditForm(request, {"name": name} | _team_fields(), {})
        if form.is_valid():
            values = {name: value for name, value in form.edited().items() if name != "name"}
            if team := form.attempt(request, teams.create, form.cleaned_data["name"], values):
                return self.done(request, f"Created the team {team}.")
        return self.page(request, form, "Create a team", "An empty limit is no limit.", "Create")

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller, team, fields = caller_of(request), self.find(request, object_id), _team_fields()
        for name, field in fields.items():
            field.disabled = not caller.can_in(None if name in LIMITS else team.pk, "change_team")
        form = EditForm(request, fields, {name: getattr(team, name) for name in LIMITS} | _people(team))
        if request.method == "POST" and team.pk not in caller.teams:
            caller.require("change_team")
        if form.is_valid() and (changed := form.attempt(request, _change_team, team, form)) is not None:
            names = listed([f"“{form[name].label}”" for name in changed])
            return self.done(request, names and f"Changed {names} of the team {team}.")
        lead = f"It has spent {self.spent(team)} this month. Whoever is removed loses their keys of this team."
        return self.page(request, form, f"The team {team}", lead)

    def delete_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("change_team")
        team, form = self.find(request, object_id), EditForm(request, {}, {})
        if form.is_valid():
            form.attempt(request, teams.delete, team)
            if not form.errors:
                return self.done(request, f"Deleted the team {team}.")
        return self.page(request, form, f"Delete {team}", "Only a team that has never had a key can go.", "Delete")

    def members(self, team: Any) -> int:
        return team.member_count

    @admin.display(description="spent this month")
    def spent(self, team: Team) -> str:
        budget = "" if team.budget_per_month is None else f" of {format_amount(team.budget_per_month)}"
        return format_amount(Decimal(usage.cost_this_month("team", team.pk, team.name))) + budget

    @admin.display(description="limits")
    def quotas(self, team: Team) -> str | None:
        return ", ".join(describe_limits(team)) or None

    @admin.display(description="actions")
    def links(self, team: Any) -> str:
        if not team.has_keys:
            return buttons(("Delete", url("team_delete", team.pk), team.name))
        keys = "Keys", url("apikey_changelist", team__id__exact=team.pk), ""
        return buttons(("Requests", url("request_changelist", team=team.name), ""), keys)


def _team_fields() -> dict[str, Any]:
    return {
        "members": NamesField(limits.TEAM_MEMBERS, "One user's name on each line. A new name makes a new user."),
        "admins": NamesField(limits.TEAM_MEMBERS, "They are members too. They manage its keys and see its requests."),
    } | limit_fields()


def _people(team: Team) -> dict[str, list[str]]:
    return teams.people(dict(team.memberships.values_list("user__username", "is_admin")))


@transaction.atomic
def _change_team(team: Team, form: EditForm, actor: Actor) -> list[str]:
    """Only the names that were typed or deleted count, so that someone who joined while the form was open stays."""
    values = form.edited()
    if edited := [name for name in PEOPLE if name in values]:
        gate.lock_exclusive()  # Every change of a team's people takes it.
        people = _people(team)
        for name in edited:
            shown, typed = set(form.shown(name) or ()), set(values[name] or ())
            values[name] = sorted(set(people[name]) - (shown - typed) | (typed - shown))
    return teams.change(team, values, actor)


@admin.register(Price)
class PriceAdmin(EditedAdmin):
    list_display = ["model", "prompt", "cached", "generated", "links"]
    ordering = ["model"]
    has_add_permission = granted_by("change_price")

    prompt = column("input", "input", "{:f}".format)
    cached = column("for_cached_input", "cached input", "{:f}".format)
    generated = column("output", "output", "{:f}".format)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"title": "Prices, per million tokens"})

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return caller_of(request).can_somewhere("view_request") or self.has_add_permission(request)

    def get_list_display(self, request: HttpRequest) -> Any:
        return self.list_display if self.has_add_permission(request) else self.list_display[:-1]

    def get_list_display_links(self, request: HttpRequest, list_display: Any) -> Any:
        return ["model"] if self.has_add_permission(request) else None

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return self._edit(request, None)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("change_price")
        return self._edit(request, self.find(request, object_id))

    def delete_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("change_price")
        price, form = self.find(request, object_id), EditForm(request, {}, {})
        if form.is_valid():
            form.attempt(request, teams.set_price, price.model, None)
            return self.done(request, f"{price} has no price now.")
        lead = f"New requests for {price} will have no cost, and keys and teams with a budget will be refused."
        return self.page(request, form, "Remove this price", lead, "Remove")

    def _edit(self, request: HttpRequest, price: Price | None) -> HttpResponse:
        caller = caller_of(request)
        caller.require("change_price")
        name = forms.CharField(max_length=limits.NAME_LENGTH, widget=forms.TextInput({"list": "offers"}))
        fields: dict[str, Any] = {} if price else {"model": name}
        bounds: dict[str, Any] = {"min_value": 0, "max_value": money.MOST_PRICE, "decimal_places": money.PLACES}
        fields |= {each: forms.DecimalField(required=each != "cached_input", **bounds) for each in teams.PRICES}
        fields[
            "cached_input"
        ].help_text = "For prompt tokens that come from the cache. Empty follows the input's price."
        form = EditForm(request, fields, {each: getattr(price, each) for each in teams.PRICES} if price else {})
        if form.is_valid():
            model = price.model if price else filter_bar.full_name(form.cleaned_data["model"], caller)
            changed = form.attempt(request, _change_price, model, form.edited(), price is None)
            if not form.errors:
                return self.done(request, changed and f"Set the price of {model}.")
        lead = "Prices are for a million tokens. A request keeps the price that it was admitted at."
        page: Any = self.page(request, form, f"The price of {price}" if price else "Set a price", lead)
        page.context_data["offers"] = filter_bar.offers("model", caller)
        return page

    @admin.display(description="actions")
    def links(self, price: Price) -> str:
        return buttons(("Remove", url("price_delete", price.pk), price.model))


@transaction.atomic
def _change_price(model: str, edited: dict[str, Any], is_new: bool, actor: Actor) -> bool:
    """Returns whether anything changed."""
    stored: Any = Price.objects.select_for_update().filter(model=model).values(*teams.PRICES).first()
    if stored is None and not is_new:
        raise ApiError("conflict", "Someone has removed this price meanwhile. Set it again from the list.")
    wanted = ({} if is_new else stored) | edited
    price = teams.set_price(model, {name: wanted[name] for name in teams.PRICES if wanted.get(name) is not None}, actor)
    return stored != {name: getattr(price, name) for name in teams.PRICES}
