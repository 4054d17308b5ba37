"""The forms that create, change and revoke a key."""

from datetime import UTC, datetime
from typing import Any

from django import forms
from django.contrib.auth.models import User
from django.http import HttpRequest
from django.utils import timezone

from requests_app.admin.formats import counted
from requests_app.admin.forms import NoteForm, models_field, remember_shown_values
from requests_app.admin.pages import caller_of
from requests_app.api.validation import INT32
from requests_app.models import ApiKey, Team
from requests_app.models.teams import LIMITS

EDITABLE = ("name", "team", "expires_at", *LIMITS)


def limit_fields() -> dict[str, Any]:
    """The fields for the limits that a key and a team both have."""
    return {
        "max_live_requests": _field("max_live_requests", label="Live requests", max_value=INT32),
        "requests_per_minute": _field("requests_per_minute", max_value=INT32),
        "tokens_per_day": _field("tokens_per_day"),
        "min_priority": _field("min_priority", label="Lowest priority number", min_value=-INT32, max_value=INT32),
        "budget_per_month": _field("budget_per_month"),
        "keep_texts_seconds": _field("keep_texts_seconds", label="Keep texts (seconds)", max_value=INT32),
        "models": models_field(),
    }


def describe_limits(limited: ApiKey | Team) -> list[str]:
    formats = {
        "max_live_requests": "{:,} live",
        "requests_per_minute": "{:,} a minute",
        "tokens_per_day": "{:,} tokens a day",
        "budget_per_month": "a budget of {:f} a month",
        "keep_texts_seconds": "texts kept for {:,} s",
    }
    said = [words.format(value) for name, words in formats.items() if (value := getattr(limited, name)) is not None]
    if limited.min_priority:
        said.append(f"priority from {limited.min_priority}")
    return said + ([] if limited.models is None else [counted(len(limited.models), "model")])


def _field(name: str, **options: Any) -> Any:
    return ApiKey._meta.get_field(name).formfield(**options)  # type: ignore[union-attr]


class KeyForm(forms.Form):
    name = _field("name")
    team = forms.ModelChoiceField(
        Team.objects.none(), required=False, empty_label="No team", help_text="A key stays in its team for good."
    )
    expires_at = _field(
        "expires_at",
        label="Expires (UTC)",
        help_text="Empty means never.",
        widget=forms.DateTimeInput({"type": "datetime-local", "step": "any"}, "%Y-%m-%dT%H:%M:%S"),
    )

    def __init__(self, http: HttpRequest, initial: dict[str, Any]) -> None:
        super().__init__(http.POST if http.method == "POST" else None, initial=initial, label_suffix="")
        self.fields |= limit_fields() | NoteForm().fields

    @classmethod
    def for_key(cls, http: HttpRequest, key: ApiKey) -> "KeyForm":
        expiry = key.expires_at and key.expires_at.astimezone(UTC).replace(microsecond=0)
        form = cls(http, {name: getattr(key, name) for name in EDITABLE} | {"expires_at": expiry, "team": key.team_id})
        if key.team_id:
            del form.fields["team"]
        else:
            form.offer("team", Team.objects.order_by("name"))
        remember_shown_values(form)
        return form

    def offer(self, name: str, rows: Any) -> None:
        field: Any = self.fields[name]
        field.queryset = rows

    def clean_expires_at(self) -> datetime | None:
        expiry = self.cleaned_data["expires_at"]
        if "expires_at" in self.changed_data and expiry and not (expiry.year < 9999 and expiry > timezone.now()):
            raise forms.ValidationError("Enter a time in the future.")
        return expiry


class NewKeyForm(KeyForm):
    field_order = ["user"]

    user = forms.ModelChoiceField(User.objects.none())

    def __init__(self, http: HttpRequest) -> None:
        super().__init__(http, {"min_priority": 0})
        caller, users, teams = caller_of(http), User.objects.filter(is_active=True), Team.objects.all()
        if not caller.can("add_apikey"):
            users, teams = (
                users.filter(memberships__team__in=caller.teams).distinct(),
                teams.filter(pk__in=caller.teams),
            )
            self.fields["team"] = forms.ModelChoiceField(teams, empty_label=None)
            self.initial = {}  # The key then gets the lowest priority number that its team allows.
        self.offer("user", users.order_by("username"))
        self.offer("team", teams.order_by("name"))


class RevokeForm(NoteForm):
    field_order = ["abort"]

    abort = forms.BooleanField(required=False, label="Also abort the queued and running requests", label_suffix="")
