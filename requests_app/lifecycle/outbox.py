"""Queues events for webhooks, in the transaction that makes each change. `streaming/deliveries.py` delivers them."""

import json
import secrets
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db import connection

from requests_app.core import database
from requests_app.models import Choice, Delivery, Request, Webhook
from requests_app.models.fields import compact_json

TYPES = (
    *("batch.completed", "batch.failed", "batch.cancelled", "batch.expired"),
    *("response.completed", "response.incomplete", "response.cancelled", "response.failed"),
    *("request.completed", "request.aborted", "request.failed"),
    *("engine.lost", "budget.exhausted"),
)
CUT_SHORT = ("length", "content_filter")  # the finish reasons that leave a response incomplete

_HOOKS = f"SELECT id, user_id, team_id, scope, key_id, key_only, events FROM {Webhook._meta.db_table}"
_ENDED = f"""
    SELECT public_id, user_id, team_id, key_id, status, endpoint, finish_reason
    FROM {Request._meta.db_table} AS request
    JOIN {Choice._meta.db_table} ON request_id = request.id AND "index" = 0 WHERE request.id IN ({{ids}})
"""
_INSERT = f"""
    INSERT INTO {Delivery._meta.db_table} (webhook_id, event_id, type, data, created_at, due_at, status, attempts)
    {{values}} ON CONFLICT DO NOTHING
"""


@dataclass(frozen=True)
class WebhookEvent:
    type: str
    data: dict[str, Any]  # ids, and never texts
    users: Collection[int] | None  # whose work it is about. None if it is about the server
    team: int | None = None
    id: str = field(default_factory=lambda: f"evt_{secrets.token_hex(12)}")  # a webhook gets each id only once
    key: int | None = None  # the key whose work it is about


def publish(events: Sequence[WebhookEvent]) -> None:
    users = list({user for event in events for user in event.users or ()})
    is_for_anyone = any(event.users is None for event in events)
    narrowed = f"{_HOOKS} WHERE scope IN ('team', 'all') OR user_id IN ({database.placeholders(users)})"
    listeners = defaultdict(list)
    with connection.cursor() as cursor:
        cursor.execute(*([_HOOKS] if is_for_anyone else [narrowed, users]))
        for *hook, wanted in cursor.fetchall():
            for name in expand(json.loads(wanted)):
                listeners[name].append(hook)
    heard = [(pk, event) for event in events for pk, *owner in listeners[event.type] if _hears(event, *owner)]
    if heard:
        now = connection.ops.adapt_datetimefield_value(database.now())
        rows = [(pk, e.id, e.type, compact_json(e.data), now, now, Delivery.Status.PENDING.value, 0) for pk, e in heard]
        database.write_rows(_INSERT, rows)


def publish_endings(requests: Sequence[int]) -> None:
    """Call it once these requests and their choices have been given their final states."""
    with connection.cursor() as cursor:
        if not cursor.execute(f"{_HOOKS} LIMIT 1").fetchone():
            return
        ended = cursor.execute(_ENDED.format(ids=database.placeholders(requests)), list(requests)).fetchall()
    events = []
    for public_id, user, team, key, status, endpoint, finish_reason in ended:
        types = [f"request.{status}"]
        if endpoint == Request.Endpoint.RESPONSES:
            is_cut = status == Request.Status.COMPLETED and finish_reason in CUT_SHORT
            types.append(f"response.{'incomplete' if is_cut else status.replace('aborted', 'cancelled')}")
        events += [WebhookEvent(name, {"id": public_id}, [user], team, key=key) for name in types]
    publish(events)


def expand(patterns: Collection[str]) -> list[str]:
    """The types that these stand for. A pattern is a type, or a whole family such as `batch.*`."""
    return [name for name in TYPES if name in patterns or f"{name.partition('.')[0]}.*" in patterns]


def _hears(event: WebhookEvent, user: int, team: int | None, scope: str, key: int | None, key_only: bool) -> bool:
    if event.users is None or scope == Webhook.Scope.ALL:
        return True
    if scope == Webhook.Scope.TEAM:
        return team == event.team
    if key and key == event.key:
        return True
    return not key_only and user in event.users and team in (None, event.team)
