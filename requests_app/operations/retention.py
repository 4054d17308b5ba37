"""Blanking the texts of ended requests, and deleting their rows. Only settled ones are touched, so totals survive."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from django.db import connection, transaction

from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.core.notices import POLL_SECONDS
from requests_app.lifecycle import settling
from requests_app.models import Body, Choice, Chunk, Event, PrunedDay, Request
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import audit

BATCH = 200  # few, since on SQLite an abort waits for the batch


def to_blank(cutoff: datetime) -> RequestQuerySet:
    return Request.objects.filter(blanked_at=None, settled=True, finished_at__lte=cutoff).order_by("finished_at")


def to_delete(cutoff: datetime) -> RequestQuerySet:
    return Request.objects.filter(settled=True, created_at__lte=cutoff, finished_at__lte=cutoff).order_by("created_at")


@transaction.atomic(savepoint=False)
def blank_batch(cutoff: datetime) -> int:
    """Returns how many requests it blanked."""
    pks = [pk for (pk,) in _take(to_blank(cutoff))]
    Chunk.objects.filter(choice__in=Choice.objects.filter(request__in=pks)).delete()
    Choice.objects.filter(request__in=pks).exclude(held="").update(held="")
    Body.objects.filter(request__in=pks).update(input=None, params=None, prompts=None, conversation=None)
    for pk, error in Request.objects.filter(pk__in=pks, status=Request.Status.REJECTED).values_list("pk", "error"):
        Request.objects.filter(pk=pk).update(error=Request.redact_error(error))
    return Request.objects.filter(pk__in=pks).update(blanked_at=database.now())


@transaction.atomic(savepoint=False)
def delete_batch(cutoff: datetime) -> int:
    """Returns how many requests it deleted."""
    created = dict(_take(to_delete(cutoff), "created_at"))
    if created:
        days = sorted({moment.date() for moment in created.values()})
        PrunedDay.objects.bulk_create(map(PrunedDay, days), ignore_conflicts=True)
        Chunk.objects.filter(choice__in=Choice.objects.filter(request__in=created)).delete()
        with connection.cursor() as cursor:  # the ORM would first load every row, to look for more to delete
            for model, column in (Choice, "request_id"), (Body, "request_id"), (Event, "request_id"), (Request, "id"):
                among = database.placeholders(created)
                cursor.execute(f"DELETE FROM {model._meta.db_table} WHERE {column} IN ({among})", list(created))
    return len(created)


def count(age: timedelta, delete: bool) -> int:
    """What a prune would take now."""
    ended = Request.objects.filter(finished_at__lte=database.now() - age)
    return (ended if delete else ended.filter(blanked_at=None)).count()


def prune(age: timedelta, delete: bool, actor: Actor, should_stop: Callable[[], bool]) -> int:
    """Takes the requests that ended more than `age` ago. Its start is audited too, in case it is killed."""
    cutoff = database.now() - age
    selector = {"finished_before": cutoff.isoformat(), "delete": delete}
    with transaction.atomic():
        audit.record(actor, audit.Action.PRUNE_START, selector, {})
    time.sleep(max(0, 2 * POLL_SECONDS - age.total_seconds()))  # clients that were following get their endings first
    done, is_complete = 0, False
    try:
        while not (is_complete or should_stop()):
            started = time.monotonic()
            if Request.objects.to_settle().filter(finished_at__lte=cutoff).exists():
                settling.settle(tokens=5000)
            else:
                taken = delete_batch(cutoff) if delete else blank_batch(cutoff)
                done, is_complete = done + taken, not taken
            time.sleep((time.monotonic() - started) / 2)  # leaves the database to live traffic
    finally:
        with transaction.atomic():
            result = {"deleted" if delete else "blanked": done, "complete": is_complete}
            audit.record(actor, audit.Action.PRUNE, selector, result)
    return done


def _take(requests: RequestQuerySet, *more: str) -> list[tuple]:
    return list(requests.select_for_update(skip_locked=True).values_list("pk", *more)[:BATCH])
