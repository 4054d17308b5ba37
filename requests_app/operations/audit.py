"""The audit trail. An entry is committed with the change that it describes, so neither exists without the other."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from django.db import transaction

from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.lifecycle.changes import EndedRequest
from requests_app.models import AuditEntry, Team
from requests_app.operations import mentions

Action = AuditEntry.Action


def new_id() -> str:
    return f"control-{secrets.token_hex(12)}"


@transaction.atomic(savepoint=False)
def record(
    actor: Actor, action: str, selector: Mapping[str, Any], result: Mapping[str, Any], public_id: str | None = None
) -> AuditEntry:
    entry = AuditEntry.objects.create(
        public_id=public_id or new_id(),
        created_at=database.now(),
        action=action,
        actor=actor.name,
        user=actor.user,
        key=actor.key,
        via=actor.via,
        selector=selector,
        note=actor.note,
        result=result,
    )
    mentions.add(entry)
    return entry


def stopped_result(stopped: Sequence[EndedRequest]) -> dict[str, Any]:
    return {"stopped": [{"id": each.public_id, "completion_tokens": each.completion_tokens} for each in stopped]}


def as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _as_json(value) for name, value in values.items()}


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return f"{value:f}" if isinstance(value, Decimal) else value.name if isinstance(value, Team) else value
