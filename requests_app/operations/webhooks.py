"""Creating and deleting webhooks, and sending an event again."""

import base64
import secrets
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from django.db import transaction
from django.db.models import QuerySet

from requests_app.auth.callers import Actor, Caller
from requests_app.core import database, limits
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import outbox
from requests_app.models import Delivery, Team, Webhook
from requests_app.operations import audit

SECRET_PREFIX = "whsec_"


def visible(caller: Caller, permission: str = "view_webhook") -> QuerySet[Webhook]:
    caller.require_no_token()
    return Webhook.objects.filter(caller.within(permission)).select_related("user", "team")


@transaction.atomic(savepoint=False)
def create(caller: Caller, actor: Actor, url: str, events: Sequence[str], scope: str, team: Team | None) -> Webhook:
    """`url` must have passed `addresses.check_url`."""
    for name in events:
        if not outbox.expand([name]):
            raise invalid(
                "events", f"has {quoted(name)}. The events are {', '.join(outbox.TYPES)}, or `batch.*` and so on"
            )
    team = team or caller.team
    if scope == Webhook.Scope.TEAM and team is None:
        raise ApiError("missing_field", "`team` is required for a team's webhook.", "team")
    if scope != Webhook.Scope.TEAM and team != caller.team:
        raise invalid("team", "needs the scope `team`")
    secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
    webhook = Webhook(user=caller.user, key=caller.key, team=team, url=url, events=list(events), scope=scope)
    for name in outbox.expand(events):
        if lacking := missing_permission(caller, webhook, name):
            caller.require(lacking)
    webhook.key_only = scope == Webhook.Scope.OWN and caller.sees_only_its_key
    # Those made with a team's keys are counted apart, so that its admins cannot use up a member's own.
    if Webhook.objects.filter(user=caller.user, key__team=caller.team_id).count() >= limits.WEBHOOKS:
        raise ApiError("conflict", f"One user may have {limits.WEBHOOKS} webhooks. Delete one.")
    webhook.public_id, webhook.secret, webhook.created_at = f"wh_{secrets.token_hex(12)}", secret, database.now()
    webhook.save()
    details = {"host": urlsplit(url).hostname, "events": list(events), "scope": scope}  # the URL may hold a secret
    audit.record(actor, audit.Action.WEBHOOK_CREATE, _selector(webhook), details)
    return webhook


def missing_permission(owner: Caller, webhook: Webhook, event: str) -> str | None:
    """What its owner would need, and lacks, to be told of this event."""
    if event == "engine.lost":
        return None if owner.can("view_engine") else "view_engine"
    team = webhook.team_id if webhook.scope == Webhook.Scope.TEAM else None
    return None if webhook.scope == Webhook.Scope.OWN or owner.can_in(team, "view_request") else "view_request"


@transaction.atomic(savepoint=False)
def delete(webhook: Webhook, actor: Actor) -> None:
    """Its undelivered events are dropped."""
    if Webhook.objects.filter(pk=webhook.pk).delete()[0]:
        pending = Delivery.objects.filter(webhook=webhook.pk, due_at__isnull=False)
        audit.record(actor, audit.Action.WEBHOOK_DELETE, _selector(webhook), {"dropped": pending.delete()[0]})


@transaction.atomic(savepoint=False)
def resend(delivery: Delivery, actor: Actor) -> None:
    """Sends the event again now, with the same id. One that had been given up gets all of its retries again."""
    row = Delivery.objects.filter(pk=delivery.pk)
    row.filter(status=Delivery.Status.FAILED).update(attempts=0)
    row.filter(status=Delivery.Status.DELIVERED).update(outcome=None)  # A pending event's outcome is a failure.
    row.update(status=Delivery.Status.PENDING, due_at=database.now())
    selector = _selector(delivery.webhook) | {"event": delivery.event_id}
    audit.record(actor, audit.Action.WEBHOOK_RESEND, selector, {"type": delivery.type})


def _selector(webhook: Webhook) -> dict[str, Any]:
    return {"webhook": webhook.public_id, "user": webhook.user.get_username()}
