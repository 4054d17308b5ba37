"""A queue in which users share time, so that one who sends a flood waits for it, and nobody else does."""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")

Owner = int | str  # a user's primary key, or one of the two names below
PROCESS = "process"  # the process's own background work
ANONYMOUS = "anonymous"  # every client that has not been identified

# Whom the work that the current task or thread starts is charged to.
owner: ContextVar[Owner] = ContextVar("owner", default=PROCESS)


class FairQueue(Generic[T]):
    """Serves the owner whose jobs have taken the least time, and each owner's jobs in order. The caller locks it."""

    def __init__(self) -> None:
        self._waiting: dict[Owner, deque[T]] = {}
        self._seconds: dict[Owner, float] = {}
        self._clock = 0.0  # the seconds of the owner who is being served

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def push(self, whose: Owner, job: T) -> None:
        if whose not in self._waiting:  # Nobody saves up time by being idle.
            self._seconds[whose] = max(self._seconds.get(whose, 0), self._clock)
        self._waiting.setdefault(whose, deque()).append(job)

    def pop(self, may_start: Callable[[Owner], bool] = lambda _: True) -> tuple[Owner, T] | None:
        whose = min(filter(may_start, self._waiting), key=self._seconds.__getitem__, default=None)
        if whose is None:
            return None
        self._clock = max(self._clock, self._seconds[whose])
        job = self._waiting[whose].popleft()
        if not self._waiting[whose]:
            del self._waiting[whose]
        return whose, job

    def charge(self, whose: Owner, seconds: float) -> None:
        self._seconds[whose] += seconds
