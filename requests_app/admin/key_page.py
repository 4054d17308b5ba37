"""What a key's page shows besides its form."""

from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.utils import timezone

from requests_app.admin import sentences
from requests_app.admin.formats import format_amount, format_second
from requests_app.admin.key_forms import describe_limits
from requests_app.auth.callers import Caller
from requests_app.core import money
from requests_app.lifecycle import token_rates
from requests_app.models import ApiKey, AuditEntry, Request, Team
from requests_app.reporting import usage

HISTORY_SHOWN = 50


def meters(key: ApiKey) -> list[dict[str, Any]]:
    """How much of each quota is used. Those of the key's team apply too, so each that it has gets a meter."""
    own, team = _used(key), _used(key.team) if key.team and describe_limits(key.team) else {}
    found = []
    for name in own | team:
        is_shared = name in team and team[name][1] is not None
        if name in own:
            found.append(_meter(name, *own[name]) | {"otherwise": "within its team's" if is_shared else "no limit"})
        found += [_meter(f"Team's {name.lower()}", *team[name])] if is_shared else []
    return found


def history(key: ApiKey, caller: Caller) -> list[dict[str, Any]]:
    """Newest first. Someone who may not read the trail gets what the key's own row says."""
    if caller.can("view_auditentry"):
        entries = AuditEntry.objects.filter(created_at__gte=key.created_at, selector__contains=key.public_id)
        if found := list(entries.order_by("-pk")[:HISTORY_SHOWN]):
            return [{"at": format_second(each.created_at), "said": sentences.html(each)} for each in found]
    times = {"The key was revoked.": key.revoked_at, "The key was created.": key.created_at}
    return [{"at": format_second(at), "said": said} for said, at in times.items() if at]


def _used(limited: ApiKey | Team) -> dict[str, tuple[Any, Any]]:
    kind, name = ("team", limited.name) if isinstance(limited, Team) else ("key", limited.public_id)
    now, requests = timezone.now(), Request.objects.filter(**{kind: limited})
    recent = requests.filter(created_at__gt=now - timedelta(minutes=1)).exclude(status=Request.Status.REJECTED)
    tokens, _ = usage.spent(kind, limited.pk, name, now.date(), now.date() + usage.DAY)
    _, picos = usage.spent(kind, limited.pk, name, *usage.month_of(now.date()))
    rate = {}
    if limited.tokens_per_minute is not None:  # Only then are they counted.
        seconds, _ = token_rates.read(kind, limited.pk, True, now)
        rate["Tokens in the last minute"] = max(0, sum(count for _, count in seconds)), limited.tokens_per_minute
    return {
        "Live requests": (requests.among_live().count(), limited.max_live_requests),
        "Requests in the last minute": (recent.count(), limited.requests_per_minute),
        **rate,
        "Tokens today": (tokens, limited.tokens_per_day),
        "Cost this month": (Decimal(money.as_text(picos)), limited.budget_per_month),
    }


def _meter(name: str, amount: Any, most: Any) -> dict[str, Any]:
    def written(number: Any) -> str:
        return format_amount(number) if isinstance(number, Decimal) else f"{number:,}"

    limit = {} if most is None else {"most": written(most), "share": f"{min(1, amount / most) if most else 1:.3f}"}
    return {"name": name, "used": written(amount)} | limit
