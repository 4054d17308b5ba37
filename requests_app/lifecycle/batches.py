"""Every change of a batch's state.

A line is *taken* when it gets a request, and has ended when its result is in one of the batch's two files. Each of
those steps is one transaction under the batch's lock, so a line can neither be lost nor repeated, whichever process
does it. Locks are taken in this order: the gate, batches, requests, files.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import F, QuerySet

from requests_app.auth.callers import Caller
from requests_app.core import database, limits
from requests_app.core.errors import ApiError
from requests_app.lifecycle import files, gate, outbox, transitions
from requests_app.lifecycle.changes import AbortCause, PreparedRequest, Refusal
from requests_app.lifecycle.files import Line
from requests_app.models import Batch, File, FileLine, PendingLine, Request

Status = Batch.Status
ENDINGS: dict[str, str] = {
    Status.IN_PROGRESS: Status.COMPLETED,
    Status.CANCELLING: Status.CANCELLED,
    Status.EXPIRING: Status.EXPIRED,
}


@dataclass(frozen=True)
class Result:
    request: Request  # as it was when the line was built from it
    line: Line
    is_success: bool


@transaction.atomic(savepoint=False)
def create(caller: Caller, file: File, window: timedelta, **fields: Any) -> Batch:
    """A batch of a file that has faults is created too, and has failed at once."""
    now = gate.lock_shared()
    if not File.objects.available().filter(pk=file.pk).select_for_update(no_key=True).values_list("pk"):
        raise ApiError("not_found", f"{file} has been deleted.", "input_file_id")
    if Batch.objects.filter(user=caller.user, finished_at=None).count() >= limits.UNFINISHED_BATCHES:
        message = f"One user may have {limits.UNFINISHED_BATCHES} unfinished batches. Wait for one, or cancel it."
        raise ApiError("too_many_requests", message)
    public_id = f"batch_{secrets.token_hex(12)}"
    owner = {"user": caller.user, "key": caller.key, "team_id": caller.team_id}
    fields |= owner | {"public_id": public_id, "input_file": file, "created_at": now, "expires_at": now + window}
    if file.faults:
        batch = Batch.objects.create(**fields, status=Status.FAILED, errors=file.faults, finished_at=now)
        _announce(batch)
        return batch
    for kind in ("output", "error"):
        fields[f"{kind}_file"] = files.create(**owner, filename=f"{public_id}_{kind}.jsonl", purpose="batch_output")
    return Batch.objects.create(**fields, status=Status.IN_PROGRESS, model=file.model, total=file.lines)


@transaction.atomic(savepoint=False)
def take(batch: Batch, caller: Caller, lines: Sequence[tuple[Line, PreparedRequest | Refusal]]) -> None:
    """Gives the batch's next lines their requests. It does nothing if the batch has changed since it was read."""
    now, end = gate.lock_shared(), batch.taken + len(lines)
    if not _locked(Batch.objects.filter(pk=batch.pk, status=Status.IN_PROGRESS, taken=batch.taken)):
        return
    if _has_been_erased(batch, [line for line, _ in lines]):
        return
    admitted = {line.position: each for line, each in lines if isinstance(each, PreparedRequest)}
    if admitted:
        requests = dict(zip(admitted, transitions.admit(list(admitted.values()), caller, None), strict=True))
    else:
        requests = {}
        gate.require_open(caller, now)
    for line, each in lines:
        if isinstance(each, Refusal):
            requests[line.position] = transitions.reject(caller, each.error, each.sent, **each.columns)
    database.write_rows(
        f"INSERT INTO {PendingLine._meta.db_table} (request_id, batch_id, position) {{values}}",
        [(request.pk, batch.pk, position) for position, request in requests.items()],
    )
    Batch.objects.filter(pk=batch.pk).update(taken=end, waiting=None)


@transaction.atomic(savepoint=False)
def write_results(batch: Batch, results: Sequence[Result]) -> None:
    """Stores the results, but not one that another process has written, or whose request has since been erased."""
    gate.lock_shared()
    _locked(Batch.objects.filter(pk=batch.pk))
    pending = PendingLine.objects.filter(request__in=[each.request.pk for each in results])
    blanked_at = dict(pending.values_list("request", "request__blanked_at"))
    results = [each for each in results if blanked_at.get(each.request.pk, False) == each.request.blanked_at]
    PendingLine.objects.filter(request__in=[each.request.pk for each in results]).delete()
    started = [each.request for each in results if each.request.started_at]
    sums = {
        name: F(name) + sum(getattr(request, name) or 0 for request in started)
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
    }
    completed, failed = ([each.line for each in results if each.is_success is wanted] for wanted in (True, False))
    _append(batch.output_file_id, completed)
    _append(batch.error_file_id, failed)
    counts = {"completed": F("completed") + len(completed), "failed": F("failed") + len(failed)}
    Batch.objects.filter(pk=batch.pk).update(**counts, **sums)


@transaction.atomic(savepoint=False)
def skip(batch: Batch, lines: Sequence[Line]) -> None:
    """Ends the next lines of a stopped batch, with these results and no requests."""
    gate.lock_shared()
    if _locked(Batch.objects.filter(pk=batch.pk, taken=batch.taken)) and not _has_been_erased(batch, lines):
        _append(batch.error_file_id, lines)
        Batch.objects.filter(pk=batch.pk).update(taken=F("taken") + len(lines), failed=F("failed") + len(lines))


@transaction.atomic(savepoint=False)
def stop(batches: QuerySet[Batch], status: str = Status.CANCELLING, **fields: Any) -> dict[int, str]:
    """Keeps those in progress from taking more lines, and returns their ids. It leaves their requests alone."""
    ids = _locked(in_progress(batches))
    if ids:
        Batch.objects.filter(pk__in=ids).update(status=status, stopping_at=database.now(), waiting=None, **fields)
    return ids


@transaction.atomic(savepoint=False)
def expire(batch: Batch) -> None:
    stop(Batch.objects.filter(pk=batch.pk), Status.EXPIRING)
    transitions.abort(Request.objects.filter(batch=batch).among_live(), AbortCause(Request.Reason.TIMEOUT))


@transaction.atomic(savepoint=False)
def give_up(batch: Batch, fault: dict[str, Any]) -> None:
    """Cancels a batch whose key no longer works. Its lines run on, except those that were waiting for money."""
    stop(Batch.objects.filter(pk=batch.pk), errors=[fault])
    transitions.abort(Request.objects.filter(batch=batch).parked().among_live(), AbortCause(Request.Reason.BUDGET))


@transaction.atomic(savepoint=False)
def finish(batch: Batch) -> None:
    """Shows its files, if all of its lines have ended."""
    row = Batch.objects.filter(pk=batch.pk)
    if not _locked(row.filter(finished_at=None, total=F("completed") + F("failed"))):
        return
    files.lock(File.objects.filter(pk__in=[batch.input_file_id, batch.output_file_id, batch.error_file_id]))
    batch, now = row.get(), database.now()
    batch.status = ENDINGS[batch.status]
    row.update(status=batch.status, finished_at=now, waiting=None)
    results = File.objects.filter(pk__in=[batch.output_file_id, batch.error_file_id], lines__gt=0, expires_at=None)
    keep = batch.keep_output_seconds
    results.update(is_whole=True, created_at=now, expires_at=now + timedelta(seconds=keep) if keep else None)
    _announce(batch)


def in_progress(batches: QuerySet[Batch]) -> QuerySet[Batch]:
    return batches.filter(finished_at=None, status=Status.IN_PROGRESS)


def _has_been_erased(batch: Batch, lines: Sequence[Line]) -> bool:
    """Whether one of these input lines has been, since it was read."""
    named = [line.position for line in lines if line.end_user is not None]
    return FileLine.objects.filter(file=batch.input_file_id, position__in=named, end_user=None).exists()


def _announce(batch: Batch) -> None:
    File.objects.filter(pk=batch.input_file_id).update(used_at=database.now())
    kind, data = f"batch.{batch.status}", {"id": batch.public_id}
    outbox.publish([outbox.WebhookEvent(kind, data, [batch.user_id], batch.team_id, key=batch.key_id)])


def _append(file: int | None, lines: Sequence[Line]) -> None:
    if lines:
        assert file
        files.write(file, lines)
        size = sum(len(line.data) for line in lines)
        File.objects.filter(pk=file).update(bytes=F("bytes") + size, lines=F("lines") + len(lines))


def _locked(batches: QuerySet[Batch]) -> dict[int, str]:
    locked = batches.select_for_update(no_key=True, of=("self",)).order_by(database.unindexed("pk"))
    return dict(locked.values_list("pk", "public_id"))
