"""Aborts that a caller asks for, as opposed to those that follow a disconnect, a timeout or a shutdown."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import Any

from django.db import transaction
from django.db.models import Exists, Max, OuterRef, Q, QuerySet

from requests_app.auth.callers import AbortScope, Actor
from requests_app.core import database
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import batches as batch_changes
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import AbortCause, EndedRequest
from requests_app.models import Batch, Choice, Request
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import audit
from requests_app.operations.selectors import Selector

REQUEST_BYTES, CHOICE_BYTES = 400, 60  # what each takes in an Outcome

_CHOICE_ID = re.compile(r"(.+)_(0|[1-9][0-9]{0,8})")

# It aborts the live requests and cancels the batches or, in a dry run, only lists them.
Stop = Callable[[RequestQuerySet, QuerySet[Batch]], "Outcome"]
Write = Callable[..., "Outcome"]  # calls a Stop, on this thread or on the writer's


@dataclass
class Outcome:
    stopped: list[EndedRequest]
    not_found: list[str] = field(default_factory=list)  # the names that matched nothing live
    already_finished: dict[str, str] = field(default_factory=dict)  # of those, the status of each that has ended
    public_id: str = field(default_factory=audit.new_id)
    cancelled: list[str] = field(default_factory=list)  # the ids of batches


def abort(selector: Selector, abort_scope: AbortScope, actor: Actor, write: Write = call) -> Outcome:
    """Only the change itself runs through `write`, so that looking up thousands of names holds no lock."""
    return _audited(actor, selector.to_json(), lambda stop: _select(selector, abort_scope, stop), write)


def abort_listed(
    requests: RequestQuerySet, described: Mapping[str, Any], actor: Actor, batches: QuerySet[Batch] | None = None
) -> Outcome:
    """Aborts requests that no Selector can describe, such as those that the admin's list filters match."""
    return _audited(
        actor,
        described,
        lambda stop: stop(requests.among_live(), Batch.objects.none() if batches is None else batches),
        call,
    )


def dry_run(selector: Selector, abort_scope: AbortScope, meter: Meter | None = None) -> Outcome:
    with database.read_snapshot():
        return _select(selector, abort_scope, partial(_as_if_stopped, meter=meter or Meter()))


def stop_with_batches(requests: RequestQuerySet, batches: QuerySet[Batch], cause: AbortCause) -> Outcome:
    """Call it in a transaction. A batch must stop with its requests, or its next lines would take their place."""
    cancelled = batch_changes.stop(batches)
    return Outcome(transitions.abort(_with_lines(requests, cancelled), cause), cancelled=list(cancelled.values()))


def audit_result(outcome: Outcome) -> dict[str, Any]:
    return audit.stopped_result(outcome.stopped) | ({"cancelled": outcome.cancelled} if outcome.cancelled else {})


def _with_lines(requests: RequestQuerySet, batches: Mapping[int, str]) -> RequestQuerySet:
    if not batches:
        return requests
    either = Request.objects.filter(Q(batch__in=batches) | Q(Exists(requests.filter(pk=OuterRef("pk")))))
    return either.among_live()


def _audited(actor: Actor, selector: Mapping[str, Any], select: Callable[[Stop], Outcome], write: Write) -> Outcome:
    public_id = audit.new_id()
    cause = AbortCause(Request.Reason.REQUESTED, actor, public_id if actor.is_operator else None)

    @transaction.atomic(savepoint=False)
    def stop(requests: RequestQuerySet, batches: QuerySet[Batch]) -> Outcome:
        outcome = stop_with_batches(requests, batches, cause)
        if actor.is_operator:
            audit.record(actor, audit.Action.ABORT, selector, audit_result(outcome), public_id)
        return outcome

    def stop_if_any(requests: RequestQuerySet, batches: QuerySet[Batch]) -> Outcome:
        is_nothing = requests.query.is_empty() and batches.query.is_empty() and not actor.is_operator
        return Outcome([]) if is_nothing else write(stop, requests, batches)

    outcome = select(stop_if_any)
    outcome.public_id = public_id
    return outcome


def _as_if_stopped(requests: RequestQuerySet, batches: QuerySet[Batch], meter: Meter) -> Outcome:
    cancelled = dict(batch_changes.in_progress(batches).values_list("pk", "public_id"))
    live = _with_lines(requests, cancelled).live()
    counts = live.values_list("pk", "public_id", "completion_tokens", "choice_count")
    meter.count(sum(REQUEST_BYTES + CHOICE_BYTES * choice_count for *_, choice_count in counts))
    found = {pk: EndedRequest(public_id, tokens, {}) for pk, public_id, tokens, _ in counts}
    for some in database.in_batches(list(found), 100):
        choices = Choice.objects.filter(request__in=some, finish_reason=None).order_by("request", "index")
        for pk, index, count in choices.values_list("request", "index", "completion_tokens"):
            found[pk].choices[index] = count
    return Outcome([found[pk] for pk in sorted(found)], cancelled=list(cancelled.values()))


def _select(selector: Selector, abort_scope: AbortScope, stop: Stop) -> Outcome:
    if selector.req_ids:
        by_id, by_label = selector.narrow(abort_scope.requests), selector.narrow(abort_scope.labelled)
        return _by_name(selector.req_ids, by_id, by_label, stop)
    return stop(selector.narrow(abort_scope.requests).among_live(), selector.whole_batches(abort_scope.batches))


def _by_name(names: list[str], by_id: RequestQuerySet, by_label: RequestQuerySet, stop: Stop) -> Outcome:
    """Looks each name up as an id in `by_id` and, if that finds nothing, as a label in `by_label`."""
    names = list(dict.fromkeys(names))
    named, live = _match_ids(names, by_id)
    matches = {name: [public_id] for name, public_id in named.items()}
    if labels := [name for name in names if name not in matches]:
        for label, public_id in by_label.filter(label__in=labels).among_live().values_list("label", "public_id"):
            matches.setdefault(label or "", []).append(public_id)
            live.add(public_id)

    ids = {public_id for found in matches.values() for public_id in found}
    stopped = stop(
        Request.objects.filter(public_id__in=live) if live else Request.objects.none(), Batch.objects.none()
    ).stopped
    stopped_ids = {request.public_id for request in stopped}
    missed = [name for name in names if stopped_ids.isdisjoint(matches.get(name, ()))]
    if not missed:
        return Outcome(stopped)

    status_by_id = dict(Request.objects.filter(public_id__in=ids - stopped_ids).values_list("public_id", "status"))
    ended = by_label.filter(label__in=labels, finished_at__isnull=False)
    latest = ended.values("label").annotate(latest=Max("pk")).values("latest")
    status_by_label = dict(Request.objects.filter(pk__in=latest).values_list("label", "status"))
    statuses = {
        name: status_by_id.get(matches[name][0]) if name in matches else status_by_label.get(name) for name in missed
    }
    return Outcome(stopped, missed, {name: status for name, status in statuses.items() if status})


def _match_ids(names: list[str], requests: RequestQuerySet) -> tuple[dict[str, str], set[str]]:
    """Maps each name that is a request's id, or the id of one of its choices (`ID_0`), to the request's id.

    Also returns those of the ids that are live.
    """
    parts = {name: (found[1], int(found[2])) for name in names if (found := _CHOICE_ID.fullmatch(name))}
    candidates = requests.filter(public_id__in={*names, *(stem for stem, _ in parts.values())})
    rows = candidates.values_list("public_id", "choice_count", "finished_at")
    choice_counts = {public_id: count for public_id, count, _ in rows}
    by_choice = {name: stem for name, (stem, index) in parts.items() if index < choice_counts.get(stem, 0)}
    named = by_choice | {name: name for name in names if name in choice_counts}
    return named, {public_id for public_id, _, finished_at in rows if not finished_at} & set(named.values())
