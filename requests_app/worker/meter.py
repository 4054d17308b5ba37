"""What an engine measures about its own work, for /metrics and the dashboard."""

import time
from collections import Counter, deque
from typing import Any

from requests_app.core import database
from requests_app.lifecycle.changes import Progress
from requests_app.models import Process, Reading, Request

RATE_BEATS = 8  # tokens per second is an average over this many heartbeats
READING_SECONDS = 5
_MEASURED = ["tokens", "first_tokens", "first_token_seconds", "most_queued", "most_kv_share"]


class Meter:
    def __init__(self, engine: Process) -> None:
        # The worker appends to this, and each beat adds it up, so that no flush waits for that.
        self.commits: list[tuple[float, Progress]] = []  # each with its monotonic time
        self._engine = engine
        self._gap_histogram: Counter[str] = Counter(engine.token_gaps)  # a row may outlive a process
        self._tokens = 0
        self._samples: deque[tuple[float, int]] = deque(maxlen=RATE_BEATS)
        self._reading = Reading(engine=engine)
        self._read_at = 0.0
        self._clock_offset = time.time() - time.monotonic()  # the database's clock, less this process's monotonic one

    def beat(self, kv_share: float, gaps: Counter[str]) -> dict[str, Any]:
        """Returns fields for the engine's row. Every few seconds it also stores the current minute's reading."""
        self._gap_histogram.update(gaps)
        self._add_up()
        self._reading.most_kv_share = max(self._reading.most_kv_share, kv_share)
        self._samples.append((time.monotonic(), self._tokens))
        (then, tokens_then), (now, tokens_now) = self._samples[0], self._samples[-1]
        if now - self._read_at >= READING_SECONDS or self._now() // 60 != self._reading.minute:
            self._store_reading()
        rate = (tokens_now - tokens_then) / (now - then) if now > then else 0
        return {"tokens_per_second": rate, "token_gaps": dict(self._gap_histogram) or None}

    def _add_up(self) -> None:
        for at, progress in self.commits:
            self._tokens += progress.new_tokens
            self._reading.tokens += max(0, progress.new_tokens)
            if sum(len(output.tokens) for output in progress.outputs) == progress.pieces:  # the request's first
                created_at = progress.claim.request.created_at.timestamp()
                self._reading.first_tokens += 1
                self._reading.first_token_seconds += at + self._clock_offset - created_at
        self.commits = []

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def _store_reading(self) -> None:
        self._read_at = time.monotonic()
        self._clock_offset = database.now().timestamp() - self._read_at
        reading, minute = self._reading, int(self._now() // 60)
        reading.pk, reading.minute = None, reading.minute or minute
        reading.most_queued = max(reading.most_queued, Request.objects.queued().count())
        Reading.objects.bulk_create(
            [reading], update_conflicts=True, unique_fields=["minute", "engine"], update_fields=_MEASURED
        )
        if reading.minute != minute:
            self._reading = Reading(engine=self._engine, minute=minute)
