"""Leaves a `rejected` row for a call that is refused after authentication."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from requests_app.admission.requests import RequestContext
from requests_app.core import json_text, limits, threads
from requests_app.core.errors import ApiError, first_line
from requests_app.core.writer import writer
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import Refusal

log = logging.getLogger(__name__)


class HourlyCap:
    """Counts each user's refusals in the current hour, so that a flood of bad calls cannot fill the database."""

    def __init__(self, most: int, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._most = most
        self._hour = 0
        self._counts: Counter[int] = Counter()

    def allows(self, user: int) -> bool:
        if (hour := int(self._clock() // 3600)) != self._hour:
            self._hour, self._counts = hour, Counter()
        self._counts[user] += 1
        return self._counts[user] <= self._most


cap = HourlyCap(limits.REJECTIONS_PER_HOUR)


async def record(context: RequestContext, error: ApiError) -> None:
    """Write the row, and give its id to the error. If the write fails, the caller still gets the error."""
    if not cap.allows(context.caller.user.pk):
        return
    try:
        # The admission pool would make this wait for the user's other calls, which may take seconds each.
        refusal = await threads.encoding.run(describe, context, error)
        write = writer.submit(partial(transitions.reject, context.caller, error, refusal.sent, **refusal.columns))
        await asyncio.shield(asyncio.wrap_future(write))
        error.request_id = context.public_id
    except Exception as failure:
        log.error("Could not record a rejected call: %s", first_line(failure))


def describe(context: RequestContext, error: ApiError) -> Refusal:
    columns = {
        name: getattr(context, name) for name in ("public_id", "endpoint", "transport", "background", "traceparent")
    }
    # These may be too long, as the body has not passed validation.
    for name in ("label", "session", "end_user", "model"):
        columns[name] = (getattr(context, name) or "")[: limits.NAME_LENGTH] or None
    line = {"batch_id": context.batch, "custom_id": context.custom_id}
    return Refusal(error, _truncated(context.body), columns | line)


def _truncated(body: Any) -> Any:
    text = json_text.start(body, limits.REJECTED_INPUT_LENGTH + 1, json.JSONEncoder())
    if body is not None and len(text) <= limits.REJECTED_INPUT_LENGTH:
        return body
    return {"truncated": "" if body is None else text[: limits.REJECTED_INPUT_LENGTH]}
