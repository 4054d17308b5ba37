"""The pages for teams and for prices."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.html import format_html

from requests_app.admin.pages import NoteForm, ReadOnlyAdmin, caller_of, column, granted_by, render
from requests_app.core import limits, money
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer
from requests_app.models import Price, Team
from requests_app.models.teams import LIMITS
from requests_app.operations import teams
from requests_app.reporting import usage


class NamesField(forms.CharField):
    """A list, with one name on each line."""

    widget = forms.Textarea({"rows": 4})

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        names = list(dict.fromkeys(filter(None, map(str.strip, (self.prepare_value(value) or "").splitlines()))))
        if len(names) > limits.TEAM_MEMBERS or not all(n.isprintable() and len(n) <= limits.NAME_LENGTH for n in names):
            raise forms.ValidationError(f"Enter up to {limits.TEAM_MEMBERS} names, one on each line.")
        return names

    def has_changed(self, initial: Any, data: Any) -> bool:
        return (self.prepare_value(initial) or "").split() != (data or "").split()


class EditForm(NoteForm):
    """It carries what each field held when the page was opened, so that only what was edited is saved."""

    def __init__(self, request: HttpRequest, fields: dict[str, Any], initial: dict[str, Any]) -> None:
        super().__init__(request.POST if request.method == "POST" else None, initial=initial)
        for field in fields.values():
            field.show_hidden_initial = True
        self.fields = fields | self.fields

    def edited(self) -> dict[str, Any]:
        return {name: self.cleaned_data[name] for name in self.changed_data if name != "note"}

    def attempt(self, request: HttpRequest, change: Any, *arguments: Any) -> Any:
        """Makes the change. If it is refused, the form gets the error."""
        try:
            return writer.submit(change, *arguments, caller_of(request).as_actor(self.cleaned_data["note"])).result()
        except ApiError as error:
            self.add_error(error.param if error.param in self.fields else None, error.message.replace("`", ""))
            return None


class EditedAdmin(ReadOnlyAdmin):
    def has_module_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def page(self, request: HttpRequest, form: forms.Form, title: str, lead: str, verb: str = "Save") -> HttpResponse:
        page: dict[str, Any] = {"title": title, "lead": lead, "form": form, "opts": self.opts, "verb": verb}
        return render(request, "form", 400 if form.errors else 200, **page)

    def done(self, request: HttpRequest, message: str) -> HttpResponse:
        messages.success(request, message)
        return redirect(f"admin:requests_app_{self.opts.model_name}_changelist")

    def find(self, request: HttpRequest, object_id: str) -> Any:
        is_number = object_id.isdecimal() and len(object_id) < 19
        return get_object_or_404(self.get_queryset(request), pk=object_id if is_number else 0)


@admin.register(Team)
class TeamAdmin(EditedAdmin):
    list_display = ["name", "members", "spent", "quotas", "links"]
    search_fields = ["name"]
    has_add_permission = granted_by("change_team")

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return caller_of(request).can_somewhere("view_team")

    def get_queryset(self, request: HttpRequest) -> Any:
        caller = caller_of(request)
        visible = Team.objects.all() if caller.can("view_team") else Team.objects.filter(pk__in=caller.teams)
        return visible.annotate(member_count=Count("memberships")).order_by("name")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("change_team")
        name = forms.SlugField(max_length=64, help_text="It cannot be changed later.")
        form = EditForm(request, {"name": name} | _team_fields(), {})
        if form.is_valid():
            values = _team_values(form)
            if team := form.attempt(request, teams.create, values.pop("name", form.cleaned_data["name"]), values):
                return self.done(request, f"Created the team {team}.")
        return self.page(request, form, "Create a team", "An empty limit is no limit.", "Create")

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller, team, fields = caller_of(request), self.find(request, object_id), _team_fields()
        for name, field in fields.items():
            field.disabled = not caller.can_in(None if name in LIMITS else team.pk, "change_team")
        people = teams.people(dict(team.memberships.values_list("user__username", "is_admin")))
        form = EditForm(request, fields, {name: getattr(team, name) for name in LIMITS} | people)
        if form.is_valid():
            if team.pk not in caller.teams:
                caller.require("change_team")
            if (changed := form.attempt(request, teams.change, team, _team_values(form))) is not None:
                words = ", ".join(name.replace("_", " ") for name in changed)
                return self.done(request, f"Changed the {words} of {team}." if changed else "Nothing was changed.")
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
        budget = "" if team.budget_per_month is None else f" of {team.budget_per_month:f}"
        return usage.cost_this_month("team", team.pk, team.name) + budget

    def quotas(self, team: Team) -> str | None:
        limited = ((name, getattr(team, name)) for name in LIMITS if name != "budget_per_month")
        shown = ((name, ", ".join(v) if name == "models" else v) for name, v in limited if v is not None)
        return "; ".join(f"{name.replace('_', ' ')}: {value}" for name, value in shown) or None

    @admin.display(description="actions")
    def links(self, team: Team) -> str:
        if not team.keys.exists():
            address = reverse("admin:requests_app_team_delete", args=[team.pk])
            return format_html('<a class="button" href="{}">Delete</a>', address)
        address = reverse("admin:requests_app_request_changelist", query={"team": team.name})
        return format_html('<a class="button" href="{}">Requests</a>', address)


def _team_fields() -> dict[str, Any]:
    people = {
        "members": NamesField(required=False, help_text="One user's name on each line. A new name makes a new user."),
        "admins": NamesField(required=False, help_text="They manage its members and keys, and see its requests."),
    }
    models = NamesField(required=False, help_text="One on each line. Leave it empty to allow every model.")
    return people | forms.fields_for_model(Team, LIMITS) | {"models": models}


def _team_values(form: EditForm) -> dict[str, Any]:
    return {name: value or None if name == "models" else value for name, value in form.edited().items()}


@admin.register(Price)
class PriceAdmin(EditedAdmin):
    list_title = "Prices per million tokens"
    list_display = ["model", "prompt", "cached", "generated", "links"]
    ordering = ["model"]
    has_add_permission = granted_by("change_price")

    prompt = column("input", "input", "{:f}".format)
    cached = column("cached_input", "cached input", "{:f}".format)
    generated = column("output", "output", "{:f}".format)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return caller_of(request).can_somewhere("view_request") or self.has_add_permission(request)

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return self._edit(request, None)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        return self._edit(request, self.find(request, object_id))

    def delete_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("change_price")
        price, form = self.find(request, object_id), EditForm(request, {}, {})
        if form.is_valid():
            form.attempt(request, teams.set_price, price.model, None)
            return self.done(request, f"{price} has no price now.")
        lead = f"New requests for {price} will cost nothing, and no budget will stop them."
        return self.page(request, form, "Remove this price", lead, "Remove")

    def _edit(self, request: HttpRequest, price: Price | None) -> HttpResponse:
        caller_of(request).require("change_price")
        fields: dict[str, Any] = {} if price else {"model": forms.CharField(max_length=limits.NAME_LENGTH)}
        for name in teams.PRICES:
            bounds: dict[str, Any] = {"min_value": 0, "max_value": money.MOST_PRICE, "decimal_places": money.PLACES}
            fields[name] = forms.DecimalField(required=name != "cached_input", **bounds)
        fields["cached_input"].help_text = "For prompt tokens that come from the cache. By default, the input's price."
        stored = {name: getattr(price, name) for name in teams.PRICES} if price else {}
        form = EditForm(request, fields, stored)
        if form.is_valid():
            values = {name: value for name, value in (stored | form.edited()).items() if value is not None}
            if saved := form.attempt(request, teams.set_price, values.pop("model", str(price)), values):
                return self.done(request, "Nothing was changed." if values == stored else f"Set the price of {saved}.")
        lead = "Prices are for a million tokens. A request keeps the price that it was admitted at."
        return self.page(request, form, f"The price of {price}" if price else "Set a price", lead)

    @admin.display(description="actions")
    def links(self, price: Price) -> str:
        address = reverse("admin:requests_app_price_delete", args=[price.pk])
        return format_html('<a class="button" href="{}">Remove</a>', address)
