"""Settles ended requests: merges their chunks and adds them to the reports. Aborts and flushes do not wait for it."""

from django.db import transaction

from requests_app.lifecycle import outputs
from requests_app.models import Request
from requests_app.reporting import counts, usage


@transaction.atomic(savepoint=False)
def settle(tokens: int, requests: int = 100) -> bool:
    """Settles up to about this many tokens and requests. Returns whether there is more to do."""
    waiting = Request.objects.to_settle().select_for_update(no_key=True, skip_locked=True, of=("self",))
    taken = {request.pk: request for request in waiting.select_related("key").order_by("finished_at")[:requests]}
    if not taken:
        return False
    smallest_first = sorted(taken, key=lambda pk: taken[pk].pieces)  # so that a huge request delays no other
    done = [taken[pk] for pk in outputs.compact(smallest_first, tokens)]
    usage.add(done)
    counts.add(done)
    Request.objects.filter(pk__in=[request.pk for request in done]).update(settled=True)
    return len(done) < len(taken) or len(taken) == requests
