"""Delivers the events that `lifecycle/outbox.py` has queued, at least once.

Each webhook has a task of its own, so a slow receiver delays only its own events. No thread or lock is held while an
event is under way. It is only made due later, so that another process sends it again if this one dies.
"""

import asyncio
import random
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

from django.db import DatabaseError
from django.db.models import Exists, F, OuterRef
from django.db.models.functions import Now

from requests_app.auth.callers import Caller
from requests_app.core import database, threads
from requests_app.core.sharing import owner
from requests_app.core.writer import writer
from requests_app.models import ApiKey, Delivery, Identity, Webhook
from requests_app.operations.webhooks import missing_permission

POLL_SECONDS = 0.5
AT_ONCE = 16  # events on their way to one webhook, from one process
MOST_WEBHOOKS = 256  # that one process sends to at once
UNDER_WAY = timedelta(seconds=20)  # longer than an attempt can take
LONGEST_WAIT_SECONDS = 3600
MOST_ATTEMPTS = 84  # the waits between them add up to about three days

Outcome = tuple[bool | None, str]  # whether it was delivered, or None if it never will be, and why


class WebhookSender:
    def __init__(self) -> None:
        self._busy: set[int] = set()
        self._session: Any = None

    async def run(self) -> None:
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                with suppress(DatabaseError):  # the heartbeat reports an outage
                    due = await threads.streaming.run(_with_due_events().run)
                    if due and not self._session:  # a process that never sends anything need not import aiohttp
                        self._client = await asyncio.to_thread(import_module, f"{__package__}.webhook_client")
                        self._session = await stack.enter_async_context(self._client.new_session())
                    for pk, user in random.sample(due, len(due)):
                        if pk not in self._busy and len(self._busy) < MOST_WEBHOOKS:
                            self._busy.add(pk)
                            group.create_task(self._serve(pk, user))

    async def _serve(self, pk: int, user: int) -> None:
        """It goes on while the receiver takes events, unless other webhooks are waiting."""
        owner.set(f"{user}, webhooks")
        with suppress(DatabaseError), database.tolerating("Sending events"):
            while taken := await asyncio.wrap_future(writer.submit(_take, pk)):
                outcomes = await asyncio.gather(*(self._attempt(*each) for each in taken))
                done = [(delivery, outcome) for (delivery, _), outcome in zip(taken, outcomes, strict=True)]
                await asyncio.wrap_future(writer.submit(_record, done))
                if len(taken) < AT_ONCE or len(self._busy) == MOST_WEBHOOKS or not any(ok for ok, _ in outcomes):
                    break
        self._busy.remove(pk)

    async def _attempt(self, delivery: Delivery, refusal: str | None) -> Outcome:
        return (None, refusal) if refusal else await self._client.send(self._session, delivery.webhook, delivery)


@cache
def _with_due_events() -> database.CompiledQuery:
    due = Delivery.objects.filter(webhook=OuterRef("pk"), due_at__lte=Now())
    return database.CompiledQuery(Webhook.objects.filter(Exists(due)).values_list("pk", "user"))


def _take(pk: int) -> list[tuple[Delivery, str | None]]:
    """The webhook's next events, each with the reason why it may no longer be sent, if there is one."""
    now = database.now()
    if (webhook := Webhook.objects.select_related("user", "key").filter(pk=pk).first()) is None:
        return []
    due = Delivery.objects.filter(webhook=pk, due_at__lte=now).order_by("due_at")
    taken = list(due.select_for_update(skip_locked=True)[:AT_ONCE])
    Delivery.objects.filter(pk__in=[each.pk for each in taken]).update(due_at=now + UNDER_WAY)
    caller = Caller(webhook.user, webhook.key)
    silenced = _why_silenced(webhook)
    for each in taken:
        each.webhook, each.due_at = webhook, now + UNDER_WAY
    return [(each, silenced or _refusal(caller, webhook, each.type)) for each in taken]


def _why_silenced(webhook: Webhook) -> str | None:
    if not webhook.user.is_active or Identity.objects.refused().filter(user=webhook.user).exists():
        return "It was not sent, because the webhook's owner is disabled or suspended."
    if webhook.key_id and not ApiKey.objects.working().filter(pk=webhook.key_id).exists():
        return "It was not sent, because the key that made the webhook has expired or been revoked."
    return None


def _refusal(caller: Caller, webhook: Webhook, event: str) -> str | None:
    lacking = missing_permission(caller, webhook, event)
    return lacking and f"It was not sent, because the webhook's owner no longer has `{lacking}` for it."


def _record(done: list[tuple[Delivery, Outcome]]) -> None:
    now = database.now()
    for delivery, (is_delivered, outcome) in done:
        status, due_at = Delivery.Status.DELIVERED if is_delivered else Delivery.Status.FAILED, None
        if is_delivered is False and delivery.attempts + 1 < MOST_ATTEMPTS:
            seconds = min(2**delivery.attempts, LONGEST_WAIT_SECONDS) * random.uniform(1, 1.1)
            status, due_at = Delivery.Status.PENDING, now + timedelta(seconds=seconds)
        unchanged = Delivery.objects.filter(pk=delivery.pk, due_at=delivery.due_at)  # else it is being sent again
        unchanged.update(status=status, due_at=due_at, attempts=F("attempts") + 1, attempted_at=now, outcome=outcome)
