"""The pages for prices."""

from collections.abc import Mapping
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from requests_app.admin import filter_bar, questions
from requests_app.admin.actions import ActionsAdmin, row_action
from requests_app.admin.edits import EditForm
from requests_app.admin.formats import listed
from requests_app.admin.pages import caller_of, column, granted_by
from requests_app.admin.questions import Touched
from requests_app.auth.callers import Actor
from requests_app.core import limits, money
from requests_app.core.errors import ApiError
from requests_app.models import Price
from requests_app.operations import teams
from requests_app.reporting.models import ModelNames


@admin.register(Price)
class PriceAdmin(ActionsAdmin):
    list_display = ["model", "prompt", "cached", "generated", "links"]
    ordering = ["model"]
    empty_text = "No model has a price, so requests have no cost, and a key or a team with a budget is refused."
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

    @row_action("Remove", lambda caller, price: caller.can("change_price"))
    def delete_row(self, request: HttpRequest, price: Price) -> HttpResponse:
        form, heading = EditForm(request, {}, {}), "This price is removed"

        def remove(actor: Actor) -> tuple[None, list[Touched]]:
            touched = _described(heading, price.model, teams.locked_price(price.model))
            return teams.set_price(price.model, None, actor), [touched]  # type: ignore[return-value]

        if form.is_valid():
            form.attempt(remove)
        if form.is_saved:
            return self.done(request, f"{price} has no price now.")
        lead = f"New requests for {price} will have no cost, and keys and teams with a budget will be refused."
        page = {"title": "Remove this price", "lead": lead, "verb": "Remove", "back": self.list_url(request)}
        return questions.ask(request, [_described(heading, price.model, vars(price))], form=form, **page)

    def _edit(self, request: HttpRequest, price: Price | None) -> HttpResponse:
        caller = caller_of(request)
        caller.require("change_price")
        name = forms.CharField(max_length=limits.NAME_LENGTH, widget=forms.TextInput({"list": "offers"}))
        fields: dict[str, Any] = {} if price else {"model": name}
        bounds: dict[str, Any] = {"min_value": 0, "max_value": money.MOST_PRICE, "decimal_places": money.PLACES}
        fields |= {each: forms.DecimalField(required=each != "cached_input", **bounds) for each in teams.PRICES}
        fields["cached_input"].help_text = "For prompt tokens from the cache. Empty follows the input's price."
        form = EditForm(request, fields, {each: getattr(price, each) for each in teams.PRICES} if price else {})
        if form.is_valid() and (report := form.attempt(lambda actor: _set(price, form, actor))) is not None:
            return self.done(request, report)
        return form.page(
            title=f"The price of {price}" if price else "Set a price",
            lead="Prices are for a million tokens. A request keeps the price that it was admitted at.",
            verb="Save",
            offers=filter_bar.offers("model", caller),
            back=self.list_url(request),
        )


def _set(price: Price | None, form: EditForm, actor: Actor) -> tuple[str, list[Touched]]:
    """Returns a report, which is empty if nothing changed."""
    model = price.model if price else ModelNames().known(form.cleaned_data["model"])
    stored = teams.locked_price(model)
    if price and stored is None:
        raise ApiError("conflict", "Someone has removed this price meanwhile. Set it again from the list.")
    wanted = (stored if price else dict.fromkeys(teams.PRICES)) | form.edited()
    wanted = {name: wanted[name] for name in teams.PRICES}
    if wanted == stored:
        return "", []
    teams.set_price(model, wanted, actor)
    replaced = _described("This model has a price already, which is replaced", model, None if price else stored)
    return f"Set the price of {model}.", [replaced]


def _described(heading: str, model: str, prices: Mapping[str, Any] | None) -> Touched:
    amounts = [f"{n.replace('_', ' ')} {prices[n]:f}" for n in teams.PRICES if prices and prices[n] is not None]
    return Touched(heading, [f"{model}: {listed(amounts)}"] if amounts else [])
