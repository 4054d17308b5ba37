"""Whether a key's next call would be let in, and if not, why."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.db.models import OuterRef, Q, Subquery
from django.utils import timezone

from requests_app.lifecycle import spending
from requests_app.lifecycle.spending import Allowance
from requests_app.models import ApiKey, Pause, Price, Request

WORKING = "working"


class KeyState(NamedTuple):
    name: str
    reason: str = ""


def states_of(keys: Sequence[ApiKey]) -> dict[int, KeyState]:
    """By primary key. Limits that free up within moments, such as that on live requests, do not count."""
    working = set(ApiKey.objects.working().filter(pk__in=[key.pk for key in keys]).values_list("pk", flat=True))
    calls = {key.pk: Request(key_id=key.pk, team_id=key.team_id, input_price=0) for key in keys if key.pk in working}
    ledger, today = spending.Ledger(calls.values(), lock=False), timezone.now().date()
    covering = Q(scope=Pause.Scope.ALL) | Q(key__in=working) | Q(user__in={key.user_id for key in keys})
    pauses = list(Pause.in_force().filter(covering)) if Pause.objects.exists() else []  # Its joins are slow to build.
    allowances = {pk: ledger.allowances(call, today) for pk, call in calls.items()}
    limited = [pk for pk, some in allowances.items() if some]
    errors, prices = (_latest_errors(limited), list(Price.objects.all())) if limited else ({}, [])

    def state(key: ApiKey) -> KeyState:
        if key.pk not in working:
            return _ended(key)
        for pause in pauses:
            if pause.scope == Pause.Scope.ALL or pause.key_id == key.pk or pause.user_id == key.user_id:
                return KeyState("paused", f"An operator has paused {pause}.")
        reason = next(_refusals(key, allowances[key.pk], prices, errors.get(key.pk, [])), None)
        return KeyState("refused", reason) if reason else KeyState(WORKING)

    return {key.pk: state(key) for key in keys}


def _ended(key: ApiKey) -> KeyState:
    if key.revoked_at:
        return KeyState("revoked")
    if not key.user.is_active:
        return KeyState("disabled", "Its user is not active.")
    if key.expires_at and key.expires_at <= timezone.now():
        return KeyState("expired")
    return KeyState("suspended", "Single sign-on has refused its user.")


def _refusals(key: ApiKey, allowances: list[Allowance], prices: list[Price], errors: list[str]) -> Iterator[str]:
    owners = {"key": "The key", "team": "Its team"}
    for kind, limited in ("key", key), ("team", key.team):
        quotas = limited and (limited.max_live_requests, limited.requests_per_minute, limited.tokens_per_minute)
        if limited and (limited.models == [] or 0 in (quotas or ())):
            yield f"{owners[kind]} has a limit that allows no call."
    for allowance in allowances:
        if allowance.limit == spending.TOKENS:
            limit, least = "its tokens for today", 2
        elif prices:
            # A price is for a million tokens, so its millionths are the picos that one token costs.
            limit, least = "its budget for this month", min(int((p.input + p.output) * 10**6) for p in prices)
        else:
            yield f"{owners[allowance.kind]} has a budget, and no model has a price."
            continue
        # What is left may be too little for the prompts in use. A refusal's message has that amount, and the limit.
        if allowance.left < least or spending.OverLimitError(allowance).message in errors:
            yield f"{owners[allowance.kind]} has used up {limit}. That renews on {allowance.end}."


def _latest_errors(pks: list[int]) -> dict[int, list[str]]:
    """For each key, the message of its newest request and of its team's, if they have one."""
    newest = Request.objects.order_by("-created_at", "-pk").values("error")
    own, teams = (
        Subquery(newest.filter(**{name: OuterRef(column)})[:1]) for name, column in (("key", "pk"), ("team", "team"))
    )
    rows = ApiKey.objects.filter(pk__in=pks).values_list("pk", own, teams)
    return {pk: [error.get("message") for error in errors if error] for pk, *errors in rows}
