"""The forms that create, change and revoke a key, and make a browser token."""

from datetime import UTC, datetime
from typing import Any

from django import forms
from django.contrib.auth.forms import UsernameField
from django.contrib.auth.models import User
from django.http import HttpRequest
from django.utils import timezone

from requests_app.admin.edits import EditForm
from requests_app.admin.formats import counted
from requests_app.admin.forms import ModelsField, NoteForm
from requests_app.admin.pages import caller_of
from requests_app.admin.questions import Touched
from requests_app.api.validation import INT32
from requests_app.core import limits
from requests_app.models import ApiKey, Team
from requests_app.models.teams import LIMITS

EDITABLE = ("name", "team", "expires_at", *LIMITS)


def limit_fields() -> dict[str, Any]:
    """The fields for the limits that a key and a team both have."""
    return {
        "max_live_requests": _field("max_live_requests", label="Live requests", max_value=INT32),
        "requests_per_minute": _field("requests_per_minute", max_value=INT32),
        "tokens_per_minute": _field("tokens_per_minute"),
        "tokens_per_day": _field("tokens_per_day"),
        "min_priority": _field("min_priority", label="Lowest priority number", min_value=-INT32, max_value=INT32),
        "budget_per_month": _field("budget_per_month"),
        "keep_texts_seconds": _field("keep_texts_seconds", label="Keep texts (seconds)", max_value=INT32),
        "models": ModelsField(),
    }


def describe_limits(limited: ApiKey | Team) -> list[str]:
    formats = {
        "max_live_requests": "{:,} live",
        "requests_per_minute": "{:,} a minute",
        "tokens_per_minute": "{:,} tokens a minute",
        "tokens_per_day": "{:,} tokens a day",
        "budget_per_month": "a budget of {:f} a month",
        "keep_texts_seconds": "texts kept for {:,} s",
    }
    said = [words.format(value) for name, words in formats.items() if (value := getattr(limited, name)) is not None]
    if limited.min_priority:
        said.append(f"priority from {limited.min_priority}")
    return said + ([] if limited.models is None else [counted(len(limited.models), "model")])


def blanked_by(values: dict[str, Any], stored: ApiKey | Team) -> Touched:
    """A shorter time for keeping texts applies to those that are stored already."""
    seconds, before = values.get("keep_texts_seconds"), stored.keep_texts_seconds
    is_shorter = seconds is not None and (before is None or seconds < before)
    lines = [f"Those of {stored} that are over {seconds:,} s old"] if is_shorter else []
    return Touched("These prompts, outputs and files are removed for good", lines)


def _field(name: str, **options: Any) -> Any:
    return ApiKey._meta.get_field(name).formfield(**options)  # type: ignore[union-attr]


def key_fields() -> dict[str, Any]:
    team = forms.ModelChoiceField(
        Team.objects.order_by("name"),
        required=False,
        empty_label="No team",
        help_text="A key stays in its team for good.",
    )
    widget = forms.DateTimeInput({"type": "datetime-local", "step": "any"}, "%Y-%m-%dT%H:%M:%S")
    expiry = _field("expires_at", label="Expires (UTC)", help_text="Empty means never.", widget=widget)
    return {"name": _field("name"), "team": team, "expires_at": expiry} | limit_fields()


class KeyForm(EditForm):
    @classmethod
    def for_key(cls, http: HttpRequest, key: ApiKey) -> "KeyForm":
        fields, expiry = key_fields(), key.expires_at and key.expires_at.astimezone(UTC).replace(microsecond=0)
        if key.team_id and "team" not in http.POST:  # A page from before the key's move still has the field.
            del fields["team"]
        initial = {name: getattr(key, name) for name in EDITABLE} | {"expires_at": expiry, "team": key.team_id}
        return cls(http, fields, initial)

    def clean_expires_at(self) -> datetime | None:
        expiry = self.cleaned_data["expires_at"]
        if "expires_at" in self.changed_data and expiry and not (expiry.year < 9999 and expiry > timezone.now()):
            raise forms.ValidationError("Enter a time in the future.")
        return expiry


class NewKeyForm(KeyForm):
    def __init__(self, http: HttpRequest) -> None:
        caller, users, fields = caller_of(http), User.objects.filter(is_active=True).order_by("username"), key_fields()
        if caller.can("add_apikey"):
            new_user = UsernameField(required=False, max_length=150, label="Or a new user", help_text="Their name.")
            whose = {"user": forms.ModelChoiceField(users, required=False), "new_user": new_user}
            super().__init__(http, whose | fields, {"min_priority": 0})
        else:
            whose = {"user": forms.ModelChoiceField(users.filter(memberships__team__in=caller.teams).distinct())}
            fields["team"] = forms.ModelChoiceField(
                fields["team"].queryset.filter(pk__in=caller.teams), empty_label=None
            )
            super().__init__(http, whose | fields, {})  # The key gets the lowest priority number that its team allows.

    def clean(self) -> None:
        user, name = self.cleaned_data.get("user"), self.cleaned_data.get("new_user")
        if self.has_error("user") or self.has_error("new_user"):
            return
        if bool(user) == bool(name):
            self.add_error("user", "Choose a user, or name a new one, but not both.")
        elif name and (known := User.objects.filter(username__iexact=name).first()):
            self.add_error("new_user", f"There is a user {known} already. Choose them above.")


class RevokeForm(NoteForm):
    field_order = ["abort"]

    abort = forms.BooleanField(required=False, label="Also abort the work that is listed", label_suffix="")


class TokenForm(forms.Form):
    end_user = forms.CharField(max_length=limits.NAME_LENGTH, help_text="The token sees only this end user's requests.")
    expires_in = forms.IntegerField(
        label="Expires in (seconds)", min_value=1, max_value=limits.TOKEN_SECONDS, initial=600
    )
