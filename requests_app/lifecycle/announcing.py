"""Sends each commit of output to the web processes that serve its requests, and to no others.

A request's row names the web process that has its lease. Any other one that has a client for the request watches it.

Only engines know the watches, and any process can abort, so the ids of aborted and failed requests go to every web
process. The console needs no notices, as it reads the database.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from requests_app.core import database, notices
from requests_app.lifecycle.changes import Progress

GENERATION_SECONDS = 2.5 * notices.WATCH_SECONDS  # so that a watch outlasts one lost renewal
MOST_NOTICES = 7  # with the output of one commit. By default, Linux queues ten for a socket
REQUEST_BYTES, RUN_BYTES = 250, 60  # at least what a notice takes for each, besides the texts


class Watchers:
    """The web processes that have asked an engine for each request. A watch that is not renewed is forgotten.

    One thread may add while another reads. A race between them loses at most a watch, until it is renewed.
    """

    def __init__(self) -> None:
        self._newer: dict[str, set[int]] = {}
        self._older: dict[str, set[int]] = {}
        self._newer_since = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._newer or self._older)

    def add(self, web: int, public_ids: Iterable[str]) -> None:
        self._expire()
        for public_id in public_ids:
            self._newer.setdefault(public_id, set()).add(web)

    def of(self, public_id: str) -> set[int]:
        self._expire()
        return {*self._newer.get(public_id, ()), *self._older.get(public_id, ())}

    def _expire(self) -> None:
        if (now := time.monotonic()) - self._newer_since > GENERATION_SECONDS:
            self._older, self._newer, self._newer_since = self._newer, {}, now


def announce(
    batch: Sequence[tuple[Progress, int | None]], sizes: Mapping[int, int], watchers: Watchers | None, now: datetime
) -> None:
    """Each progress comes with the web process that has its lease. `sizes` has the bytes of each choice's chunk."""
    by_web: defaultdict[int | None, list[Progress]] = defaultdict(list)
    watchers = watchers or None
    for progress, lease_holder in batch:
        by_web[lease_holder].append(progress)
        for watcher in watchers.of(progress.claim.request.public_id) - {lease_holder} if watchers else ():
            by_web[watcher].append(progress)
    for web, served in by_web.items():
        for notice in _notices(served, sizes, now.isoformat()) if web else ():
            notices.send_on_commit(notices.group_of(web or 0), notice)


def _notices(batch: Sequence[Progress], sizes: Mapping[int, int], now: str) -> list[dict[str, Any]]:
    """The output that does not fit in a few notices is left out, and its request is named as one to read."""
    found: list[dict[str, Any]] = []
    room, to_read = 0, []
    for progress in batch:
        request, size = progress.claim.request, REQUEST_BYTES
        for output in progress.outputs:
            size += RUN_BYTES + sizes[progress.claim.choice_pks[output.index]]
        if progress.is_large or size > notices.NOTICE_BYTES or (size > room and len(found) == MOST_NOTICES):
            to_read.append(request.public_id)
            continue
        if size > room:
            found.append(_notice())
            room = notices.NOTICE_BYTES
        room -= size
        _add(found[-1], progress, now)
    return found + [_notice(some) for some in database.in_batches(to_read)]


def _notice(to_read: Sequence[str] = ()) -> dict[str, Any]:
    return {"type": "progress", "started": [], "runs": [], "completed": [], "ids": list(to_read)}


def _add(notice: dict[str, Any], progress: Progress, now: str) -> None:
    request, has_started = progress.claim.request, False
    for o in progress.outputs:
        has_started |= not o.position
        marks = o.marks if any(o.marks) else None
        notice["runs"].append([request.public_id, o.index, o.position, o.texts, marks, o.finish_reason])
    if has_started:
        notice["started"].append([request.public_id, request.weights])
    if progress.complete:
        counts = progress.prompt_tokens or request.prompt_tokens, progress.cached_tokens, progress.completion_tokens
        notice["completed"].append([request.public_id, *counts, progress.reasoning_tokens, *progress.drafts, now])
