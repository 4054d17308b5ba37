"""The row of filters above a list: its fields, their choices, and the tidying of what was typed into them."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Q
from django.forms import Form
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.html import format_html_join

from requests_app.admin.formats import listed
from requests_app.admin.pages import caller_of
from requests_app.auth.callers import Caller
from requests_app.models import ApiKey, Tally, Team
from requests_app.models.fields import printable
from requests_app.reporting.models import ModelNames, known_names

MOST_CHOICES = 500  # A name that is not offered can still be typed.
FREE_TEXT = ("end_user", "label", "session", "conversation")  # A client may really have put spaces around these.
LABELS = {
    "q": "Search",
    "last": "Created",
    "created_after": "From (UTC)",
    "created_before": "Before (UTC)",
    "ended_after": "Still live at (UTC)",
    "older_than": "Older than (s)",
}
PERIODS = {
    "15m": "Last 15 minutes",
    "1h": "Last hour",
    "today": "Today (UTC)",
    "24h": "Last 24 hours",
    "7d": "Last 7 days",
    "30d": "Last 30 days",
}


def tidied(http: HttpRequest) -> HttpResponse | None:
    """Redirects to the query that was meant, if it differs from the one that was sent.

    A form sends its empty fields, a pasted name brings spaces, and a list shows a model's short name. The address then
    holds exact filters, which an export or an abort can use as they are.
    """
    if http.method != "GET":
        return None
    caller, query = caller_of(http), QueryDict(mutable=True)
    for name, values in http.GET.lists():
        if len(values) > 1:
            query.setlist(name, values)
        elif value := _meant(name, values[0], caller):
            query[name] = value
    return None if query == http.GET else redirect(f"{http.path}?{query.urlencode()}")


def check_model(form: Form, caller: Caller) -> None:
    """Reports a short name that several models have, which `tidied` has therefore left as it is."""
    if (name := form.cleaned_data.get("model")) and len(found := _full_names(name, caller)) > 1:
        form.add_error("model", f"That is short for {listed(found)}. Choose one.")


def fields(form: Form, names: Iterable[str], caller: Caller) -> list[dict[str, Any]]:
    """What the template needs for each of these fields of a bound form."""
    return [_field(form, name, caller) for name in names]


def full_name(model: str, caller: Caller) -> str:
    """The model that an alias or a short name stands for. A name that several models share stays as it is."""
    return found[0] if len(found := _full_names(model, caller)) == 1 else model


def _meant(name: str, value: str, caller: Caller) -> str:
    if value != value.strip() and not (name in FREE_TEXT and caller.visible().filter(**{name: value}).exists()):
        value = value.strip()
    return full_name(value, caller) if name == "model" and value else value


def _full_names(name: str, caller: Caller) -> list[str]:
    models = _models(caller)
    return [name] if name in models else [each for each in ModelNames().meanings(name) if each in models] or [name]


def _field(form: Form, name: str, caller: Caller) -> dict[str, Any]:
    value, errors = form.data.get(name, ""), list(form.errors.get(name, ()))
    field: dict[str, Any] = {"name": name, "label": LABELS.get(name, name.replace("_", " ").capitalize())}
    if name.endswith(("_after", "_before")):
        field["is_time"] = True
        if errors and form.has_error(name, "invalid"):
            errors = ["Give a date as 2030-01-31, or a time as 2030-01-31 18:00."]
        elif not errors:
            value = _written(form.cleaned_data.get(name))
    elif name == "last":
        field["choices"] = [("", "Any time"), *PERIODS.items()]
    elif choices := getattr(form.fields[name], "choices", None):
        field["choices"] = [("", "Any"), *(choice for choice in choices if choice[0])]
    elif name in ("model", "team", "user", "key"):
        field["offers"] = offers(name, caller)
        field["options"] = format_html_join("", '<option value="{}">{}</option>', field["offers"])
        field["hint"] = dict(field["offers"]).get(value)
    return field | {"value": printable(value), "errors": [printable(str(error)) for error in errors]}


def _written(at: datetime | None) -> str:
    """A time in UTC, without the parts at its end that are zero."""
    if at is None:
        return ""
    return at.astimezone(UTC).replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00").removesuffix(":00")


def offers(name: str, caller: Caller) -> list[tuple[str, str]]:
    """Each value that the caller could find requests under, with a description if the value needs one."""
    users, keys, teams = User.objects.all(), ApiKey.objects.all(), Team.objects.all()
    if not caller.can("view_request"):
        keys = keys.filter(Q(user=caller.user) | Q(team__in=caller.teams))
        users = users.filter(Q(pk=caller.user.pk) | Q(memberships__team__in=caller.teams)).distinct()
        teams = teams.filter(memberships__user=caller.user)
    if name == "key":
        found = keys.order_by("-pk").values_list("public_id", "name", "user__username")[:MOST_CHOICES]
        return [(public_id, f"{title}, of {user}") for public_id, title, user in found]
    if name == "model":
        return [(printable(each) or "", "") for each in _models(caller)[:MOST_CHOICES]]
    rows, column = (users, "username") if name == "user" else (teams, "name")
    return [(each, "") for each in rows.order_by(column).values_list(column, flat=True)[:MOST_CHOICES]]


def _models(caller: Caller) -> list[str]:
    """Every model that has been served or, for a team's admin, those that they or their teams have called."""
    served = known_names()
    if not caller.can("view_request"):
        since = timezone.now().date() - timedelta(days=30)
        theirs = Q(user=caller.user) | Q(team__in=caller.teams.values())
        called = Tally.objects.filter(theirs, by_end_user__in=[False], day__gte=since).values_list("model", flat=True)
        served &= {*called.distinct(), *caller.visible().unsettled().values_list("model", flat=True)}
    return sorted(served)
