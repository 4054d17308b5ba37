"""The quotas that admission keeps, for a key and for a team: live requests, and requests in a minute."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta

from requests_app.auth.callers import Caller
from requests_app.core import database, statements
from requests_app.core.errors import ApiError
from requests_app.lifecycle.changes import Admission
from requests_app.models import ApiKey, Request, Team

MINUTE = timedelta(seconds=60)

_TABLE = Request._meta.db_table
_KINDS: dict[type, str] = {ApiKey: "key", Team: "team"}
# The last parameter of each says whether lines of batches count.
_LIVE = {
    kind: f"SELECT count(*) FROM {_TABLE} {database.indexed_by(index)} WHERE {kind}_id IS NOT NULL AND {kind}_id = %s"
    " AND finished_at IS NULL AND (batch_id IS NULL OR %s)"
    for kind, index in (("key", "request_live"), ("team", "request_team_live"))
}
_RECENT = {
    kind: f"FROM {_TABLE} {database.indexed_by(f'request_{kind}')} WHERE {kind}_id IS NOT NULL AND {kind}_id = %s"
    " AND created_at > %s AND status != 'rejected' AND (batch_id IS NULL OR %s)"
    for kind in _KINDS.values()
}
_NTH_NEWEST = {
    kind: statements.Select(["created_at"], f"{recent} ORDER BY created_at DESC LIMIT 1 OFFSET %s")
    for kind, recent in _RECENT.items()
}

Account = tuple[str, int, bool]  # a kind, a primary key, and whether lines of batches count


class Quotas:
    """Counts each key's and team's requests once, for all of the calls that one transaction admits.

    Lines of batches get what live calls leave of a quota, and live calls do not count them.
    """

    def __init__(self, callers: Iterable[Caller], now: datetime) -> None:
        self._now, self._minute_ago = now, statements.stored_time(now - MINUTE)
        self._counts: dict[tuple[str, Account], int] = {}  # by the statement that gave each
        self._entered: Counter[Account] = Counter()
        limited = {each for caller in callers for each in _with_quotas(caller)}
        # The locks make web processes count and insert one after the other.
        for model in (ApiKey, Team) if limited and database.is_postgresql() else ():
            if pks := [each.pk for each in limited if isinstance(each, model)]:
                rows = f"{model._meta.db_table} WHERE {statements.among('id')}"
                statements.execute(f"SELECT 1 FROM {rows} ORDER BY id FOR NO KEY UPDATE", statements.listed(pks))

    def check(self, admission: Admission) -> None:
        wanted = len(admission.prepared)
        for limited in _with_quotas(admission.caller):
            account = _KINDS[type(limited)], limited.pk, admission.is_batch
            subject = f"The team {limited}" if isinstance(limited, Team) else "This key"
            if limited.max_live_requests is not None:
                self._check_live(account, subject, limited.max_live_requests, wanted)
            if limited.requests_per_minute is not None:
                self._check_rate(account, subject, limited.requests_per_minute, wanted)

    def count(self, admission: Admission) -> None:
        for limited in _with_quotas(admission.caller):
            for with_lines in {True, admission.is_batch}:
                self._entered[_KINDS[type(limited)], limited.pk, with_lines] += len(admission.prepared)

    def _check_live(self, account: Account, subject: str, most: int, wanted: int) -> None:
        if (live := self._count(_LIVE[account[0]], account)) + wanted > most:
            allowed = f"{most} live request{'s' * (most != 1)}"
            message = f"{subject} may have {allowed}. It has {live}, and this call asks for {wanted} more."
            raise ApiError("too_many_requests", message, is_final=wanted > most)

    def _check_rate(self, account: Account, subject: str, most: int, wanted: int) -> None:
        kind, pk, with_lines = account
        message = f"{subject} may start {most} request{'s' * (most != 1)} in a minute."
        if wanted > most:
            raise ApiError("rate_limit_exceeded", f"{message} This call asks for {wanted}.", is_final=True)
        if self._count(f"SELECT count(*) {_RECENT[kind]}", account, self._minute_ago) + wanted > most:
            allowed = most - wanted - self._entered[account]  # of the stored requests. The next must leave the minute
            blocking = _NTH_NEWEST[kind].run(pk, self._minute_ago, with_lines, allowed) if allowed >= 0 else []
            since = statements.time_of(blocking[0][0]) if blocking else self._now
            wait = min(MINUTE.seconds, math.ceil((since + MINUTE - self._now).total_seconds()))
            raise ApiError("rate_limit_exceeded", f"{message} Try again in {wait} s.", retry_after=wait)

    def _count(self, statement: str, account: Account, *params: str) -> int:
        if (statement, account) not in self._counts:
            [(self._counts[statement, account],)] = statements.execute(statement, account[1], *params, account[2])
        return self._counts[statement, account] + self._entered[account]


def _with_quotas(caller: Caller) -> list[ApiKey | Team]:
    return [
        each for each in caller.limited if each.max_live_requests is not None or each.requests_per_minute is not None
    ]
