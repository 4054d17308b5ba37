"""Decides whether new requests may enter the queue, and where: pauses, revocations, quotas, queue length and rounds.

All of it is checked inside the transaction that admits them, so no request gets past a change that has committed.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from django.db import connection

from inference.interface.fairness import next_round
from requests_app.auth.callers import Caller, invalid_key
from requests_app.core import database, limits, statements
from requests_app.core.errors import ApiError
from requests_app.lifecycle import quotas, spending, sql
from requests_app.lifecycle.changes import Admission, PreparedRequest
from requests_app.lifecycle.counting import count_if_over
from requests_app.models import Request
from requests_app.models.fields import escaped, unescaped
from requests_app.models.requests import RequestQuerySet

RESERVE_DIVISOR = 100  # each user may have this fraction of a full queue, so that a flood cannot shut others out

_LOCK = zlib.crc32(b"reins gate")
_PAUSED = {"all": "all calls", "user": "this user's calls", "key": "this key's calls"}
_NO_PRICE = dict.fromkeys(spending.PRICE_FIELDS)


def lock_shared() -> datetime:
    """Takes a shared lock, so that no pause or revocation commits before we do. Call it before locking rows.

    It returns the database's time, which saves a query.
    """
    if not database.is_postgresql():  # SQLite has one writer at a time
        return database.now()
    return statements.execute(f"SELECT pg_advisory_xact_lock_shared({_LOCK}), clock_timestamp()")[0][1]


def lock_exclusive() -> None:
    """Waits for the admissions and claims under way, and makes later ones wait. Call it before locking rows."""
    if database.is_postgresql():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])


def require_open(caller: Caller, now: datetime) -> None:
    """Raises ApiError unless the caller's batches may go on."""
    admission = Admission([], caller, None)
    Gate([admission], now).check(admission, [])


class Gate:
    """The state that some calls meet. One statement reads it for all of them, and it counts those that enter."""

    def __init__(self, admissions: Sequence[Admission], now: datetime) -> None:
        quotas.lock(each.caller for each in admissions)
        self._blocks: dict[tuple[int, int | None], str | None] = {}  # by user and key: "revoked", or a pause's scope
        self._prices: dict[str, dict[str, Any]] = {}
        self._rounds: dict[tuple[int, int, int], int] = {}  # the next one, by user, revision and priority
        self._entered: Counter[int] = Counter()  # calls' requests, by revision
        self._entered_by: Counter[tuple[int, int]] = Counter()  # by revision and user
        senders = {
            (*_sender(admission.caller), *queue)
            for admission in admissions
            for queue in [(each.model, each.revision_id, each.priority) for each in admission.prepared] or [("", 0, 0)]
        }
        asked = [(user, key, escaped(model), *queue) for user, key, model, *queue in senders]
        rows, [newest_id] = sql.GATE.fetch(statements.listed(asked))
        self._newest_id = int(newest_id or 0)
        self.quotas = quotas.Quotas(now, self._newest_id)
        for pause, is_revoked, being_served, users_last, *prices, user, key, model, revision, priority in rows:
            self._blocks[user, key] = "revoked" if is_revoked else pause
            self._rounds[user, revision, priority] = next_round(being_served, users_last)
            if prices[0] is not None:
                self._prices[unescaped(model)] = dict(zip(_NO_PRICE, [*prices, 0], strict=True))

    def check(self, admission: Admission, requests: Sequence[Request]) -> None:
        """Raises ApiError unless all of the call's requests may enter."""
        caller = admission.caller
        caller.require_generation()
        if (block := self._blocks[_sender(caller)]) == "revoked":
            raise invalid_key()
        if block:
            raise ApiError("paused", f"An operator has paused {_PAUSED[block]}. Try again later.")
        self.quotas.check(admission, requests)
        if not admission.is_batch:
            self._require_queue_space(admission.prepared, caller.user.pk)
        for each in admission.prepared:
            if each.model not in self._prices:
                spending.require_no_budget(caller, each.model)

    def prices(self, model: str) -> dict[str, Any]:
        """The fields that a new request for the model gets."""
        return self._prices.get(model, _NO_PRICE)

    def enter(self, admission: Admission, requests: Sequence[Request]) -> None:
        """Gives the call's requests their rounds, and counts them against the calls that follow."""
        self.quotas.count(admission, requests)
        for request in requests:
            revision = request.revision_id or 0
            request.turn = self._rounds[queue := (request.user_id, revision, request.priority)]
            self._rounds[queue] += 1
            if not admission.is_batch:
                self._entered[revision] += 1
                self._entered_by[revision, request.user_id] += 1

    def _require_queue_space(self, requests: Sequence[PreparedRequest], user: int) -> None:
        queues = [(request.revision_id, request.model) for request in requests]
        for revision, model in dict.fromkeys(queues):
            if (wanted := queues.count((revision, model))) > limits.QUEUED:
                raise ApiError("invalid_value", f"The queue holds at most {limits.QUEUED} requests. Split the list.")
            room = limits.QUEUED - self._entered[revision] - wanted
            if count_if_over(("queue", revision), room, self._newest_id, partial(_queue_length, revision)) is None:
                continue
            reserve = max(1, limits.QUEUED // RESERVE_DIVISOR)
            own = _queue(revision).filter(user=user)[:reserve].count() + self._entered_by[revision, user]
            if own + wanted > reserve:
                message = f"The queue for {model} is full: it holds at most {limits.QUEUED} requests. Try again soon."
                raise ApiError("queue_full", message)


def _queue(revision: int) -> RequestQuerySet:
    return Request.objects.queued().filter(revision=revision, batch=None)


def _queue_length(revision: int) -> int:
    return _queue(revision).count()


def _sender(caller: Caller) -> tuple[int, int | None]:
    return caller.user.pk, caller.key.pk if caller.key else None
