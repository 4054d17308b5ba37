"""Every change of a request's state.

Each transition locks its request rows in primary-key order, changes only those that are still live, reads their
counts after the lock, and tells other processes after the commit.
"""

import logging
import uuid
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db import connection, transaction
from django.db.models import F, Value
from django.db.models.functions import Coalesce

from inference.interface.fairness import Capacity
from inference.interface.params import SamplingParams
from requests_app.auth.callers import Caller
from requests_app.core import database, notices
from requests_app.core.errors import ApiError
from requests_app.lifecycle import gate, outputs, queueing
from requests_app.lifecycle.changes import AbortCause, Claim, EndedRequest, Lease, OpenChoice, PreparedRequest, Progress
from requests_app.models import Body, Choice, Event, Pause, Process, Request
from requests_app.models.requests import RequestQuerySet

Status = Request.Status
STRIKES = 3  # a first loss is nobody's fault; each later one, of an engine that was resuming the request, is a strike

log = logging.getLogger(__name__)


@transaction.atomic(savepoint=False)
def admit(drafts: Sequence[PreparedRequest], caller: Caller, hold: Lease | None) -> list[Request]:
    """Queue all of the drafts, or none."""
    now = gate.lock_shared()
    gate.require_open(caller, len(drafts), now)
    turns = queueing.take_turns(drafts, caller.user.pk)
    batch = uuid.uuid4() if len(drafts) > 1 else None
    requests = Request.objects.bulk_create(
        Request(
            public_id=draft.public_id,
            label=draft.label,
            user=caller.user,
            key=caller.key,
            end_user=draft.end_user,
            by_token=caller.token is not None,
            batch=batch,
            model=draft.model,
            revision_id=draft.revision_id,
            endpoint=draft.endpoint,
            transport=draft.transport,
            background=draft.background,
            priority=draft.priority,
            turn=turn,
            status=Status.QUEUED,
            web=hold.web if hold else None,
            hold=hold.token if hold else None,
            choice_count=draft.choice_count,
            prompt_tokens=sum(map(len, draft.prompts)),
            created_at=now,
            deadline=now + timedelta(seconds=draft.timeout) if draft.timeout else None,
        )
        for draft, turn in zip(drafts, turns, strict=True)
    )
    Body.objects.bulk_create(
        Body(
            request=request,
            input=draft.input,
            params=draft.params.to_json(),
            prompts=draft.prompts,
            conversation=draft.conversation,
        )
        for request, draft in zip(requests, drafts, strict=True)
    )
    Choice.objects.bulk_create(Choice(request=r, index=index) for r in requests for index in range(r.choice_count))
    _add_events(requests, Status.QUEUED, now)
    notices.send_on_commit(notices.ENGINES, {"type": "queued"})
    return requests


@transaction.atomic(savepoint=False)
def transfer_lease(requests: RequestQuerySet, hold: Lease | None) -> list[Request]:
    """Make a new client the one whose disconnect aborts those that are live. Returns them all, as they stand."""
    found = list(_locked(requests))
    if hold:
        requests.live().update(web=hold.web, hold=hold.token)
    return found


@transaction.atomic(savepoint=False)
def reject(caller: Caller, error: ApiError, sent: Any, **known: Any) -> Request:
    """Record a call that was refused at the door. `known` is whichever of the row's fields could be read."""
    now = database.now()
    request = Request.objects.create(
        user=caller.user,
        key=caller.key,
        status=Status.REJECTED,
        error=error.to_json(),
        created_at=now,
        finished_at=now,
        **known,
    )
    Body.objects.create(request=request, input=sent)
    _add_events([request], Status.REJECTED, now)
    return request


@transaction.atomic(savepoint=False)
def claim(engine: Process, room: Capacity) -> list[Claim]:
    """Take the first requests in the queue for the engine's revision, as many as it can start in its next step.

    Those that an engine was lost under come first, and one at a time, so that another loss points to one request.
    """
    now = gate.lock_shared()
    if Pause.objects.filter(engine=engine).exists():
        return []
    queue = Request.objects.queued().filter(revision=engine.revision_id).exclude(deadline__lte=now)
    unlocked = queue.select_for_update(no_key=True, of=("self",), skip_locked=True)
    requests = []
    for request in unlocked.order_by("-losses", "priority", "turn", "pk")[: room.candidates]:
        tokens = request.prompt_tokens + request.completion_tokens
        if not room.admits(request.priority, tokens // request.choice_count, request.user_id):
            if request.user_id in room.crowding and not request.losses:
                continue
            break
        room = room.after(request.priority, request.choice_count, tokens, request.user_id)
        request.attempts += 1
        requests.append(request)
        if request.losses:
            break
    if not requests:
        return []
    Request.objects.filter(pk__in=[request.pk for request in requests]).update(
        status=Status.RUNNING, engine=engine, attempts=F("attempts") + 1, started_at=Coalesce("started_at", Value(now))
    )
    _add_events(requests, Status.RUNNING, now, engine)

    bodies = Body.objects.defer("input", "conversation").in_bulk([request.pk for request in requests])
    unfinished = list(Choice.objects.filter(request__in=requests, finish_reason=None).order_by("index"))
    generated = outputs.read_ids(unfinished)
    choices = defaultdict(list)
    for choice in unfinished:
        surplus = choice.completion_tokens - choice.pieces
        choices[choice.request_id].append(OpenChoice(choice.pk, choice.index, generated[choice.pk], surplus))
    return [
        Claim(r, SamplingParams.from_json(bodies[r.pk].params), bodies[r.pk].prompts, choices[r.pk]) for r in requests
    ]


@transaction.atomic(savepoint=False)
def append(engine: Process, batch: Sequence[Progress]) -> list[Progress]:
    """Store new tokens. Returns the progress that was refused, because its attempt is over. Safe to repeat."""
    stored = _lock_attempts(engine, [progress.request.pk for progress in batch])
    refused, new, started = [], [], []
    for progress in batch:
        count = stored.get((progress.request.pk, progress.request.attempts))
        if count is None:
            refused.append(progress)
        elif count < progress.pieces:
            new.append(progress)
            if count == 0:
                started.append(progress.request.pk)
    if not new:
        return refused

    outputs.write([run for progress in new for run in progress.runs])
    database.write_rows(
        f"UPDATE {Request._meta.db_table} SET pieces = column2, completion_tokens = column3, cached_tokens = column4,"
        " counts_estimated = column5 FROM ({values}) AS given WHERE id = column1",
        [(p.request.pk, p.pieces, p.completion_tokens, p.cached_tokens, p.is_estimate) for p in new],
    )
    if started:
        Request.objects.filter(pk__in=started).update(first_token_at=database.now())
    if cleared := [progress.request.pk for progress in new if progress.clears_failures]:
        Request.objects.filter(pk__in=cleared).update(losses=0)
    if completed := [progress.request for progress in new if progress.complete]:
        now = database.now()
        Request.objects.filter(pk__in=[r.pk for r in completed]).update(status=Status.COMPLETED, finished_at=now)
        _add_events(completed, Status.COMPLETED, now)

    runs = [
        [
            progress.request.public_id,
            run.choice.index,
            run.first,
            run.texts,
            run.marks if any(run.marks) else None,
            run.finish_reason,
        ]
        for progress in new
        for run in progress.runs
    ]
    ended = [request.public_id for request in completed]
    notices.send_on_commit(notices.SUBSCRIBERS, {"type": "progress", "runs": runs, "ended": ended})
    return refused


def abort(requests: RequestQuerySet, cause: AbortCause) -> list[EndedRequest]:
    """End those of the requests that are live. It does not wait for an engine, which can add nothing afterwards."""
    who: dict[str, Any] = {"abort_via": Request.Via.SYSTEM}
    if actor := cause.actor:
        who = {"abort_via": actor.via, "aborted_by": actor.name, "aborter": actor.user, "abort_note": actor.note}
    return _end(requests, Status.ABORTED, "abort", abort_reason=cause.reason, audit_id=cause.audit_id, **who)


def fail(requests: RequestQuerySet, error: ApiError) -> list[EndedRequest]:
    failed = _end(requests, Status.FAILED, finish_reason="error", error=error.to_json())
    if failed:
        ids = " ".join(request.public_id for request in failed)
        transaction.on_commit(lambda: log.warning("Failed %s: %s", ids, error.message))
    return failed


@transaction.atomic(savepoint=False)
def lose(running: RequestQuerySet, loss: str) -> list[str]:
    """Their engine broke down: requeue them, but fail any that has used up its strikes. Returns the ids requeued."""
    losses = dict(_locked(running.filter(status=Status.RUNNING)).values_list("pk", "losses"))
    loss = loss.rstrip(".")
    message = f"This request brought an engine down {STRIKES + 1} times running. The last time, the engine {loss}."
    culprits = [pk for pk, count in losses.items() if count >= STRIKES]
    fail(Request.objects.filter(pk__in=culprits), ApiError("engine_error", message))
    lost = Request.objects.live().filter(pk__in=losses)
    lost.update(losses=F("losses") + 1)
    return requeue(lost, f"The engine {loss}.")


@transaction.atomic(savepoint=False)
def requeue(running: RequestQuerySet, cause: str | None = None) -> list[str]:
    """Put running requests back at the front of the queue, with the tokens that they have. Returns their ids."""
    requests = list(_locked(running.filter(status=Status.RUNNING)).only("public_id"))
    for some in database.in_batches(requests):
        Request.objects.filter(pk__in=[request.pk for request in some]).update(
            status=Status.QUEUED, engine=None, turn=0
        )
    if requests:
        _add_events(requests, Status.QUEUED, database.now(), cause=cause)
        notices.send_on_commit(notices.ENGINES, {"type": "queued"})
    return [request.public_id for request in requests]


@transaction.atomic(savepoint=False)
def _end(requests: RequestQuerySet, status: str, finish_reason: str, **fields: Any) -> list[EndedRequest]:
    live = list(_locked(requests.live()).only("public_id", "completion_tokens"))
    now = database.now()
    stopped: list[EndedRequest] = []
    for some in database.in_batches(live):
        ended = {request.pk: EndedRequest(request.public_id, request.completion_tokens, {}) for request in some}
        Request.objects.filter(pk__in=ended).update(status=status, finished_at=now, **fields)
        for pk, index, count in outputs.cut_off(list(ended), finish_reason):
            ended[pk].choices[index] = count
        _add_events(some, status, now)
        ids = [request.public_id for request in some]
        notices.send_on_commit(notices.ENGINES, {"type": "ended", "ids": ids})
        notices.send_on_commit(notices.SUBSCRIBERS, {"type": "progress", "runs": [], "ended": ids})
        stopped += ended.values()
    return stopped


def _locked(requests: RequestQuerySet) -> RequestQuerySet:
    return requests.select_related(None).select_for_update(no_key=True, of=("self",)).order_by(database.unindexed("pk"))


def _lock_attempts(engine: Process, pks: list[int]) -> dict[tuple[int, int], int]:
    """Those running on the engine: their numbers of pieces, by key and attempt. In SQL, since every flush asks."""
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT id, attempts, pieces FROM {Request._meta.db_table}"
            f" WHERE id IN ({database.placeholders(pks)}) AND engine_id = %s AND status = %s ORDER BY id"
            + (" FOR NO KEY UPDATE" if database.is_postgresql() else ""),
            [*pks, engine.pk, Status.RUNNING.value],
        )
        return {(pk, attempt): count for pk, attempt, count in cursor.fetchall()}


def _add_events(
    requests: Sequence[Request], kind: str, at: datetime, engine: Process | None = None, cause: str | None = None
) -> None:
    cause = Event._meta.get_field("cause").get_prep_value(cause)
    moment = connection.ops.adapt_datetimefield_value(at)
    database.write_rows(
        f"INSERT INTO {Event._meta.db_table} (request_id, kind, at, engine_id, cause) {{values}}",
        [(request.pk, str(kind), moment, engine and engine.pk, cause) for request in requests],
    )
