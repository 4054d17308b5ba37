"""Costs, budgets and daily token quotas.

What has been spent is never kept as a separate count. It is the sum that a usage report gives, read under a lock in the
transaction that would add to it. A prompt is charged when its request is first claimed, and an output token when it is
committed. So nothing that a limit cannot cover is ever started or stored, whichever process does the work.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple

from django.db import connection

from inference.interface.output import EngineOutput
from requests_app.auth.callers import Caller
from requests_app.core import database, money
from requests_app.core.errors import ApiError
from requests_app.lifecycle import outbox
from requests_app.lifecycle.changes import Progress
from requests_app.models import ApiKey, Membership, Price, Request, Team
from requests_app.reporting import usage

TOKENS, BUDGET = "tokens_per_day", "budget_per_month"
PRICE_FIELDS = "input_price", "cached_price", "output_price", "cost"

_LIMITS = f"""
    SELECT '{{kind}}', id, {{name}}, {TOKENS}, {BUDGET} FROM {{table}}
    WHERE id IN ({{ids}}) AND ({TOKENS} IS NOT NULL OR {BUDGET} IS NOT NULL)
"""
_ACCOUNTS = {"key": (ApiKey._meta.db_table, "public_id"), "team": (Team._meta.db_table, "name")}


class Amount(NamedTuple):
    tokens: int
    picos: int

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.picos + other.picos)


@dataclass
class Allowance:
    """One limit of a key or a team, in one day or month. A request counts in the period of its `counted_on`."""

    kind: str  # "key" or "team"
    pk: int
    name: str
    limit: str  # TOKENS or BUDGET
    most: int  # in tokens or picos
    start: date
    end: date
    left: int

    @property
    def owner(self) -> dict[str, int]:
        """A filter for the requests of its key or team."""
        return {self.kind: self.pk}

    def share_of(self, amount: Amount) -> int:
        return amount.tokens if self.limit == TOKENS else amount.picos

    def announce(self, user: int, team: int | None) -> None:
        """Tells webhooks once for each period, and again if the limit is changed and reached again."""
        identity = hashlib.sha256(repr((self.kind, self.pk, self.limit, self.most, self.start)).encode()).hexdigest()
        admins = Membership.objects.filter(team=team, is_admin=True).values_list("user", flat=True) if team else []
        data = {"id": self.name, "kind": self.kind, "limit": self.limit, "renews_on": self.end.isoformat()}
        event_id, key = f"evt_{identity[:24]}", self.pk if self.kind == "key" else None
        outbox.publish([outbox.WebhookEvent("budget.exhausted", data, {user, *admins}, team, event_id, key)])


class OverLimitError(ApiError):
    def __init__(self, allowance: Allowance) -> None:
        if allowance.limit == TOKENS:
            limit, left = f"quota of {allowance.most} tokens a day", str(max(0, allowance.left))
        else:
            limit, left = f"budget of {money.as_text(allowance.most)} a month", money.as_text(max(0, allowance.left))
        message = (
            f"The {allowance.kind} {allowance.name} has {left} left of its {limit}, which is too little for this"
            f" request. It renews on {allowance.end}, at midnight UTC."
        )
        super().__init__("insufficient_quota", message, is_final=True)
        self.allowance = allowance


class Ledger:
    """What the keys and teams of some requests have left. Make it after locking the requests, and lock no more."""

    def __init__(self, requests: Iterable[Request], lock: bool = True) -> None:
        """Without the lock, what it says may be out of date at once."""
        owners = {owner for request in requests for owner in _owners(request)}
        self._limits = {(kind, pk): rest for kind, pk, *rest in _limits_of(owners)}
        self._allowances: dict[tuple[str, int, str, date], Allowance] = {}
        for kind, pk in sorted(self._limits) if lock else ():
            database.advisory_lock(f"reins {kind} {pk}")

    def start(self, request: Request) -> Allowance | None:
        """Charges for a prompt that has not been charged yet, if that leaves room for a token of output.

        Otherwise it charges nothing, and returns the allowance that is short.
        """
        if not self._limits:
            return None
        prompt = uncharged_prompt(request)
        if short := self._short_of(request, prompt.plus(output_of(request, 1))):
            return short
        self._charge(request, prompt)
        return None

    def shortfall(self, requests: Sequence[Request]) -> Allowance | None:
        """What would be short if all of these requests started. It charges nothing."""
        before = [(each, each.left) for request in requests for each in self._of(request)]
        short = next(filter(None, map(self.start, requests)), None)
        short = short and replace(short)
        for allowance, left in before:
            allowance.left = left
        return short

    def allowances(self, request: Request, day: date) -> list[Allowance]:
        """The allowances that would pay for the request, if it counted on this day."""
        found = []
        for kind, pk in filter(self._limits.__contains__, _owners(request)):
            name, tokens, micros = self._limits[kind, pk]
            if tokens is not None:
                found.append(self._load(kind, pk, name, TOKENS, tokens, day, day + usage.DAY))
            if micros is not None and request.input_price is not None:
                found.append(self._load(kind, pk, name, BUDGET, micros * money.MILLION, *usage.month_of(day)))
        return found

    def pay(self, progress: Progress, stored: Amount) -> tuple[Progress | None, Allowance | None]:
        """Charges for as much of the output as can be paid for. Returns that, and the allowance that cut it short."""
        request = progress.claim.request
        if not self._limits:
            return progress, None
        paid: Progress | None = progress
        short = self._short_of(request, due := _due(progress, stored))
        # An upstream that counts only at the end has done the work by then, so its last count is always recorded.
        if short and progress.complete and not _has_single_tokens(progress):
            short = None
        elif short and all(output.prompt_tokens is None for output in progress.outputs):  # as is all that it has billed
            each = Amount(1, request.output_price or 0)
            overs = ((a.share_of(due) - a.left, a.share_of(each)) for a in self._of(request) if a.share_of(due) > 0)
            excess = max(-(-over // price) if price else progress.new_tokens for over, price in overs if over > 0)
            paid = _without_last(progress, excess)
        if paid:
            self._charge(request, _due(paid, stored))
        return paid, short

    def _short_of(self, request: Request, amount: Amount) -> Allowance | None:
        return next((each for each in self._of(request) if each.share_of(amount) > max(0, each.left)), None)

    def _charge(self, request: Request, amount: Amount) -> None:
        for allowance in self._of(request):
            allowance.left -= allowance.share_of(amount)

    def _of(self, request: Request) -> list[Allowance]:
        return self.allowances(request, request.counted_on)

    def _load(self, kind: str, pk: int, name: str, limit: str, most: int, start: date, end: date) -> Allowance:
        if (key := (kind, pk, limit, start)) not in self._allowances:
            allowance = Allowance(kind, pk, name, limit, most, start, end, most)
            allowance.left -= allowance.share_of(Amount(*usage.spent(kind, pk, name, start, end)))
            self._allowances[key] = allowance
        return self._allowances[key]


def uncharged_prompt(request: Request) -> Amount:
    tokens = 0 if request.started_at else request.prompt_tokens
    return Amount(tokens, tokens * (request.input_price or 0))


def output_of(request: Request, tokens: int) -> Amount:
    return Amount(0, 0) if request.has_vectors else Amount(tokens, tokens * (request.output_price or 0))


def require_price(caller: Caller, model: str) -> None:
    if _has_budget(caller) and not Price.objects.filter(model=model).exists():
        require_no_budget(caller, model)


def prices_of(model: str) -> dict[str, int | None]:
    """The fields that a request gets when it is moved to the model."""
    if not (price := Price.objects.filter(model=model).first()):
        return dict.fromkeys(PRICE_FIELDS)
    amounts = map(money.to_micros, (price.input, price.for_cached_input, price.output))
    return dict(zip(PRICE_FIELDS, [*amounts, 0], strict=True))


def require_no_budget(caller: Caller, unpriced: str) -> None:
    """A budget could not limit calls to a model that has no price."""
    if _has_budget(caller):
        message = f"{unpriced} has no price, so a key or a team with a budget may not call it."
        raise ApiError("model_not_priced", f"{message} An operator can set one, and 0 says that it is free.", "model")


def is_limited(caller: Caller) -> bool:
    return _has_budget(caller) or any(each.tokens_per_day is not None for each in caller.limited)


def tokens_of(progress: Progress) -> int:
    """All of the request's tokens, with this output included."""
    return (progress.prompt_tokens or progress.claim.request.prompt_tokens) + progress.completion_tokens


def cost_of(progress: Progress) -> int | None:
    """The request's whole cost, with this output included."""
    request = progress.claim.request
    if request.input_price is None or request.cached_price is None or request.output_price is None:
        return None
    prompt = progress.prompt_tokens or request.prompt_tokens
    cached = min(prompt, progress.cached_tokens + progress.hidden_cached_tokens)
    prompt_cost = (prompt - cached) * request.input_price + cached * request.cached_price
    return prompt_cost + progress.completion_tokens * request.output_price


def _has_budget(caller: Caller) -> bool:
    return any(each.budget_per_month is not None for each in caller.limited)


def _owners(request: Request) -> list[tuple[str, int]]:
    return [(kind, pk) for kind, pk in (("key", request.key_id), ("team", request.team_id)) if pk]


def _limits_of(owners: set[tuple[str, int]]) -> Sequence[tuple]:
    selects, values = [], []
    for kind, (table, name) in _ACCOUNTS.items():
        if pks := [pk for own, pk in owners if own == kind]:
            selects.append(_LIMITS.format(kind=kind, name=name, table=table, ids=database.placeholders(pks)))
            values += pks
    if not selects:
        return []
    with connection.cursor() as cursor:
        return cursor.execute(" UNION ALL ".join(selects), values).fetchall()


def _due(progress: Progress, stored: Amount) -> Amount:
    return Amount(tokens_of(progress) - stored.tokens, (cost_of(progress) or 0) - stored.picos)


def _has_single_tokens(progress: Progress) -> bool:
    """Whether each new piece is one token, and no count is a guess or comes late."""
    pieces = sum(len(output.tokens) for output in progress.outputs)
    is_counted_late = progress.is_estimate or progress.prompt_tokens or progress.claim.request.counts_estimated
    return not is_counted_late and 0 <= pieces - progress.new_tokens <= len(progress.outputs)


def _without_last(progress: Progress, excess: int) -> Progress | None:
    """Leaves out this many of the new tokens. None if that is all of them, or if the pieces cannot be divided so."""
    room = progress.new_tokens - excess
    if room <= 0 or not _has_single_tokens(progress):
        return None
    kept, pieces, reasoning = [], progress.pieces, progress.reasoning_tokens
    for output in progress.outputs:
        tokens = sum(isinstance(token, int) for token in output.tokens)  # an echo or an ending may be an empty piece
        count = len(output.tokens) if tokens <= room else room if tokens == len(output.tokens) else 0
        room -= min(tokens, count)
        start = _first_pieces(output, count)
        pieces -= len(output.tokens) - count
        reasoning -= output.reasoning_tokens - start.reasoning_tokens
        kept += [start] if count else []
    dropped = excess + room
    counts = {"completion_tokens": progress.completion_tokens - dropped, "new_tokens": progress.new_tokens - dropped}
    shorter = replace(progress, outputs=kept, pieces=pieces, reasoning_tokens=reasoning, complete=False, serialized={})
    return replace(shorter, **counts) if kept else None  # type: ignore[arg-type]


def _first_pieces(output: EngineOutput, count: int) -> EngineOutput:
    if count == len(output.tokens):
        return output
    marks = output.marks[:count]
    return replace(
        output,
        tokens=output.tokens[:count],
        texts=output.texts[:count],
        marks=marks,
        token_count=output.token_count - (len(output.tokens) - count),
        reasoning_tokens=min(output.reasoning_tokens, sum("reasoning" in (each or ()) for each in marks)),
        finish_reason=None,
        stop_string=None,
        held="",
    )
