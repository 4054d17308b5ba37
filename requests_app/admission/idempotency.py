"""Idempotency-Key: a repeated call joins the requests of the earlier one."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.db import transaction

from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError, texts_blanked
from requests_app.lifecycle import gate, transitions
from requests_app.lifecycle.changes import Lease, PreparedRequest
from requests_app.models import IdempotencyKey, Request


@dataclass(frozen=True)
class Retry:
    key: str
    fingerprint: str

    @classmethod
    def of(cls, key: str, route: str | None, body: Any) -> "Retry":
        return cls(key, hashlib.sha256(json.dumps([route, body], sort_keys=True).encode()).hexdigest())


@transaction.atomic(savepoint=False)
def admit_or_join(
    retry: Retry, drafts: Callable[[], list[PreparedRequest]], caller: Caller, hold: Lease | None
) -> list[Request]:
    """One request for each of the call's bodies. `drafts` is called only if some have to start anew."""
    now = gate.lock_shared()
    blank = {"fingerprint": retry.fingerprint, "requests": [], "used_at": now}
    whose = {"user": caller.user, "end_user": caller.token.end_user if caller.token else ""}
    known, _ = IdempotencyKey.objects.select_for_update().get_or_create(blank, key=retry.key, **whose)
    if known.used_at <= now - limits.IDEMPOTENCY_KEY_LIFETIME:
        known.requests = []
    elif known.fingerprint != retry.fingerprint:
        message = "This Idempotency-Key was used in the last 24 hours with another body or route. Use a new key."
        raise ApiError("idempotency_key_reused", message, "Idempotency-Key")

    earlier = {
        r.pk: r for r in transitions.transfer_lease(Request.objects.filter(pk__in=known.requests), hold) if _stands(r)
    }
    joined = {item: earlier[pk] for item, pk in enumerate(known.requests) if pk in earlier}
    for request in joined.values():
        if request.blanked_at and hold:
            raise texts_blanked(request.public_id)
    if joined and len(joined) == len(known.requests):
        return list(joined.values())

    anew = {item: draft for item, draft in enumerate(drafts()) if item not in joined}
    found = joined | dict(zip(anew, transitions.admit(list(anew.values()), caller, hold), strict=True))
    requests = [found[item] for item in sorted(found)]
    known.fingerprint, known.requests, known.used_at = retry.fingerprint, [request.pk for request in requests], now
    known.save()
    return requests


def _stands(request: Request) -> bool:
    """Whether its outcome is the answer to a retry. Any other ending is what the client is retrying to get past."""
    completed = request.status == Request.Status.COMPLETED
    return request.is_live or completed or request.abort_reason == Request.Reason.REQUESTED
