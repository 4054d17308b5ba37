"""Sends each commit of output to the web processes that serve its requests, and to no others.

A request's row names the web process that has its lease. Any other one that has a client for the request watches it.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from requests_app.core import notices
from requests_app.lifecycle.changes import Progress

GENERATION_SECONDS = 2.5 * notices.WATCH_SECONDS  # so that a watch outlasts one lost renewal


class Watchers:
    """The web processes that have asked an engine for each request. A watch that is not renewed is forgotten.

    One thread may add while another reads. A race between them loses at most a watch, until it is renewed.
    """

    def __init__(self) -> None:
        self._newer: dict[str, set[int]] = {}
        self._older: dict[str, set[int]] = {}
        self._newer_since = time.monotonic()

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
    batch: Sequence[Progress], lease_holders: Mapping[int, int | None], watchers: Watchers | None, now: datetime | None
) -> None:
    """`lease_holders` is by the request's primary key, and `now` is when the requests that are complete ended."""
    by_web: defaultdict[int, list[Progress]] = defaultdict(list)
    for progress in batch:
        request = progress.claim.request
        for web in {lease_holders[request.pk], *(watchers.of(request.public_id) if watchers else ())}:
            if web is not None:
                by_web[web].append(progress)
    for web, served in by_web.items():
        notices.send_on_commit(notices.group_of(web), _notice(served, now.isoformat() if now else None))


def _notice(batch: Sequence[Progress], finished_at: str | None) -> dict[str, Any]:
    runs: list[list[Any]] = []
    started, completed, to_read = [], [], []
    for progress in batch:
        request = progress.claim.request
        if progress.is_large:
            to_read.append(request.public_id)
            continue
        if any(output.position == 0 for output in progress.outputs):
            started.append([request.public_id, request.weights])
        runs += (
            [request.public_id, o.index, o.position, o.texts, o.marks if any(o.marks) else None, o.finish_reason]
            for o in progress.outputs
        )
        if progress.complete:
            counts = progress.prompt_tokens or request.prompt_tokens, progress.cached_tokens, progress.completion_tokens
            completed.append([request.public_id, *counts, progress.reasoning_tokens, *progress.guesses, finished_at])
    return {"type": "progress", "started": started, "runs": runs, "completed": completed, "ids": to_read}
