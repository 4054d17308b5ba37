"""Aborting from the admin: a page lists what would be stopped, asks for confirmation, and reports the result."""

from collections.abc import Callable, Sequence
from typing import Any

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpRequest, HttpResponse

from requests_app.admin import filter_bar
from requests_app.admin.formats import counted, listed
from requests_app.admin.forms import NoteForm
from requests_app.admin.listing import LIST_PARAMETERS, Listing
from requests_app.admin.pages import caller_of, go_back, render
from requests_app.admin.pauses import describe_pause
from requests_app.api.control.filters import validate_query
from requests_app.auth.callers import Actor
from requests_app.core import database, limits
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent
from requests_app.lifecycle.changes import EndedRequest
from requests_app.models import Request
from requests_app.models.fields import printable
from requests_app.models.requests import LIVE, RequestQuerySet
from requests_app.operations import aborting, pauses
from requests_app.operations.selectors import LOOKUPS, Selector
from requests_app.reporting.models import short_model

LISTED = 20
NAMED_IN_REPORT = 5


class SelectorForm(forms.Form):
    user = forms.CharField(required=False, strip=False)
    key = forms.CharField(required=False, strip=False)
    team = forms.CharField(required=False, strip=False)
    model = forms.CharField(required=False, strip=False)
    end_user = forms.CharField(required=False, strip=False)
    session = forms.CharField(required=False, strip=False)
    conversation = forms.CharField(required=False, strip=False)
    batch = forms.CharField(required=False, strip=False)
    older_than = forms.FloatField(required=False, min_value=0, max_value=limits.AGE_SECONDS)


class PauseFirstForm(NoteForm):
    pause = forms.BooleanField(required=False, label="Pause first, so that retries are refused", label_suffix="")


def by_form(http: HttpRequest, back: str) -> HttpResponse:
    if redirection := filter_bar.tidied(http):
        return redirection
    caller, form, title = caller_of(http), SelectorForm(http.GET), "Abort by selector"
    if form.is_valid():
        filter_bar.check_model(form, caller)
    if form.is_valid() and form.cleaned_data["older_than"] == 0 and len(http.GET) == 1:
        form.add_error("older_than", "Alone, 0 selects every request. Use “Abort all” for that.")
    bar = filter_bar.fields(form, form.fields, caller)
    if form.errors or not http.GET:
        status = 400 if form.errors or http.method == "POST" else 200
        return render(http, "confirm_abort", status, title=title, bar=bar)
    validate_query(http.GET, form)
    selector = Selector(**{name: form.cleaned_data[name] for name in http.GET})
    return by_selector(http, selector, title, back, bar=bar)


def by_selector(http: HttpRequest, selector: Selector, title: str, back: str, **page: Any) -> HttpResponse:
    caller, given = caller_of(http), selector.to_json()
    scope, unknown = caller.abort_scope(), selector.unknown_names(caller)
    matching = selector.narrow(scope.requests)
    if selector.req_ids:
        matching = matching.filter(public_id__in=selector.req_ids)
    pausable = {"all": True} if selector.stop_all else given if list(given) in (["user"], ["key"]) else {}

    @transaction.atomic(savepoint=False)
    def stop(actor: Actor, pause: bool) -> tuple[aborting.Outcome, str]:
        paused = describe_pause(pausable, pauses.pause(pausable, actor), actor.note) if pause else ""
        return aborting.abort(selector, scope, actor), paused

    if not selector.req_ids and "confirmed" not in http.POST:
        page["batches"] = aborting.dry_run(selector, scope).cancelled
    form = PauseFirstForm if pausable and not unknown and caller.can("pause") else NoteForm
    page |= {"title": title, "back": back, "includes_new": not selector.req_ids}
    return _confirm(http, matching, stop, form, unknown={k: printable(v) for k, v in unknown.items()}, **page)


def by_list(http: HttpRequest) -> HttpResponse:
    """Aborts the list's ticked rows or, with `select_across`, every request that its filters match."""
    caller, back = caller_of(http), http.get_full_path()
    chosen, allowed = Listing(http.GET, caller).chosen, caller.abort_scope().requests
    if not forms.BooleanField().to_python(http.POST.get("select_across")):
        pks = [pk for pk in http.POST.getlist("_selected_action") if pk.isdecimal() and len(pk) < 19]
        ticked = allowed.starting_from(Request.objects.filter(pk__in=pks))
        if not (ids := list(ticked.values_list("public_id", flat=True))):
            messages.warning(http, "Nothing was aborted: select some requests that you may abort.")
            return go_back(http, back)
        return by_selector(http, Selector(ids), "Abort selected requests", back)

    given = chosen.given
    if given.get("stage") != "ended" and set(given.get("status", LIVE)) >= set(LIVE):
        names = {name: value for name, value in given.items() if name not in ("stage", "status")}
        if not names:
            return by_selector(http, Selector(stop_all=True), "Abort all live requests", back)
        if names.keys() <= LOOKUPS.keys() and "model" not in names:  # A selector would take a model's alias too.
            return by_selector(http, Selector(**names), "Abort all that match", back)
    matching = chosen.qs & allowed
    filters = {name: ",".join(values) for name, values in http.GET.lists() if name not in LIST_PARAMETERS}

    def stop(actor: Actor, pause: bool) -> tuple[aborting.Outcome, str]:
        return aborting.abort_listed(matching, {"filters": filters}, actor), ""

    page = {"title": "Abort all that match", "back": back, "includes_new": True}
    return _confirm(http, matching, stop, NoteForm, **page)


def _confirm(
    http: HttpRequest,
    requests: RequestQuerySet,
    stop: Callable[[Actor, bool], tuple[aborting.Outcome, str]],
    form_class: type[NoteForm],
    **page: Any,
) -> HttpResponse:
    form = form_class(http.POST if "confirmed" in http.POST else None)
    if form.is_valid():
        if "pause" in http.POST and "pause" not in form.fields:
            raise ApiError("permission_denied", "That cannot be paused from here, so nothing was aborted either.")
        actor = caller_of(http).as_actor(form.cleaned_data["note"])
        outcome, paused = write_urgent(stop, actor, form.cleaned_data.get("pause", False))
        level = messages.SUCCESS if outcome.stopped or outcome.cancelled else messages.WARNING
        messages.add_message(http, level, f"{paused} {report(outcome.stopped, outcome.cancelled)}".strip())
        return go_back(http, page["back"])

    live = requests.among_live()
    count = live.count()
    fields = ("public_id", "status", "user__username", "label", "end_user", "model", "completion_tokens")
    rows = live.order_by(database.unindexed("pk").desc()).values(*fields)[:LISTED]
    carried = ("action", "select_across", "_selected_action", "next")  # The list's form must be sent again.
    return render(
        http,
        "confirm_abort",
        form=form,
        count=count,
        listed=[
            {name: printable(str(value)) if value is not None else "" for name, value in row.items()}
            | {"model": printable(short_model(row["model"] or ""))}
            for row in rows
        ],
        unlisted=max(0, count - LISTED),
        spares_batches=not page.get("batches") and live.filter(batch__isnull=False).exists(),
        carried=[(name, value) for name in carried for value in http.POST.getlist(name)],
        **page,
    )


def report(stopped: Sequence[EndedRequest], cancelled: Sequence[str] = ()) -> str:
    said = []
    if stopped:
        named = [
            f"{each.public_id} ({each.completion_tokens} token{'s' * (each.completion_tokens != 1)})"
            for each in stopped
        ]
        said.append(f"Aborted {counted(len(stopped), 'request')}: {_some_of(named)}.")
    if cancelled:
        said.append(f"Cancelled {counted(len(cancelled), 'batch', 'batches')}: {_some_of(cancelled)}.")
    return " ".join(said) or "Nothing was aborted: none of those requests was still live."


def _some_of(names: Sequence[str]) -> str:
    more = len(names) - NAMED_IN_REPORT
    return listed([*names[:NAMED_IN_REPORT], f"{more:,} more"]) if more > 0 else ", ".join(names)
