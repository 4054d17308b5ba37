"""The quotas that admission keeps, for a key and for a team: live requests, and requests and tokens a minute."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from operator import attrgetter

from requests_app.auth.callers import Caller
from requests_app.core import database, statements
from requests_app.core.errors import ApiError
from requests_app.lifecycle import counting, token_rates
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
_quotas_of = attrgetter("max_live_requests", "requests_per_minute", "tokens_per_minute")

Account = tuple[str, int, bool]  # a kind, a primary key, and whether lines of batches count


def lock(callers: Iterable[Caller]) -> None:
    """Makes web processes count and insert one after the other, for each key and team that has a quota."""
    limited = {each for caller in callers for each in _with_quotas(caller)}
    for model in (ApiKey, Team) if limited and database.is_postgresql() else ():
        if pks := [each.pk for each in limited if isinstance(each, model)]:
            rows = f"{model._meta.db_table} WHERE {statements.among('id')}"
            statements.execute(f"SELECT 1 FROM {rows} ORDER BY id FOR NO KEY UPDATE", statements.listed(pks))


class Quotas:
    """Counts each key's and team's requests once, for all of the calls that one transaction admits.

    Lines of batches get what live calls leave of a quota, and live calls do not count them.
    """

    def __init__(self, now: datetime, newest_id: int) -> None:
        """`newest_id` is that of any request, and must have been read after `lock`."""
        self._now, self._minute_ago = now, statements.stored_time(now - MINUTE)
        self._newest_id = newest_id
        self._counts: dict[tuple[str, Account], int] = {}  # by the statement that gave each
        self._entered: Counter[Account] = Counter()
        self._tokens: dict[Account, tuple[list[list[int]], int]] = {}  # as `token_rates.read` gives them
        self._entered_tokens: Counter[Account] = Counter()  # their prompts, and what they reserve
        self._metered: list[Request] = []

    def check(self, admission: Admission, requests: Sequence[Request]) -> None:
        wanted = len(admission.prepared)
        for limited in _with_quotas(admission.caller):
            account = _KINDS[type(limited)], limited.pk, admission.is_batch
            subject = _subject(limited)
            if limited.max_live_requests is not None:
                self._check_live(account, subject, limited.max_live_requests, wanted)
            if limited.requests_per_minute is not None:
                self._check_rate(account, subject, limited.requests_per_minute, wanted)
            if limited.tokens_per_minute is not None and requests:
                self._check_tokens(account, subject, limited.tokens_per_minute, sum(r.prompt_tokens for r in requests))

    def count(self, admission: Admission, requests: Sequence[Request]) -> None:
        if not (quotas := _with_quotas(admission.caller)):
            return
        tokens = 0
        if any(each.tokens_per_minute is not None for each in quotas):
            self._metered += requests
            tokens = sum(request.prompt_tokens + token_rates.reserved_by(request) for request in requests)
        for limited in quotas:
            for with_lines in {True, admission.is_batch}:
                self._entered[account := (_KINDS[type(limited)], limited.pk, with_lines)] += len(requests)
                self._entered_tokens[account] += tokens

    def store(self) -> None:
        """Call it once all of the calls have been counted."""
        token_rates.add(((request, request.prompt_tokens) for request in self._metered), self._now)

    def _check_live(self, account: Account, subject: str, most: int, wanted: int) -> None:
        if (live := self._count_if_over(most - wanted, _LIVE[account[0]], account)) is not None:
            allowed = f"{most} live request{'s' * (most != 1)}"
            message = f"{subject} may have {allowed}. It has {live}, and this call asks for {wanted} more."
            raise ApiError("too_many_requests", message, is_final=wanted > most)

    def _check_rate(self, account: Account, subject: str, most: int, wanted: int) -> None:
        kind, pk, with_lines = account
        message = f"{subject} may start {most} request{'s' * (most != 1)} in a minute."
        if wanted > most:
            raise ApiError("rate_limit_exceeded", f"{message} This call asks for {wanted}.", is_final=True)
        recent = f"SELECT count(*) {_RECENT[kind]}"
        if self._count_if_over(most - wanted, recent, account, self._minute_ago) is not None:
            allowed = most - wanted - self._entered[account]  # of the stored requests. The next must leave the minute
            blocking = _NTH_NEWEST[kind].run(pk, self._minute_ago, with_lines, allowed) if allowed >= 0 else []
            since = statements.time_of(blocking[0][0]) if blocking else self._now
            wait = min(MINUTE.seconds, math.ceil((since + MINUTE - self._now).total_seconds()))
            raise ApiError("rate_limit_exceeded", f"{message} Try again in {wait} s.", retry_after=wait)

    def _check_tokens(self, account: Account, subject: str, most: int, prompts: int) -> None:
        message = _require_within(subject, most, prompts)
        if account not in self._tokens:
            self._tokens[account] = token_rates.read(*account, self._now)
        seconds, reserved = self._tokens[account]
        used = sum(tokens for _, tokens in seconds)
        if used + reserved + self._entered_tokens[account] + prompts <= most:
            return
        # Live requests may end at any moment, so the wait is only for what has been used.
        excess, wait = used + prompts - most, 1
        for second, tokens in seconds:
            if excess > 0:
                excess, wait = excess - tokens, math.ceil(second + token_rates.SECONDS - self._now.timestamp())
        expected = reserved + self._entered_tokens[account]
        state = f"It has used {max(0, used)}" + (f", its live requests may take {expected} more" if expected else "")
        wait = min(wait, token_rates.SECONDS)
        message = f"{message} {state}, and this call's input has {prompts}. Try again in {wait} s."
        raise ApiError("rate_limit_exceeded", message, retry_after=wait)

    def _count_if_over(self, most: int, statement: str, account: Account, *params: str) -> int | None:
        """The count includes the requests that have entered in this transaction."""
        name, entered = (statement, account), self._entered[account]

        def count() -> int:
            if name not in self._counts:
                [(self._counts[name],)] = statements.execute(statement, account[1], *params, account[2])
            return self._counts[name]

        stored = counting.count_if_over(name, most - entered, self._newest_id, count)
        return None if stored is None else stored + entered


def require_room_for_line(caller: Caller, tokens: int) -> None:
    """A line that could never pass must fail, or it would hold up the rest of its batch."""
    for limited in caller.limited:
        if limited.tokens_per_minute:
            _require_within(_subject(limited), limited.tokens_per_minute, tokens)


def _require_within(subject: str, most: int, tokens: int) -> str:
    """Returns a sentence that states the quota."""
    message = f"{subject} may use {most} token{'s' * (most != 1)} in a minute."
    if tokens > most:
        raise ApiError("rate_limit_exceeded", f"{message} This call's input has {tokens}.", is_final=True)
    return message


def _subject(limited: ApiKey | Team) -> str:
    return f"The team {limited}" if isinstance(limited, Team) else "This key"


def _with_quotas(caller: Caller) -> list[ApiKey | Team]:
    return [each for each in caller.limited if _quotas_of(each) != (None, None, None)]
