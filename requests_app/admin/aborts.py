"""Aborting from the admin: a page lists what would be stopped, and only that is stopped once it is confirmed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from django import forms
from django.contrib import messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from requests_app.admin import filter_bar, questions
from requests_app.admin.formats import counted, listed
from requests_app.admin.forms import NoteForm
from requests_app.admin.listing import LIST_PARAMETERS, Listing
from requests_app.admin.live_work import LiveWork
from requests_app.admin.pages import caller_of, go_back, render, url
from requests_app.admin.pauses import describe_pause
from requests_app.api.control.filters import validate_query
from requests_app.auth.callers import Actor
from requests_app.core import database, limits
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent
from requests_app.lifecycle.changes import EndedRequest
from requests_app.models import Batch, Request
from requests_app.models.fields import printable
from requests_app.models.requests import LIVE, RequestQuerySet
from requests_app.operations import aborting, pauses
from requests_app.operations.selectors import LOOKUPS, Selector
from requests_app.reporting.models import short_model

LISTED = 50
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


@dataclass(frozen=True)
class Matches:
    """What a page's inputs select just now."""

    requests: RequestQuerySet
    described: Mapping[str, Any]  # for the audit trail
    batches: QuerySet[Batch] = field(default_factory=Batch.objects.none)
    pausable: pauses.Selector = field(default_factory=dict)
    address: str | None = None  # of a page that would list them again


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
    given = selector.to_json()
    for kind in {"session", "conversation"} & given.keys():
        if given.keys() <= {kind, "user"}:
            title = printable(f"Stop the {kind} {given[kind]}") or title
    chosen = listed([f"{name.replace('_', ' ')} “{value}”" for name, value in given.items()])
    return by_selector(http, selector, title, back, bar=bar, chosen=printable(chosen))


def by_selector(http: HttpRequest, selector: Selector, title: str, back: str, **page: Any) -> HttpResponse:
    caller, given = caller_of(http), selector.to_json()
    scope, unknown = caller.abort_scope(), selector.unknown_names(caller)
    matching = selector.narrow(scope.requests)
    if selector.req_ids:
        matches = Matches(matching.filter(public_id__in=selector.req_ids), given)
    else:
        pausable = {"all": True} if selector.stop_all else given if list(given) in (["user"], ["key"]) else {}
        address = url("request_abort_all") if selector.stop_all else url("request_abort_some", **given)
        offered = pausable if not unknown and caller.can("pause") else {}
        matches = Matches(matching, given, selector.whole_batches(scope.batches), offered, address)
    return _confirm(
        http, matches, title=title, back=back, unknown={k: printable(v) for k, v in unknown.items()}, **page
    )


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
    filters = {name: ",".join(values) for name, values in http.GET.lists() if name not in LIST_PARAMETERS}
    return _confirm(http, Matches(chosen.qs & allowed, {"filters": filters}), title="Abort all that match", back=back)


def _confirm(http: HttpRequest, matches: Matches, **page: Any) -> HttpResponse:
    shown = questions.agreed(http)
    # Ids select no request that was not on the page, so their answer needs no list.
    is_named = "req_ids" in matches.described
    is_sent = questions.is_answer(http) if is_named else shown is not None
    form = (PauseFirstForm if matches.pausable else NoteForm)(http.POST if is_sent else None)
    if form.is_valid():
        if "pause" in http.POST and "pause" not in form.fields:
            raise ApiError("permission_denied", "That cannot be paused from here, so nothing was aborted either.")
        caller = caller_of(http)
        requests, batches = (matches.requests, matches.batches) if is_named else LiveWork(*shown).rows()
        allowed = caller.within("abort_request")
        pause = matches.pausable if form.cleaned_data.get("pause") else {}
        actor = caller.as_actor(form.cleaned_data["note"])
        outcome, paused = write_urgent(_stop, requests.filter(allowed), batches.filter(allowed), matches, pause, actor)
        level = messages.SUCCESS if outcome.stopped or outcome.cancelled else messages.WARNING
        messages.add_message(http, level, f"{paused} {report(outcome.stopped, outcome.cancelled)}".strip())
        if not is_named:
            report_the_rest(http, matches.requests, matches.batches, matches.address)
        return go_back(http, page["back"])

    with database.read_snapshot():
        work = LiveWork.find(matches.requests, matches.batches)
        fields = ("public_id", "status", "user__username", "label", "end_user", "model", "completion_tokens")
        rows = list(Request.objects.filter(pk__in=work.requests[-LISTED:]).order_by("-pk").values(*fields))
        whose, batches_shown = work.summary("Whose they are", "These batches are cancelled, with all of their lines")
        spares_batches = work.rows()[0].filter(batch__isnull=False).exclude(batch__in=work.batches).exists()
    return questions.ask(
        http,
        [whose, batches_shown] if len(work.requests) > 1 else [batches_shown],
        work,
        "confirm_abort",
        form=form,
        has_changed=False,
        count=len(work.requests),
        listed=[
            {name: printable(str(value)) if value is not None else "" for name, value in row.items()}
            | {"model": printable(short_model(row["model"] or ""))}
            for row in rows
        ],
        unlisted=len(work.requests) - len(rows),
        is_named=is_named,
        spares_batches=spares_batches,
        carried=questions.selection(http),
        **page,
    )


@transaction.atomic(savepoint=False)
def _stop(
    requests: RequestQuerySet, batches: QuerySet[Batch], matches: Matches, pause: pauses.Selector, actor: Actor
) -> tuple[aborting.Outcome, str]:
    paused = describe_pause(pause, pauses.pause(pause, actor), actor.note) if pause else ""
    return aborting.abort_listed(requests, matches.described, actor, batches), paused


def report_the_rest(http: HttpRequest, requests: RequestQuerySet, batches: QuerySet[Batch], address: Any) -> None:
    """Says what still matches after an abort, because it came after the page was shown."""
    rest = LiveWork.find(requests, batches)
    left = [counted(len(rest.requests), "request")] * bool(rest.requests)
    left += [counted(len(rest.batches), "batch", "batches")] * bool(rest.batches)
    if left:
        link = format_html(' <a data-dialog href="{}">See and abort the rest</a>', address) if address else ""
        said = "Still live: {} that came after the list was shown.{}"
        messages.warning(http, format_html(said, listed(left), link))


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
