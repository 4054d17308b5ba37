"""Every change of a request's state.

Each transition locks its request rows in primary-key order, changes only those that are still live, reads their
counts after the lock, and sends notices to other processes after the commit.
"""

import logging
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeVar

from django.db import connection, transaction
from django.db.models import F, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import Coalesce

from inference.interface.fairness import Capacity
from requests_app.auth.callers import Caller
from requests_app.core import database, notices
from requests_app.core.errors import ApiError
from requests_app.core.inserts import insert_all
from requests_app.core.redaction import without_quotes
from requests_app.lifecycle import funding, gate, outbox, outputs, passages, queue, spending, vectors
from requests_app.lifecycle.announcing import Watchers, announce
from requests_app.lifecycle.changes import AbortCause, Claim, EndedRequest, Lease, PreparedRequest, Progress
from requests_app.models import Body, Choice, Conversation, Event, Pause, Process, Reference, Request
from requests_app.models.requests import RequestQuerySet

Status = Request.Status
MAX_RETRIES = 3  # a request fails when it loses an engine once more than this, with no progress in between
BATCH_ROWS = 8000  # of choices, that `separately` changes in one transaction
REQUEST_ROWS = 15  # with its indexes and its event, a request takes about as long to change as this many choices

T = TypeVar("T")

log = logging.getLogger(__name__)


@transaction.atomic(savepoint=False)
def admit(prepared: Sequence[PreparedRequest], caller: Caller, lease: Lease | None) -> list[Request]:
    """Queues all of the requests, or none."""
    now, is_batch = gate.lock_shared(), prepared[0].batch is not None
    gate.require_open(caller, len(prepared), now, is_batch)
    turns = gate.assign_turns(prepared, caller.user.pk)
    call = uuid.uuid4() if len(prepared) > 1 else None
    prices = {model: spending.prices_of(model) for model in {each.model for each in prepared}}
    for model in [model for model in prices if not prices[model]]:
        spending.require_price(caller, model)
    requests = [
        Request(
            public_id=each.public_id,
            label=each.label,
            session=each.session,
            omitted_tools=each.omitted_tools or None,
            user=caller.user,
            key=caller.key,
            team_id=caller.team_id,
            end_user=each.end_user,
            by_token=caller.token is not None,
            call=call,
            batch_id=each.batch,
            custom_id=each.custom_id,
            conversation=each.conversation_id,
            continues=each.continues,
            traceparent=each.traceparent,
            blank_after=each.blank_after,
            model=each.model,
            endpoint=each.endpoint,
            transport=each.transport,
            background=each.background,
            priority=each.priority,
            turn=turn,
            status=Status.QUEUED,
            web=lease.web if lease else None,
            hold=lease.token if lease else None,
            choice_count=each.params.choice_count(len(each.prompts)),
            **each.model_columns,
            created_at=now,
            deadline=now + timedelta(seconds=each.timeout) if each.timeout else None,
            **prices[each.model],
        )
        for each, turn in zip(prepared, turns, strict=True)
    ]
    if any(each.tokens_per_day is not None or each.budget_per_month is not None for each in caller.limited):
        ledger = spending.Ledger(requests, lock=False)  # This only refuses early. Claims and commits keep the limit.
        if short := next(filter(None, map(ledger.start, requests)), None):
            raise spending.OverLimitError(short)
    insert_all(requests)
    database.write_rows(
        f"INSERT INTO {Body._meta.db_table} (request_id, input, params, prompts, conversation, passage_id) {{values}}",
        [
            (request.pk, *each.stored_body, each.passage and passages.store(each.passage))
            for request, each in zip(requests, prepared, strict=True)
        ],
    )
    database.write_rows(
        f"INSERT INTO {Choice._meta.db_table}"
        ' (request_id, "index", completion_tokens, pieces, held, held_part) {values}',
        [(request.pk, index, 0, 0, "", "content") for request in requests for index in range(request.choice_count)],
    )
    insert_all(
        Reference(source_id=source, request=request, created_at=now)
        for request, each in zip(requests, prepared, strict=True)
        for source in each.sources
    )
    _add_events([request.pk for request in requests], Status.QUEUED, now)
    notices.send_on_commit(notices.ENGINES, {"type": "queued", "models": list(prices), "lines": is_batch})
    return requests


@transaction.atomic(savepoint=False)
def readmit(outcomes: Mapping[Request, PreparedRequest | ApiError]) -> None:
    """Gives queued requests with no output to other weights, or fails them. A prompt is charged anew."""
    rows = _locked(_with_pks([request.pk for request in outcomes]).live().filter(engine=None, pieces=0))
    revisions = dict(rows.values_list("pk", "revision"))
    for request, outcome in outcomes.items():
        if revisions.get(request.pk) != request.revision_id:
            continue
        if isinstance(outcome, ApiError):
            fail(_with_pks([request.pk]), outcome)
            continue
        unstarted = {"started_at": None, "cost": None if request.cost is None else 0, "losses": 0}
        _with_pks([request.pk]).update(**outcome.model_columns, **unstarted)
        with connection.cursor() as cursor:
            update = f"UPDATE {Body._meta.db_table} SET params = %s, prompts = %s WHERE request_id = %s"
            cursor.execute(update, [*outcome.stored_body[1:3], request.pk])
    notices.send_on_commit(notices.ENGINES, {"type": "queued"})


@transaction.atomic(savepoint=False)
def transfer_lease(requests: RequestQuerySet, lease: Lease | None) -> list[Request]:
    """Gives the live requests to a new client, whose disconnect then aborts them. Returns them all, live or not."""
    found = list(_locked(requests))
    if lease:
        requests.live().update(web=lease.web, hold=lease.token)
    return found


@transaction.atomic(savepoint=False)
def reject(caller: Caller, error: ApiError, sent: Any, **known: Any) -> Request:
    """Records a call that was refused. `known` has those of the row's fields that could be read from it."""
    now = database.now()
    # Erasing a turn's end user empties its conversation, so nobody may tie a call to one that is not their own.
    if (named := known.get("conversation")) and not Conversation.objects.filter(caller.scope(), public_id=named):
        known["conversation"] = None
    request = Request.objects.create(
        user=caller.user,
        key=caller.key,
        team_id=caller.team_id,
        status=Status.REJECTED,
        error=error.to_json(),
        created_at=now,
        finished_at=now,
        **known,
    )
    Body.objects.create(request=request, input=sent)
    _add_events([request.pk], Status.REJECTED, now)
    if isinstance(error, spending.OverLimitError):
        error.allowance.announce(caller.user.pk, caller.team_id)
    return request


@transaction.atomic(savepoint=False)
def claim(engine: Process, capacity: Capacity, among: RequestQuerySet | None = None) -> list[Claim]:
    """Takes the first requests in the queue for the engine's revision, as many as it can start in its next step.

    It reads no bodies, since it holds the write lock. `bodies.read` does that afterwards.
    """
    now = gate.lock_shared()
    if Pause.objects.filter(engine=engine).exists():
        return []
    among = Request.objects.all() if among is None else among
    chosen = queue.choose(among.queued().filter(engine.can_serve, batch=None).exclude(deadline__lte=now), capacity)
    ledger = spending.Ledger(chosen)
    stopped = {request: short for request in chosen if (short := ledger.start(request))}
    claims = _start(engine, [request for request in chosen if request not in stopped], now)
    _stop_at_limit(stopped)
    return claims


@transaction.atomic(savepoint=False)
def claim_lines(engine: Process, places: int, among: RequestQuerySet) -> list[Claim]:
    """Takes lines of batches for the engine's spare places. It parks the batches that have run out of money."""
    now = gate.lock_shared()
    if Pause.objects.filter(engine=engine).exists():
        return []
    lines = among.queued().filter(engine.can_serve, batch__isnull=False).exclude(deadline__lte=now)
    while chosen := queue.choose_lines(lines, places):
        found = funding.fund(chosen, now.date())
        if found.funded or found.short:
            return _start_lines(engine, found, lines, now)
        for allowance in found.crowded:
            lines = lines.exclude(**allowance.owner)
    return []


def _start_lines(engine: Process, found: funding.Funding, queued: RequestQuerySet, now: datetime) -> list[Claim]:
    if found.carried:
        _with_pks([line.pk for line in found.carried]).update(carried_at=now)
        for line in found.carried:
            line.carried_at = now
    claims = _start(engine, found.funded, now)
    for line, allowance in {line.batch_id: (line, each) for line, each in found.short.items()}.values():
        allowance.announce(line.user_id, line.team_id)
        _set_parked(queued.filter(batch=line.batch_id), now)
    return claims


@transaction.atomic(savepoint=False)
def unpark(lines: RequestQuerySet) -> None:
    _set_parked(lines, None)


def _set_parked(lines: RequestQuerySet, at: datetime | None) -> None:
    """It skips locked rows, so that it cannot deadlock. The next claim, or the batch's next step, finds them again."""
    if pks := list(lines.select_for_update(no_key=True, of=("self",), skip_locked=True).values_list("pk", flat=True)):
        _with_pks(pks).update(parked_at=at)
        notices.send_on_commit(notices.ENGINES, {"type": "queued"})


def _start(engine: Process, requests: list[Request], now: datetime) -> list[Claim]:
    if not requests:
        return []
    for request in requests:
        request.attempts += 1
    if priced := [request.pk for request in requests if request.input_price and not request.started_at]:
        _with_pks(priced).update(cost=F("prompt_tokens") * F("input_price"))
    Request.objects.filter(pk__in=[request.pk for request in requests]).update(
        status=Status.RUNNING, engine=engine, attempts=F("attempts") + 1, started_at=Coalesce("started_at", Value(now))
    )
    # Engines of one revision may name it differently, and the upstreams of one model may be different models.
    if renamed := [request for request in requests if not request.pieces and request.weights != engine.weights]:
        _with_pks([request.pk for request in renamed]).update(weights=engine.weights)
        for request in renamed:
            request.weights = engine.weights
    _add_events([request.pk for request in requests], Status.RUNNING, now, engine)

    choices = outputs.stored_choices([request.pk for request in requests])
    return [Claim(r, [choice for choice in choices[r.pk] if choice.finish_reason is None]) for r in requests]


@transaction.atomic(savepoint=False)
def append(engine: Process, batch: Sequence[Progress], watchers: Watchers | None = None) -> list[Progress]:
    """Stores new output. Returns the progress whose attempt is over, or has now reached a limit. Safe to repeat."""
    stored = _lock_attempts(engine, [progress.claim.request.pk for progress in batch])
    ledger = spending.Ledger(progress.claim.request for progress in batch)
    refused, new, stopped = [], [], {}
    for progress in batch:
        request = progress.claim.request
        if (row := stored.get(request.pk)) is None or row.attempts != request.attempts or request in stopped:
            refused.append(progress)
        elif row.pieces < progress.pieces:
            paid, short = ledger.pay(progress, row.charged)
            if paid:
                new.append(paid)
            if short:
                stopped[request] = short
                refused.append(progress)
    if new:
        _store(new, stored, watchers)
    _stop_at_limit(stopped)
    return refused


def _store(new: list[Progress], stored: Mapping[int, "_Attempt"], watchers: Watchers | None) -> None:
    started = [progress.claim.request.pk for progress in new if not stored[progress.claim.request.pk].pieces]

    serialized = {pk: text for p in new for pk, text in p.serialized.items()}
    outputs.write({p.claim.choice_pks[output.index]: output for p in new for output in p.outputs}, serialized)
    vectors.write(new)
    database.write_rows(
        f"UPDATE {Request._meta.db_table} SET pieces = column2, completion_tokens = column3, cached_tokens = column4,"
        " counts_estimated = column5, reasoning_tokens = column6, accepted_prediction_tokens = column7,"
        " rejected_prediction_tokens = column8, prompt_tokens = column9, cost = CAST(column10 AS BIGINT)"
        " FROM ({values}) AS given WHERE id = column1",
        [
            (
                p.claim.request.pk,
                p.pieces,
                p.completion_tokens,
                p.cached_tokens,
                p.is_estimate,
                p.reasoning_tokens,
                *p.guesses,
                p.prompt_tokens or p.claim.request.prompt_tokens,
                spending.cost_of(p),
            )
            for p in new
        ],
    )
    completed = [progress.claim.request.pk for progress in new if progress.complete]
    now = database.now() if started or completed else None
    if started:
        Request.objects.filter(pk__in=started).update(first_token_at=now)
    if cleared := [progress.claim.request.pk for progress in new if progress.clears_failures]:
        Request.objects.filter(pk__in=cleared).update(losses=0)
    if completed and now:
        Request.objects.filter(pk__in=completed).update(status=Status.COMPLETED, finished_at=now)
        _add_events(completed, Status.COMPLETED, now)
        outbox.publish_endings(completed)
    announce(new, {pk: row.web for pk, row in stored.items()}, watchers, now)


def _stop_at_limit(stopped: Mapping[Request, spending.Allowance]) -> None:
    """Aborts locked requests that have reached a budget or a quota. A line of a batch is parked instead."""
    for request, allowance in stopped.items():
        error, row = spending.OverLimitError(allowance), _with_pks([request.pk])
        allowance.announce(request.user_id, request.team_id)
        if request.batch_id:
            requeue(row, error.message)
            row.update(parked_at=database.now())
        else:
            cause = {"abort_reason": Request.Reason.BUDGET, "abort_via": Request.Via.SYSTEM, "error": error.to_json()}
            _end(row, Status.ABORTED, "abort", **cause)


def abort(requests: RequestQuerySet, cause: AbortCause) -> list[EndedRequest]:
    """Ends the live requests. It does not wait for their engines, whose later writes are refused."""
    who: dict[str, Any] = {"abort_via": Request.Via.SYSTEM}
    if actor := cause.actor:
        who = {"abort_via": actor.via, "abort_note": actor.note}
        who |= {"aborter": actor.user} if actor.user else {"aborted_by": actor.name}
    return _end(requests, Status.ABORTED, "abort", abort_reason=cause.reason, audit_id=cause.audit_id, **who)


def fail(requests: RequestQuerySet, error: ApiError) -> list[EndedRequest]:
    failed = _end(requests, Status.FAILED, finish_reason="error", error=error.to_json())
    if failed:
        ids = " ".join(request.public_id for request in failed)
        transaction.on_commit(lambda: log.warning("Failed %s: %s", ids, without_quotes(error.message)))
    return failed


def fail_as_faulty(request: RequestQuerySet) -> bool:
    """Fails a request that could not be changed as intended. Returns False if even that is refused."""
    message = "This request's record could not be changed. The server's log has the cause."
    with database.tolerating("Failing a request") as errors, transaction.atomic():
        fail(request, ApiError("internal_error", message))
    return not errors


def separately(change: Callable[[RequestQuerySet], list[T]], requests: RequestQuerySet) -> list[T]:
    """Applies a transition that need not be atomic. A request for which it raises fails alone.

    Outside a transaction, each batch has its own, so that other writers never wait for long.
    """
    batches: list[list[int]] = []
    room = 0
    for pk, choices in requests.order_by(database.unindexed("pk")).values_list("pk", "choice_count"):
        if room <= 0:
            batches.append([])
            room = BATCH_ROWS
        batches[-1].append(pk)
        room -= choices + REQUEST_ROWS
    return [result for pks in batches for result in _change_or_split(change, requests, pks)]


@transaction.atomic(savepoint=False)
def lose(running: RequestQuerySet, loss: str) -> list[str]:
    """Requeues requests whose engine broke down, and fails those with no retries left. Returns the ids requeued."""
    losses = dict(_locked(running.filter(status=Status.RUNNING)).values_list("pk", "losses"))
    loss = loss.partition(":")[0].rstrip(".")  # An exception's words may name a path, or quote another user's text.
    message = f"This request brought an engine down {MAX_RETRIES + 1} times running. The last time, the engine {loss}."
    exhausted = [pk for pk, count in losses.items() if count >= MAX_RETRIES]
    fail(Request.objects.filter(pk__in=exhausted), ApiError("engine_error", message))
    lost = Request.objects.live().filter(pk__in=losses)
    lost.update(losses=F("losses") + 1)
    return requeue(lost, f"The engine {loss}.")


@transaction.atomic(savepoint=False)
def requeue(running: RequestQuerySet, cause: str | None = None) -> list[str]:
    """Puts running requests back at the front of the queue, with the tokens that they have. Returns their ids."""
    ids = dict(_locked(running.filter(status=Status.RUNNING)).values_list("pk", "public_id"))
    for pks in database.in_batches(list(ids)):
        _with_pks(pks).update(status=Status.QUEUED, engine=None, turn=0)
    if ids:
        _add_events(ids, Status.QUEUED, database.now(), cause=cause)
        notices.send_on_commit(notices.ENGINES, {"type": "queued"})
    return list(ids.values())


@transaction.atomic(savepoint=False)
def _end(requests: RequestQuerySet, status: str, finish_reason: str, **fields: Any) -> list[EndedRequest]:
    live = list(_locked(requests.live()).values_list("pk", "public_id", "completion_tokens"))
    now = database.now()
    all_ended: list[EndedRequest] = []
    for some in database.in_batches(live):
        ended = {pk: EndedRequest(public_id, tokens, {}) for pk, public_id, tokens in some}
        _with_pks(list(ended)).update(status=status, finished_at=now, **fields)
        for pk, index, count in outputs.finish_open_choices(list(ended), finish_reason):
            ended[pk].choices[index] = count
        _add_events(ended, status, now)
        outbox.publish_endings(list(ended))
        ids = [request.public_id for request in ended.values()]
        for group in notices.ENGINES, notices.SUBSCRIBERS:
            notices.send_on_commit(group, {"type": "ended", "ids": ids})
        all_ended += ended.values()
    return all_ended


def _change_or_split(
    change: Callable[[RequestQuerySet], list[T]], requests: RequestQuerySet, pks: list[int]
) -> list[T]:
    some = requests.filter(pk__in=pks)
    with database.tolerating("A change of state"), transaction.atomic():
        return change(some)
    if len(pks) == 1:
        fail_as_faulty(some)
        return []
    halves = pks[: len(pks) // 2], pks[len(pks) // 2 :]
    return [result for half in halves for result in _change_or_split(change, requests, half)]


def _with_pks(pks: Sequence[int]) -> RequestQuerySet:
    """Given the list itself, the ORM would take longer over thousands of values than the database does."""
    return Request.objects.filter(pk__in=RawSQL(database.placeholders(pks), pks))


def _locked(requests: RequestQuerySet) -> RequestQuerySet:
    return requests.select_related(None).select_for_update(no_key=True, of=("self",)).order_by(database.unindexed("pk"))


class _Attempt(NamedTuple):
    attempts: int
    pieces: int
    web: int | None  # the process that has its lease
    charged: spending.Amount


def _lock_attempts(engine: Process, pks: list[int]) -> dict[int, _Attempt]:
    """Locks those that run on the engine, and returns what is stored of each. Raw SQL for speed."""
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT id, attempts, pieces, web_id, prompt_tokens + completion_tokens, coalesce(cost, 0)"
            f" FROM {Request._meta.db_table}"
            f" WHERE id IN ({database.placeholders(pks)}) AND engine_id = %s AND status = %s ORDER BY id"
            + (" FOR NO KEY UPDATE" if database.is_postgresql() else ""),
            [*pks, engine.pk, Status.RUNNING.value],
        )
        rows = cursor.fetchall()
    return {pk: _Attempt(attempt, pieces, web, spending.Amount(*paid)) for pk, attempt, pieces, web, *paid in rows}


def _add_events(
    requests: Iterable[int], kind: str, at: datetime, engine: Process | None = None, cause: str | None = None
) -> None:
    cause = Event._meta.get_field("cause").get_prep_value(cause)
    event = str(kind), connection.ops.adapt_datetimefield_value(at), engine and engine.pk, cause
    database.write_rows(
        f"INSERT INTO {Event._meta.db_table} (request_id, kind, at, engine_id, cause) {{values}}",
        [(pk, *event) for pk in requests],
    )
