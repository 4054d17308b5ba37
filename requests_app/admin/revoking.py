"""Revoking keys. The page lists the keys and their live work, and only those are touched."""

from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from requests_app.admin import aborts, questions
from requests_app.admin.formats import counted
from requests_app.admin.forms import NoteForm
from requests_app.admin.key_forms import RevokeForm
from requests_app.admin.live_work import LiveWork
from requests_app.admin.pages import caller_of, go_back, url
from requests_app.admin.questions import Touched
from requests_app.auth.callers import Actor, Caller
from requests_app.core.writer import write_urgent
from requests_app.models import ApiKey, Batch, Request
from requests_app.operations import aborting, key_changes


def may_revoke(caller: Caller, key: ApiKey) -> bool:
    return caller.can_in(key.team_id, "revoke_apikey")


def page(
    http: HttpRequest, chosen: QuerySet[ApiKey], back: str, carried: Sequence[tuple[str, Any]] = ()
) -> HttpResponse:
    caller, shown = caller_of(http), questions.agreed(http)
    found = list(
        (ApiKey.objects.filter(pk__in=shown["keys"]) if shown else chosen).select_related("user").order_by("pk")
    )
    keys = [key for key in found if may_revoke(caller, key)]
    if not keys:
        messages.warning(http, "Nothing was revoked: you may revoke only the keys of your own teams.")
        return go_back(http, back)
    may_abort = all(caller.can_in(key.team_id, "abort_request") for key in keys)
    if "abort" in http.POST and not may_abort:
        caller.require("abort_request")
    requests, batches = Request.objects.filter(key__in=keys), Batch.objects.filter(key__in=keys)
    form = RevokeForm(http.POST if shown else None)
    if shown and form.is_valid():
        work = LiveWork(**shown["work"]) if form.cleaned_data["abort"] else None
        actor = caller.as_actor(form.cleaned_data["note"])
        _report(http, [write_urgent(_revoke, key, work, actor) for key in keys], bool(work))
        if work:
            again = len(keys) == 1 and caller.can_somewhere("view_request")
            aborts.report_the_rest(http, requests, batches, again and url("request_abort_some", key=keys[0].public_id))
        return go_back(http, back)

    work = LiveWork.find(requests, batches) if may_abort else LiveWork([], [])
    touched = [
        Touched("These keys are revoked", [f"{key}, of {key.user}" for key in keys]),
        Touched("You may not revoke these, so they stay", [str(key) for key in found if not may_revoke(caller, key)]),
        *work.summary("Live now, and left to finish unless you tick the box", "Unfinished batches"),
    ]
    return questions.ask(
        http,
        touched,
        {"keys": [key.pk for key in keys], "work": work._asdict()},
        title=f"Revoke {counted(len(keys), 'key')}",
        lead="Calls are refused, and sockets closed. This cannot be undone.",
        form=form if work.requests or work.batches or form.is_bound else NoteForm(),
        verb="Revoke",
        carried=carried,
        back=back,
    )


@transaction.atomic(savepoint=False)
def _revoke(key: ApiKey, work: LiveWork | None, actor: Actor) -> tuple[bool, aborting.Outcome]:
    was_working = ApiKey.objects.filter(pk=key.pk, revoked_at=None).exists()
    return was_working, key_changes.revoke(key, bool(work), actor, work and work.rows())


def _report(http: HttpRequest, results: list[tuple[bool, aborting.Outcome]], has_aborted: bool) -> None:
    revoked = sum(changed for changed, _ in results)
    stopped = [each for _, outcome in results for each in outcome.stopped]
    cancelled = [each for _, outcome in results for each in outcome.cancelled]
    said = [f"Revoked {counted(revoked, 'key')}."] if revoked else []
    if revoked < len(results):
        said.append(f"{counted(len(results) - revoked, 'key')} had already been revoked.")
    said += [aborts.report(stopped, cancelled)] if has_aborted else []
    messages.add_message(http, messages.SUCCESS if revoked or stopped else messages.WARNING, " ".join(said))
