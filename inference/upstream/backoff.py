"""When to call again for a request that the upstream has refused, or has failed."""

import logging
import random
import time
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from inference.interface.fairness import Owner, Ranked

FIRST_SECONDS = 0.25  # the wait doubles with each refusal that names none
LONGEST_SECONDS = 8
LONGEST_RETRY_AFTER = 3600
PACE_SECONDS = 0.1  # between new calls, from a refusal until the upstream takes a call again
MAX_FAILURES = 4  # of one request, with no progress in between
FAILURE_SECONDS = 1
REMEMBERED_REQUESTS = 10_000

log = logging.getLogger(__name__)


class Relayed(Ranked, Protocol):
    """One choice, which an engine makes calls for."""

    key: str
    can_continue: bool  # whether a second call could go on from the output of the first

    @property
    def can_yield(self) -> bool:
        """Whether its call can be closed now, and made again later, with no harm to the output."""


R = TypeVar("R", bound=Relayed)


@dataclass
class Delay(Generic[R]):
    until: float = 0
    relays: list[R] = field(default_factory=list)


class Backoff(Generic[R]):
    """Holds the choices that wait out a delay. Only the refused request waits, as the refusal may be its own doing."""

    def __init__(self) -> None:
        self.delays: dict[str, Delay[R]] = {}  # by key
        self._next_seconds: dict[str, float] = {}  # by key, until one of its calls is taken
        self._failures: dict[str, int] = {}  # by request, since each attempt has another key
        self._paced_until = self._started_at = 0.0
        self._is_refusing = False

    def __len__(self) -> int:
        return sum(len(delay.relays) for delay in self.delays.values())

    def owners(self) -> list[Owner]:
        """The owner of each delayed request."""
        return [delay.relays[0].owner for delay in self.delays.values()]

    def delay(self, relays: list[R], seconds: float) -> None:
        """The choices must be of one request."""
        delay = self.delays.setdefault(relays[0].key, Delay())
        delay.until = max(delay.until, time.monotonic() + seconds)
        delay.relays += relays

    def take_due(self) -> list[R]:
        due = [key for key, delay in self.delays.items() if delay.until <= time.monotonic()]
        return [relay for key in due for relay in self.delays.pop(key).relays]

    def discard(self, key: str) -> None:
        self.delays.pop(key, None)
        self._next_seconds.pop(key, None)

    def refused(self, key: str, status: int | None, retry_after: float | None) -> float:
        """Notes that the upstream is overloaded, and returns how long the request must wait."""
        if not self._is_refusing and time.monotonic() > self._paced_until:
            log.warning("The upstream answered %s, so the requests that it refuses wait and try again", status)
        seconds = self._next_seconds.get(key, FIRST_SECONDS)
        if retry_after is not None:
            seconds = max(FIRST_SECONDS, min(retry_after, LONGEST_RETRY_AFTER))
        elif key not in self.delays:
            self._next_seconds[key] = min(2 * seconds, LONGEST_SECONDS)
        seconds += random.uniform(0, min(seconds / 4, 1))  # so that those refused together do not return together
        self._is_refusing, self._paced_until = True, max(self._paced_until, time.monotonic() + seconds + 1)
        return seconds

    def accepted(self, key: str) -> None:
        self._next_seconds.pop(key, None)
        self._is_refusing = False

    @property
    def is_refusing(self) -> bool:
        """Whether the upstream has refused a call, and taken none since."""
        return self._is_refusing

    def may_start(self) -> bool:
        now = time.monotonic()
        return not self._is_refusing or now > min(self._paced_until, self._started_at + PACE_SECONDS)

    def started(self) -> None:
        self._started_at = time.monotonic()

    def failed(self, key: str, has_progressed: bool) -> bool:
        """Counts a call that broke off while the upstream lived. Returns whether the request gets another attempt."""
        before = self._failures.pop(_request_of(key), 0)
        self._failures[_request_of(key)] = count = 1 if has_progressed else before + 1
        if len(self._failures) > REMEMBERED_REQUESTS:
            del self._failures[next(iter(self._failures))]
        return count < MAX_FAILURES

    def count_failures(self, key: str) -> int:
        return self._failures.get(_request_of(key), 0)


def _request_of(key: str) -> str:
    return key.partition("/")[0]
