"""Aborting from the admin: a page lists what would be stopped, asks for confirmation, and reports the result."""

from collections.abc import Callable
from typing import Any

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import pluralize

from requests_app.admin.pages import NoteForm, caller_of, go_back, render, without_blanks
from requests_app.api.control.filters import validate_query
from requests_app.auth.callers import Actor
from requests_app.core import database, limits
from requests_app.core.writer import write_urgent
from requests_app.lifecycle.changes import EndedRequest
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import aborting, pauses
from requests_app.operations.selectors import Selector

LISTED = 20


class SelectorForm(forms.Form):
    user = forms.CharField(required=False, strip=False)
    key = forms.CharField(required=False, strip=False, label="Key id")
    end_user = forms.CharField(required=False, strip=False)
    model = forms.CharField(required=False, strip=False)
    session = forms.CharField(required=False, strip=False)
    older_than = forms.FloatField(required=False, min_value=0, max_value=limits.AGE_SECONDS, label="Older than (s)")


class PauseFirstForm(NoteForm):
    pause = forms.BooleanField(required=False, label="Pause first, so that retries are refused", label_suffix="")


def by_form(http: HttpRequest, back: str) -> HttpResponse:
    if redirection := without_blanks(http):
        return redirection
    form, title = SelectorForm(http.GET), "Abort by selector"
    validate_query(http.GET, form)
    if not http.GET and http.method == "GET":
        return render(http, "confirm_abort", title=title, opts=Request._meta, selector_form=form)
    given: dict[str, Any] = {name: form.cleaned_data[name] for name in http.GET}
    selector, caller = Selector(**given), caller_of(http)
    unknown = selector.unknown_names(caller)
    return by_selector(http, selector, title, back, selector_form=form, unknown=unknown)


def by_selector(http: HttpRequest, selector: Selector, title: str, back: str, **page: Any) -> HttpResponse:
    caller, given = caller_of(http), selector.to_json()
    matching = selector.narrow(caller.abort_scope().requests)
    if selector.req_ids:
        matching = matching.filter(public_id__in=selector.req_ids)
    pausable = {"all": True} if selector.stop_all else given if list(given) in (["user"], ["key"]) else {}

    @transaction.atomic(savepoint=False)
    def stop(actor: Actor, pause: bool) -> aborting.Outcome:
        if pause:
            pauses.pause(pausable, actor)
        return aborting.abort(selector, caller.abort_scope(), actor)

    form = PauseFirstForm if pausable and caller.can("pause") else NoteForm
    return _confirm(http, matching, stop, form, title=title, back=back, includes_new=not selector.req_ids, **page)


def by_list(http: HttpRequest, requests: RequestQuerySet) -> HttpResponse:
    """Aborts the list's ticked rows or, after "Select all", every request that its filters match."""
    title, back = "Abort selected requests", http.get_full_path()
    if not forms.BooleanField().to_python(http.POST.get("select_across")):
        return by_selector(http, Selector(list(requests.values_list("public_id", flat=True))), title, back)
    described = {"filters": {name: value for name, value in http.GET.items() if name not in ("p", "o")}}

    def stop(actor: Actor, pause: bool) -> aborting.Outcome:
        return aborting.abort_listed(requests, described, actor)

    return _confirm(http, requests, stop, NoteForm, title=title, back=back, includes_new=True)


def _confirm(
    http: HttpRequest,
    requests: RequestQuerySet,
    stop: Callable[[Actor, bool], aborting.Outcome],
    form_class: type[NoteForm],
    **page: Any,
) -> HttpResponse:
    form = form_class(http.POST if "confirmed" in http.POST else None)
    if form.is_valid():
        actor = caller_of(http).as_actor(form.cleaned_data["note"])
        stopped = write_urgent(stop, actor, form.cleaned_data.get("pause", False)).stopped
        messages.add_message(http, messages.SUCCESS if stopped else messages.WARNING, report(stopped))
        return go_back(http, page["back"])

    live = requests.among_live()
    count = live.count()
    carried = ("action", "select_across", "_selected_action")  # The confirmation must send the list's form again.
    return render(
        http,
        "confirm_abort",
        opts=Request._meta,
        form=form,
        count=count,
        listed=live.prefetch_related("user").order_by(database.unindexed("pk").desc())[:LISTED],
        unlisted=max(0, count - LISTED),
        carried=[(name, value) for name in carried for value in http.POST.getlist(name)],
        **page,
    )


def report(stopped: list[EndedRequest]) -> str:
    if not stopped:
        return "Nothing was aborted: none of those requests was still live."
    counts = {each.public_id: each.completion_tokens for each in stopped[:LISTED]}
    named = ", ".join(f"{public_id} ({count} token{pluralize(count)})" for public_id, count in counts.items())
    more = f", and {len(stopped) - LISTED} more" if len(stopped) > LISTED else ""
    return f"Aborted {len(stopped)} request{pluralize(len(stopped))}: {named}{more}."
