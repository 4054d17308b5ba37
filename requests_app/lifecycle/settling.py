"""Settles ended requests: merges their chunks and adds them to the reports. Aborts and flushes do not wait for it."""

from datetime import timedelta
from functools import cache

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from requests_app.core import database
from requests_app.lifecycle import outputs
from requests_app.models import Body, Request
from requests_app.reporting import counts, tracing, usage

LEFT_TO_ITS_PROCESS = timedelta(seconds=5)
# The fields that the reports read. Loading all of them would cost more than the rest of settling.
_COUNTED = (
    *("user", "key__public_id", "team__name", "cost", "end_user", "model", "revision", "status", "abort_reason"),
    *counts.TOKENS,
    *("endpoint", "created_at", "carried_at", "started_at", "first_token_at", "finished_at"),
)


def is_due(web: int) -> bool:
    """Whether this web process should settle. It leaves a request that another one served to that one, for a while."""
    return bool(_first_due(web).run())


@transaction.atomic(savepoint=False)
def settle(tokens: int, requests: int = 100) -> bool:
    """Settles up to about this many tokens and requests. Returns whether there is more to do."""
    taken = _lock_oldest(requests).run()
    smallest_first = [pk for _, pk in sorted(taken)]  # so that a huge request delays no other
    if done := outputs.compact(smallest_first, tokens):
        counted = list(Request.objects.filter(pk__in=done).select_related("key", "team").only(*_COUNTED))
        usage.add(counted)
        counts.add(counted)
        if responses := [request.pk for request in counted if request.endpoint == Request.Endpoint.RESPONSES]:
            Body.objects.filter(request__in=responses, passage__isnull=False).update(prompts=None)
        mark = f"UPDATE {Request._meta.db_table} SET settled = TRUE FROM ({{values}}) AS given WHERE id = column1"
        database.write_rows(mark, [[pk] for pk in done])
        tracing.export_on_commit(done)
    return len(done) < len(taken) or len(taken) == requests


@cache
def _first_due(web: int) -> database.CompiledQuery:
    is_ours = Q(web=web) | Q(web=None) | Q(finished_at__lt=Now() - LEFT_TO_ITS_PROCESS)
    return database.CompiledQuery(Request.objects.to_settle().filter(is_ours).values_list("pk")[:1])


@cache
def _lock_oldest(count: int) -> database.CompiledQuery:
    waiting = Request.objects.to_settle().select_for_update(no_key=True, skip_locked=True)
    return database.CompiledQuery(waiting.order_by("finished_at").values_list("pieces", "pk")[:count])
