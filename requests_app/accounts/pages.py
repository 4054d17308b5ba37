"""The page where whoever has signed in sees their usage, and makes and revokes their keys."""

from itertools import islice
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.db.models import F
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST

from requests_app.auth.callers import Caller
from requests_app.auth.grants import granted
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import write_urgent, writer
from requests_app.models import ApiKey, Team
from requests_app.models.fields import printable
from requests_app.operations import key_changes, key_states, own_keys
from requests_app.reporting import usage

LISTED_ROWS = 100
LISTED_DEAD_KEYS = 10

signed_in = login_required(login_url="admin:login")


class KeyForm(forms.Form):
    name = forms.CharField(max_length=100, label="What it is for", label_suffix="")
    team = forms.ModelChoiceField(Team.objects.none(), to_field_name="name", empty_label=None, label_suffix="")
    seen = forms.IntegerField(widget=forms.HiddenInput)

    def __init__(self, user: User, data: Any = None) -> None:
        super().__init__(data, initial={"seen": own_keys.newest(user)})
        field: Any = self.fields["team"]
        field.queryset = own_keys.teams_of(user)
        if not (field.queryset.exists() or self.data.get("team")):
            del self.fields["team"]


class MonthForm(forms.Form):
    month = forms.DateField(input_formats=["%Y-%m"], required=False)


def render(http: HttpRequest, template: str, status: int = 200, **page: Any) -> TemplateResponse:
    return TemplateResponse(http, f"account/{template}.html", admin.site.each_context(http) | page, status=status)


def refuse(http: HttpRequest, error: ApiError, title: str) -> HttpResponse:
    response = render(http, "refusal", error.status, title=title, message=printable(error.message))
    if error.status == 429:
        response["Retry-After"] = error.retry_after
    return response


@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
@signed_in
def account(http: HttpRequest) -> HttpResponse:
    caller = own_caller(http)
    if http.method != "POST":
        return _show(http, KeyForm(caller.user))
    if not (form := KeyForm(caller.user, http.POST)).is_valid():
        return _show(http, form, 400)
    name, team, seen = map(form.cleaned_data.get, ("name", "team", "seen"))
    try:
        key, secret = writer.submit(own_keys.create, caller.user, name, team, seen, caller.as_actor()).result()
    except ApiError as error:
        return _show(http, KeyForm(caller.user), error.status, refusal=printable(error.message))
    # The secret is in this reply itself. To show it after a redirect, Reins would have to store it.
    base_url = http.build_absolute_uri(f"{settings.REINS_PATH_PREFIX}/v1")
    return _show(http, KeyForm(caller.user), made=key, secret=secret, base_url=base_url)


@never_cache
@require_POST
def revoke(http: HttpRequest) -> HttpResponse:
    if http.user.is_authenticated:
        caller, public_id = own_caller(http), http.POST.get("key", "")
        key = caller.user.api_keys.filter(public_id=printable(public_id)).first()
        if key is None:
            return refuse(http, ApiError("not_found", f"You have no key {quoted(public_id)}."), "No key was revoked")
        if not key.revoked_at:  # Each revocation has an audit entry, so repeating one could fill the trail.
            write_urgent(key_changes.revoke, key, False, caller.as_actor())
        messages.success(http, f"Revoked {key}.")
    return redirect(reverse("account"))


def own_caller(http: HttpRequest) -> Caller:
    """Here even an operator acts only on what is their own, so the caller has none of its user's permissions."""
    user: Any = http.user
    return Caller(getattr(user, "_wrapped", user), may_generate=False)


def _show(http: HttpRequest, form: KeyForm, status: int = 200, **page: Any) -> HttpResponse:
    caller, chosen = own_caller(http), MonthForm(http.GET)
    if not chosen.is_valid() or ((month := chosen.cleaned_data["month"]) and not 1970 <= month.year < 9999):
        page, status, month = {"refusal": "The month must be written as in 2030-01."} | page, 400, None
    month = month or timezone.now().date().replace(day=1)
    keys = caller.user.api_keys.select_related("team").order_by("-pk")
    working = list(keys.filter(pk__in=ApiKey.objects.working().filter(user=caller.user)))
    dead = keys.exclude(pk__in=[key.pk for key in working]).order_by(F("revoked_at").desc(nulls_last=True), "-pk")
    listed = [*working, *dead[:LISTED_DEAD_KEYS]]
    states = key_states.states_of(listed)
    refusals = own_keys.refusals(caller.user)
    if team_field := form.fields.get("team"):
        team_field.widget.choices = [(team.name, team.name) for team, reason in refusals.items() if team and not reason]
    filters = {"user": caller.user.get_username(), "month": month}
    rows = list(islice(usage.report(["key", "team", "model"], filters, caller), LISTED_ROWS + 1))
    names = dict(keys.filter(public_id__in=[row["key"] for row in rows if row["key"]]).values_list("public_id", "name"))
    return render(
        http,
        "account",
        status,
        title="Your account",
        form=form,
        keys=[(key, states[key.pk], key in working) for key in listed],
        may_make_key=not all(refusals.values()),
        obstacles=[
            each for each in dict.fromkeys(map(printable, refusals.values())) if each and each != page.get("refusal")
        ],
        has_working_key=bool(working),
        lacks_staff=not caller.user.is_staff and (caller.user.is_superuser or bool(granted(caller.user.pk))),
        days=settings.REINS_OWN_KEY_DAYS,
        month=month,
        rows=[row | {"name": names.get(row["key"]), "model": printable(row["model"])} for row in rows[:LISTED_ROWS]],
        has_more=len(rows) > LISTED_ROWS,
        total=next(usage.report([], filters, caller)),
        identity=caller.user.identities.filter(issuer=settings.REINS_OIDC_ISSUER).first(),
        **page,
    )
