"""Idempotency-Key: a repeated call joins the requests of the earlier one."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.db import transaction

from requests_app.auth.callers import Caller, digest
from requests_app.core import json_text, limits
from requests_app.core.errors import ApiError, texts_blanked, too_long
from requests_app.lifecycle import gate, transitions
from requests_app.lifecycle.changes import Lease, PreparedRequest
from requests_app.models import IdempotencyKey, Request


@dataclass(frozen=True)
class Retry:
    """The hashes of a call's Idempotency-Key, and of its route and body."""

    key: str
    fingerprint: str

    @classmethod
    def of(cls, key: str, route: str | None, body: Any) -> "Retry":
        if len(key) > limits.NAME_LENGTH:
            raise too_long("Idempotency-Key", key, limits.NAME_LENGTH)
        fingerprint = hashlib.sha256()
        for piece in json_text.pieces([route, body], json.JSONEncoder(sort_keys=True)):
            fingerprint.update(piece.encode())
        return cls(digest(key), fingerprint.hexdigest())


@transaction.atomic(savepoint=False)
def admit_or_join(
    retry: Retry, prepared: Callable[[], list[PreparedRequest]], caller: Caller, lease: Lease | None
) -> list[Request]:
    """Returns a request for each of the call's bodies. `prepared` is called only if some have to be admitted."""
    now = gate.lock_shared()
    unused = {"fingerprint": retry.fingerprint, "requests": [], "used_at": now, "api_key": caller.key}
    owner = {
        "user": caller.user,
        "end_user": caller.token.end_user if caller.token else "",
        "team": caller.team_id or 0,
    }
    known, _ = IdempotencyKey.objects.select_for_update().get_or_create(unused, key=retry.key, **owner)
    if known.used_at <= now - limits.IDEMPOTENCY_KEY_LIFETIME:
        known.requests = []
    elif known.api_key_id != (caller.key and caller.key.pk) and caller.sees_only_its_key:
        # This comes before the bodies are compared, so that the error cannot confirm a guess at the other's prompt.
        message = "This Idempotency-Key was used in the last 24 hours with another API key. Use a new one."
        raise ApiError("idempotency_key_reused", message, "Idempotency-Key")
    elif known.fingerprint != retry.fingerprint:
        message = "This Idempotency-Key was used in the last 24 hours with another body or route. Use a new key."
        raise ApiError("idempotency_key_reused", message, "Idempotency-Key")

    earlier = transitions.transfer_lease(Request.objects.filter(pk__in=known.requests), lease)
    joinable = {request.pk: request for request in earlier if _is_joinable(request)}
    joined = {item: joinable[pk] for item, pk in enumerate(known.requests) if pk in joinable}
    for request in joined.values():
        if request.blanked_at and lease:
            raise texts_blanked(request.public_id)
    if joined and len(joined) == len(known.requests):
        return list(joined.values())

    new = {item: request for item, request in enumerate(prepared()) if item not in joined}
    found = joined | dict(zip(new, transitions.admit(list(new.values()), caller, lease), strict=True))
    requests = [found[item] for item in sorted(found)]
    known.fingerprint, known.requests, known.used_at = retry.fingerprint, [request.pk for request in requests], now
    known.api_key = caller.key
    known.save()
    return requests


def _is_joinable(request: Request) -> bool:
    """A retry runs again what failed or was cut off. It cannot undo an abort that someone asked for."""
    completed = request.status == Request.Status.COMPLETED and not request.has_vectors  # those are not kept
    return request.is_live or completed or request.abort_reason == Request.Reason.REQUESTED
