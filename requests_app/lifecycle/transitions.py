"""Every change of a request's state.

Each transition locks its request rows in primary-key order, changes only those that are still live, reads their
counts after the lock, and sends notices to other processes after the commit.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

from django.db import transaction
from django.db.models import F

from inference.interface.fairness import Capacity
from inference.interface.output import EngineOutput
from requests_app.auth.callers import Caller
from requests_app.core import database, notices, statements
from requests_app.core.errors import ApiError
from requests_app.core.redaction import without_quotes
from requests_app.lifecycle import (
    funding,
    gate,
    images,
    new_rows,
    outbox,
    outputs,
    queue,
    spending,
    sql,
    stored_events,
    token_rates,
    vectors,
)
from requests_app.lifecycle.announcing import Watchers, announce
from requests_app.lifecycle.changes import (
    AbortCause,
    Admission,
    Claim,
    Claimed,
    EndedRequest,
    Lease,
    PreparedRequest,
    Progress,
)
from requests_app.lifecycle.outputs import StoredChoice
from requests_app.models import Body, Conversation, Pause, Process, Request
from requests_app.models.fields import escaped
from requests_app.models.requests import MAY_FALL_BACK, RequestQuerySet

Status = Request.Status
MAX_RETRIES = 3  # a request fails when it loses an engine once more than this, with no progress in between
BATCH_ROWS = 8000  # of choices, that `separately` changes in one transaction
REQUEST_ROWS = 15  # with its indexes, a request takes about as long to change as this many choices
_UNSTARTED = {"started_at": None, "cost": F("cost") * 0}  # a request with no price keeps a null cost

T = TypeVar("T")
_NO_ATTEMPT: list[Any] = [None] * 7

log = logging.getLogger(__name__)


def admit(prepared: Sequence[PreparedRequest], caller: Caller, lease: Lease | None) -> list[Request]:
    """Queues all of the requests, or none."""
    [outcome] = admit_all([Admission(prepared, caller, lease)])
    if isinstance(outcome, ApiError):
        raise outcome
    return outcome


@transaction.atomic(savepoint=False)
def admit_all(admissions: Sequence[Admission], dry_run: bool = False) -> list[list[Request] | ApiError]:
    """Returns the requests of each call, or why it was refused. The calls meet the gate in their order."""
    now = gate.lock_shared()
    entrance = gate.Gate(admissions, now)
    built = [new_rows.build(admission, entrance, now) for admission in admissions]
    limited = [rows if spending.is_limited(each.caller) else [] for each, rows in zip(admissions, built, strict=True)]
    # This only refuses early. Claims and commits keep the limits.
    ledger = spending.Ledger((request for requests in limited for request in requests), lock=False)
    outcomes: list[list[Request] | ApiError] = []
    new: list[tuple[Request, PreparedRequest]] = []
    for admission, requests, to_fund in zip(admissions, built, limited, strict=True):
        try:
            entrance.check(admission, requests)
            if to_fund and (short := ledger.shortfall(to_fund)):
                raise spending.OverLimitError(short)
        except ApiError as error:
            outcomes.append(error.with_traceback(None))
            continue
        entrance.enter(admission, requests)
        outcomes.append(requests)
        new += zip(requests, admission.prepared, strict=True)
    if new and not dry_run:
        new_rows.insert(new)
        entrance.quotas.store()
        models, has_lines = {each.base or each.model for _, each in new}, any(each.batch for _, each in new)
        notices.send_on_commit(notices.ENGINES, {"type": "queued", "models": list(models), "lines": has_lines})
    return outcomes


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
        _prepare_again(request, outcome, cost=None if request.cost is None else 0)
    notices.send_on_commit(notices.ENGINES, {"type": "queued"})


@transaction.atomic(savepoint=False)
def decline(requests: RequestQuerySet) -> list[int]:
    """Hands queued requests that have no output to their fallbacks. A web process then moves them."""
    waiting = requests.live().filter(MAY_FALL_BACK, engine=None)
    if pks := list(_locked(waiting).values_list("pk", flat=True)):
        _with_pks(pks).update(declined_at=database.now())
        notices.send_on_commit(notices.DECLINES, {"type": "declined"})
    return pks


@transaction.atomic(savepoint=False)
def fall_back(outcomes: Mapping[Request, PreparedRequest | None]) -> None:
    """Moves queued requests to other models, at their prices. One that no fallback can take stays with its own."""
    rows = _locked(_with_pks([request.pk for request in outcomes]).live().filter(MAY_FALL_BACK, engine=None))
    models, now = dict(rows.values_list("pk", "model")), database.now()
    for request, moved in outcomes.items():
        if request.pk not in models or models[request.pk] != request.model:
            continue
        if moved is None:
            _with_pks([request.pk]).update(fallbacks=None, declined_at=None)
            continue
        fields = {"model": moved.model, "fallbacks": moved.fallbacks, "declined_at": None, "moved_after": F("attempts")}
        _prepare_again(request, moved, **fields, **spending.prices_of(moved.model))
        cause = f"{request.model} could not answer, so the request went to {moved.model}."
        stored_events.add([request.pk], Status.QUEUED, now, cause=cause)
    notices.send_on_commit(notices.ENGINES, {"type": "queued"})


def _prepare_again(request: Request, prepared: PreparedRequest, **fields: Any) -> None:
    _with_pks([request.pk]).update(**prepared.model_columns, started_at=None, losses=0, **fields)
    update = f"UPDATE {Body._meta.db_table} SET params = %s, prompts = %s WHERE request_id = %s"
    statements.execute(update, *prepared.stored_body[1:3], request.pk)
    images.replace(request.pk, prepared.images)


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
    if isinstance(error, spending.OverLimitError):
        error.allowance.announce(caller.user.pk, caller.team_id)
    return request


@transaction.atomic(savepoint=False)
def claim(eligible: queue.Eligible, capacity: Capacity) -> Claimed:
    """Takes the first requests in the queue for an engine, as many as it can start in its next step.

    It reads no large bodies, since it holds the write lock. `bodies.read` does that afterwards.
    """
    now = gate.lock_shared()
    chosen, has_more = eligible.choose(capacity, now)
    ledger = spending.Ledger(request for request in chosen if vars(request)["is_limited"])
    stopped = {request: short for request in chosen if (short := ledger.start(request))}
    claims = _start(eligible.engine, [each for each in chosen if each not in stopped] if stopped else chosen, now)
    _stop_at_limit(stopped)
    return Claimed(claims, has_more)


@transaction.atomic(savepoint=False)
def claim_lines(engine: Process, slots: int, among: RequestQuerySet) -> list[Claim]:
    """Takes lines of batches for the engine's spare slots. It parks the batches that have run out of money."""
    now = gate.lock_shared()
    if Pause.objects.filter(engine=engine).exists():
        return []
    lines = among.queued().filter(engine.can_serve, batch__isnull=False).exclude(deadline__lte=now)
    while chosen := queue.choose_lines(lines, slots):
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
    weights, pks = engine.weights and escaped(engine.weights), statements.listed([each.id for each in requests])
    started = statements.execute(sql.START, engine.pk, statements.stored_time(now), weights, pks)
    bodies = {pk: body for pk, *body in started if None not in body}
    stored_events.add([request.id for request in requests if request.attempts], Status.RUNNING, now, engine.pk)
    stored = outputs.stored_choices([request.id for request in requests if not _has_one_new_choice(request)])
    claims = []
    for request in requests:
        request.attempts += 1
        request.weights = request.weights if request.pieces or request.adapter_id else engine.weights
        choices = stored.get(request.id) or [StoredChoice(vars(request)["first_choice"], 0, 0, 0, None, "", "content")]
        claims.append(Claim(request, [each for each in choices if each.finish_reason is None], bodies.get(request.id)))
    return claims


def _has_one_new_choice(request: Request) -> bool:
    """Whether all that there is to know of its choices was read with it."""
    return request.choice_count == 1 and not request.pieces and bool(vars(request).get("first_choice"))


@transaction.atomic(savepoint=False)
def append(engine: Process, batch: Sequence[Progress], watchers: Watchers | None = None) -> list[Progress]:
    """Stores new output. Returns the progress whose attempt is over, or has now reached a limit. Safe to repeat."""
    pks = [progress.claim.request.id for progress in batch]
    rows, (now, any_webhook) = sql.ATTEMPTS.fetch(statements.listed(pks), engine.pk)
    stored, limited = {row[0]: row for row in rows}, {row[0] for row in rows if row[-1] & sql.SPENDING}
    ledger = spending.Ledger(each.claim.request for pk, each in zip(pks, batch, strict=True) if pk in limited)
    refused: list[Progress] = []
    new: list[tuple[Progress, int | None]] = []  # each with the web process that has its lease
    stopped: dict[Request, spending.Allowance] = {}
    metered: list[tuple[Request, int]] = []
    for pk, progress in zip(pks, batch, strict=True):
        _, attempt, pieces, web, tokens, picos, limits = stored.get(pk, _NO_ATTEMPT)
        if attempt != progress.claim.request.attempts:
            refused.append(progress)
        elif pieces < progress.pieces:
            paid, short = ledger.pay(progress, spending.Amount(tokens, picos)) if pk in limited else (progress, None)
            if paid:
                new.append((paid, web))
                if limits & sql.TOKEN_RATE:
                    metered.append((paid.claim.request, spending.tokens_of(paid) - tokens))
            if short:
                stopped[progress.claim.request] = short
                refused.append(progress)
                del stored[pk]
    if new:
        at = statements.time_of(now)
        announce(new, _store([progress for progress, _ in new], at, bool(any_webhook)), watchers, at)
        token_rates.add(metered, at)
    _stop_at_limit(stopped)
    return refused


def _store(new: list[Progress], now: datetime, has_webhooks: bool) -> dict[int, int]:
    """Returns the bytes of each choice's new chunk."""
    serialized = {pk: text for p in new if p.serialized for pk, text in p.serialized.items()}
    sizes = outputs.write({p.claim.choice_pks[output.index]: output for p in new for output in p.outputs}, serialized)
    vectors.write(new)
    if spans := [span for p in new for each in p.outputs if each.has_versions for span in _spans_in(each, p)]:
        sql.ADD_SPANS.run(spans)
    going_on: list[tuple[Any, ...]] = []
    completed: list[tuple[Any, ...]] = []
    for p in new:
        request = p.claim.request
        counts = p.pieces, p.completion_tokens, p.cached_tokens, p.is_estimate, p.reasoning_tokens, *p.drafts
        row = request.id, *counts, p.hidden_cached_tokens, p.prompt_tokens or request.prompt_tokens, spending.cost_of(p)
        (completed if p.complete else going_on).append(row)
    at = statements.stored_time(now)
    sql.ADVANCE.run(going_on, at)
    sql.COMPLETE.run(completed, at, at)
    if cleared := [progress.claim.request.id for progress in new if progress.clears_failures]:
        _with_pks(cleared).update(losses=0)
    omitted = {p.claim.request.id: each.omitted_fields for p in new for each in p.outputs if each.omitted_fields}
    for pk, names in omitted.items():
        _with_pks([pk]).update(omitted_fields=names)
    if completed and has_webhooks:
        outbox.publish_endings([row[0] for row in completed])
    return sizes


def _spans_in(output: EngineOutput, progress: Progress) -> list[tuple[int, int, int, str]]:
    starts = (marks["version"] for marks in output.marks if marks and "version" in marks)
    return [(progress.claim.request.id, output.index, start, escaped(name)) for name, start in starts]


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


@transaction.atomic(savepoint=False)
def fail_unbilled(running: RequestQuerySet, error: ApiError) -> None:
    """Fails requests that their upstream has refused. They count as never started, and so cost nothing."""
    pks = list(_locked(running.live()).values_list("pk", flat=True))
    stored_events.add_first_attempts(pks)
    _with_pks(pks).filter(counts_estimated=True).update(prompt_tokens=0, counts_estimated=False)
    fail(_with_pks(pks), error)
    _with_pks(pks).update(**_UNSTARTED)


@transaction.atomic(savepoint=False)
def put_off(running: RequestQuerySet, cause: str, is_unbilled: bool, declined_by: Process | None = None) -> None:
    """Requeues requests for a fault of their upstream. One that is unbilled costs nothing if it ends while it waits."""
    if (ids := requeue(running, cause, declined_by)) and is_unbilled:
        Request.objects.filter(public_id__in=ids).update(**_UNSTARTED)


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
def requeue(running: RequestQuerySet, cause: str | None = None, declined_by: Process | None = None) -> list[str]:
    """Puts running requests back at the front of the queue, with the tokens that they have. Returns their ids."""
    ids = dict(_locked(running.filter(status=Status.RUNNING)).values_list("pk", "public_id"))
    for pks in database.in_batches(list(ids)):
        stored_events.add_first_attempts(pks)
        _with_pks(pks).update(status=Status.QUEUED, engine=None, turn=0)
    if ids:
        stored_events.add(ids, Status.QUEUED, database.now(), declined_by.pk if declined_by else None, cause)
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
    return Request.objects.with_pks(pks)


def _locked(requests: RequestQuerySet) -> RequestQuerySet:
    return requests.select_related(None).select_for_update(no_key=True, of=("self",)).order_by(database.unindexed("pk"))
