"""Leaves a `rejected` row for a call that is refused after authentication."""

import asyncio
import json
import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from requests_app.admission.requests import RequestContext, end_user_in, is_stored
from requests_app.auth.callers import Caller
from requests_app.core import json_text, limits, threads
from requests_app.core.errors import ApiError, first_line
from requests_app.core.writer import writer
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import Refusal

MOST_END_USERS = 20  # of one refused list that get a record. Nothing is stored of the others' items.

_ITEM = re.compile(r"\[([0-9]+)\]")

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
        first, *others = await threads.encoding.run(_describe_each, context, error)
        refusals = [first, *(each for each in others if cap.allows(context.caller.user.pk))]
        await asyncio.shield(asyncio.wrap_future(writer.submit(_write, context.caller, refusals)))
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
    bodies = context.body[: limits.PROMPTS_PER_CALL] if isinstance(context.body, list) else [context.body]
    columns["blank_after"] = None if all(map(is_stored, bodies)) else 0
    columns["conversation"] = context.conversation
    line = {"batch_id": context.batch, "custom_id": context.custom_id}
    return Refusal(error, _truncated(context.body), columns | line)


def _describe_each(context: RequestContext, error: ApiError) -> list[Refusal]:
    """A list gets a record for each of its end users, so that each can be erased whole and alone.

    The item at fault comes first. Only its record has the error's message, which may quote it.
    """
    if not isinstance(context.body, list) or context.fixed_end_user:
        return [describe(context, error)]
    at_fault = int(found[1]) if (found := _ITEM.match(error.param or "")) else 0
    items: dict[str | None, list[Any]] = {end_user_in(item): [] for item in context.body[at_fault : at_fault + 1]}
    for item in context.body[: max(at_fault + 1, limits.PROMPTS_PER_CALL + 1)]:
        items.setdefault(end_user_in(item), []).append(item)
    if items.keys() <= {context.end_user} and len(context.body) <= limits.PROMPTS_PER_CALL:
        return [describe(context, error)]
    refusals, public_id = [], context.public_id
    for own in islice(items.values(), MOST_END_USERS):
        named = replace(context, label=context.label if own[0] is context.body[0] else None)
        refusals.append(describe(replace(named.with_body(own[0], public_id, context.endpoint), body=own), error))
        error = ApiError(error.code, f"Its list was refused, as {context.public_id} records.")
        public_id = public_id[:-24] + secrets.token_hex(12)
    return refusals


def _write(caller: Caller, refusals: list[Refusal]) -> None:
    for each in refusals:
        transitions.reject(caller, each.error, each.sent, **each.columns)


def _truncated(body: Any) -> Any:
    text = json_text.start(body, limits.REJECTED_INPUT_LENGTH + 1, json.JSONEncoder())
    if body is not None and len(text) <= limits.REJECTED_INPUT_LENGTH:
        return body
    return {"truncated": "" if body is None else text[: limits.REJECTED_INPUT_LENGTH]}
