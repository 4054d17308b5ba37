"""Finds which model answers a request that has fallbacks. That is certain only once it has output, or has ended."""

from requests_app.core import threads
from requests_app.models import Request
from requests_app.streaming.subscription import Subscription


async def learn_model(
    request: Request, subscription: Subscription, until: float | None = None, always: bool = False
) -> bool:
    """Brings `request` up to date. Returns False if the event loop's time `until` came first.

    With `always`, it waits even for a request that has no fallbacks.
    """
    while (always or request.fallbacks) and not (subscription.has_updates or subscription.has_ended):
        await subscription.wait(until)
        if until is not None and not (subscription.has_updates or subscription.has_ended):
            return False
    if request.fallbacks:
        columns = "model", "weights", "prompt_tokens"
        for row in await threads.streaming.run(tuple, Request.objects.filter(pk=request.pk).values(*columns)):
            vars(request).update(row, fallbacks=None)
    return True
