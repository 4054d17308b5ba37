"""Leaves a `rejected` row for a call that is refused after authentication."""

import json
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from requests_app.admission.context import RequestContext
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.core.outages import first_line
from requests_app.core.writer import writer
from requests_app.lifecycle import transitions

log = logging.getLogger(__name__)


class HourlyCap:
    def __init__(self, most: int, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._most = most
        self._hour = 0
        self._counts: Counter[int] = Counter()
        self._lock = threading.Lock()

    def allows(self, user: int) -> bool:
        with self._lock:
            if (hour := int(self._clock() // 3600)) != self._hour:
                self._hour, self._counts = hour, Counter()
            self._counts[user] += 1
            return self._counts[user] <= self._most


cap = HourlyCap(limits.REJECTIONS_PER_HOUR)


def record(door: RequestContext, body: Any, error: ApiError) -> None:
    """At best effort. The error gets the row's id."""
    if cap.allows(door.caller.user.pk):
        try:
            error.request_id = _write(door, body, error)
        except Exception as failure:
            log.error("Could not record a rejected call: %s", first_line(failure))


def _write(door: RequestContext, body: Any, error: ApiError) -> str:
    first = body[0] if isinstance(body, list) and body else body
    named = first if isinstance(first, dict) else {}
    reject = partial(
        transitions.reject,
        door.caller,
        error,
        _cut_short(body),
        public_id=door.new_id(named),
        endpoint=door.endpoint_for(named),
        transport=door.transport_for(named),
        background=door.background,
        label=_name(named.get("request_id")) or _name(door.label),
        end_user=door.end_user(_name(named.get("user"))),
        model=_name(named.get("model")),
    )
    return writer.submit(reject).result().public_id


def _name(value: Any) -> str | None:
    return value[: limits.NAME_LENGTH] or None if isinstance(value, str) else None


def _cut_short(body: Any) -> Any:
    text = json.dumps(body)
    if body is not None and len(text) <= limits.REJECTED_INPUT_LENGTH:
        return body
    return {"truncated": "" if body is None else text[: limits.REJECTED_INPUT_LENGTH]}
