"""Blanks the texts of old requests, or deletes them. It touches only settled requests, so the totals stay whole."""

import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.core.notices import POLL_SECONDS
from requests_app.core.redaction import redacted_error, without_quotes
from requests_app.lifecycle import files, gate, images, passages, settling
from requests_app.models import Body, Choice, Chunk, Event, File, PendingLine, PrunedDay, Request, Vectors
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import audit, conversations, copies, mentions

BATCH = 100  # requests in one transaction; kept small, because on SQLite an abort must wait for it


def with_texts() -> RequestQuerySet:
    return _removable().filter(blanked_at=None).order_by("finished_at")


def kept_files() -> QuerySet[File]:
    return files.not_in_use().filter(is_whole=True)


@transaction.atomic(savepoint=False)
def expire_files(chosen: QuerySet[File]) -> int:
    """Returns how many there were. `files.remove_some` then removes their lines."""
    return File.objects.filter(pk__in=files.lock(chosen)).update(is_whole=False, expires_at=database.now())


def to_blank(cutoff: datetime, **owner: int) -> RequestQuerySet:
    """`owner` may name a key or a team."""
    return with_texts().filter(finished_at__lte=cutoff, **owner)


def to_delete(cutoff: datetime) -> RequestQuerySet:
    return _removable().filter(created_at__lte=cutoff, finished_at__lte=cutoff).order_by("created_at")


@transaction.atomic(savepoint=False)
def blank_batch(cutoff: datetime, **owner: int) -> int:
    """Returns how many requests it blanked."""
    return blank(_lock_some(to_blank(cutoff, **owner)))


@transaction.atomic(savepoint=False)
def blank_these(pks: Sequence[int]) -> int:
    return blank(_lock_some(with_texts().starting_from(Request.objects.filter(pk__in=pks))))


def blank(pks: Sequence[int]) -> int:
    """Removes the texts of ended requests, which the caller must have locked."""
    Vectors.objects.filter(request__in=pks).delete()
    Chunk.objects.filter(choice__in=Choice.objects.filter(request__in=pks)).delete()
    Choice.objects.filter(request__in=pks).exclude(held="").update(held="")
    passages.detach(pks)
    images.detach(pks)
    Body.objects.filter(request__in=pks).update(input=None, params=None, prompts=None, conversation=None)
    errors = Request.objects.filter(pk__in=pks, error__isnull=False).values_list("pk", "status", "error")
    for pk, status, error in errors:
        Request.objects.filter(pk=pk).update(error=redacted_error(status, error))
    for pk, cause in Event.objects.filter(request__in=pks, cause__isnull=False).values_list("pk", "cause"):
        Event.objects.filter(pk=pk).update(cause=cause and without_quotes(cause))
    return Request.objects.filter(pk__in=pks).update(blanked_at=database.now())


@transaction.atomic(savepoint=False)
def delete_batch(cutoff: datetime) -> int:
    """Returns how many requests it deleted."""
    database.advisory_lock("reins prune")
    gate.lock_shared()
    due = to_delete(cutoff).select_for_update(skip_locked=True).only("created_at", "carried_at")
    days = {request.pk: request.counted_on for request in due[:BATCH]}
    PrunedDay.objects.bulk_create(map(PrunedDay, sorted(set(days.values()))), ignore_conflicts=True)
    passages.detach(days)
    images.detach(days)
    mentions.outlive(days)
    copies.outlive(days)
    Request.objects.filter(pk__in=days).only("pk").delete()
    return len(days)


def count(age: timedelta, delete: bool) -> int:
    """How many requests a prune would blank or delete now."""
    ended = Request.objects.filter(finished_at__lte=database.now() - age)
    return (ended if delete else ended.filter(blanked_at=None)).count()


def prune(age: timedelta, delete: bool, actor: Actor, should_stop: Callable[[], bool]) -> int:
    """Blanks or deletes the requests that ended more than `age` ago, and deletes files as old.

    Its start is audited too, in case it is killed.
    """
    cutoff = database.now() - age
    selector = {"finished_before": cutoff.isoformat(), "delete": delete}
    with transaction.atomic():
        audit.record(actor, audit.Action.PRUNE_START, selector, {})
    time.sleep(max(0, 2 * POLL_SECONDS - age.total_seconds()))  # Let open streams read their last output first.
    done, is_complete = 0, False
    expire_files(kept_files().filter(created_at__lte=cutoff))
    try:
        while not (is_complete or should_stop()):
            started = time.monotonic()
            if Request.objects.to_settle().filter(finished_at__lte=cutoff).exists():
                settling.settle(tokens=5000)
            elif not (files.remove_some() or conversations.blank_texts(Q(), cutoff)):
                taken = delete_batch(cutoff) if delete else blank_batch(cutoff)
                done, is_complete = done + taken, not taken
            time.sleep((time.monotonic() - started) / 2)  # Leave a third of the time to other writers.
    finally:
        with transaction.atomic():
            result = {"deleted" if delete else "blanked": done, "complete": is_complete}
            audit.record(actor, audit.Action.PRUNE, selector, result)
    return done


def _removable() -> RequestQuerySet:
    """A line of a batch is kept until its result has been written."""
    return Request.objects.filter(~Exists(PendingLine.objects.filter(request=OuterRef("pk"))), settled=True)


def _lock_some(requests: RequestQuerySet) -> list[int]:
    return list(requests.select_for_update(skip_locked=True).values_list("pk", flat=True)[:BATCH])
