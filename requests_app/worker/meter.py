"""What an engine measures about its own work, for /metrics and the dashboard."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from requests_app.core import database
from requests_app.lifecycle.changes import Progress
from requests_app.models import Process, Reading, Request
from requests_app.reporting.histograms import observation

RATE_BEATS = 8  # tokens per second is an average over this many heartbeats
READING_SECONDS = 5
_MEASURED = ["tokens", "first_tokens", "first_token_seconds", "most_queued", "most_kv_share"]


class Meter:
    def __init__(self, engine: Process) -> None:
        self._engine = engine
        self._gaps: Counter[str] = Counter()
        self._tokens = 0
        self._marks: deque[tuple[float, int]] = deque(maxlen=RATE_BEATS)
        self._reading = Reading(engine=engine)
        self._read_at = 0.0
        self._clock_offset = 0.0  # the shared clock, less this process's monotonic one

    def note_gap(self, seconds: float) -> None:
        self._gaps.update(observation(seconds))

    def note_commit(self, batch: Sequence[Progress]) -> None:
        for progress in batch:
            self._tokens += progress.new_tokens
            self._reading.tokens += max(0, progress.new_tokens)
            if sum(len(run.ids) for run in progress.runs) == progress.pieces:
                self._reading.first_tokens += 1
                self._reading.first_token_seconds += self._now() - progress.request.created_at.timestamp()

    def beat(self, kv_share: float) -> dict[str, Any]:
        """Returns fields for the engine's row. Now and then it also stores the minute's reading."""
        self._reading.most_kv_share = max(self._reading.most_kv_share, kv_share)
        self._marks.append((time.monotonic(), self._tokens))
        (then, tokens_then), (now, tokens_now) = self._marks[0], self._marks[-1]
        if now - self._read_at >= READING_SECONDS or self._now() // 60 != self._reading.minute:
            self._store_reading()
        rate = (tokens_now - tokens_then) / (now - then) if now > then else 0
        return {"tokens_per_second": rate, "token_gaps": dict(self._gaps) or None}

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
