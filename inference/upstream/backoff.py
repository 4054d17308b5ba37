"""When to call again for a request that the upstream has refused, or has failed."""

import logging
import random
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from inference.interface.fairness import Owner, Ranked

FIRST_SECONDS = 0.25  # the wait doubles with each refusal that names none
LONGEST_SECONDS = 8
PACE_SECONDS = 0.1  # between new calls, from a refusal until the upstream takes a call again
MAX_FAILURES = 4  # of one request, with no progress in between
FAILURE_SECONDS = 1
REMEMBERED_REQUESTS = 100_000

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


@dataclass
class Setbacks:
    """What has befallen one request since its last output, in all of its attempts on this engine."""

    since: float = field(default_factory=time.monotonic)
    next_seconds: float = 0
    failures: int = 0


class Backoff(Generic[R]):
    """Holds the choices that wait out a delay. Only the refused request waits, as the refusal may be its own doing."""

    def __init__(self) -> None:
        self.delays: dict[str, Delay[R]] = {}  # by key
        self._setbacks: OrderedDict[str, Setbacks] = OrderedDict()  # by request, since each attempt has another key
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

    def take(self, key: str) -> list[R]:
        return self.delays.pop(key, Delay()).relays

    def refused(self, key: str, status: int | None, retry_after: float | None) -> float:
        """Notes that the upstream is overloaded, and returns how long the request must wait."""
        if not self._is_refusing and time.monotonic() > self._paced_until:
            log.warning("The upstream answered %s, so the requests that it refuses wait and try again", status)
        setbacks = self._setbacks_of(key)
        seconds = max(FIRST_SECONDS, setbacks.next_seconds if retry_after is None else retry_after)
        if retry_after is None and key not in self.delays:
            setbacks.next_seconds = min(2 * seconds, LONGEST_SECONDS)
        seconds += random.uniform(0, min(seconds / 4, 1))  # so that those refused together do not return together
        self._is_refusing, self._paced_until = True, max(self._paced_until, time.monotonic() + seconds + 1)
        return seconds

    def waited(self, key: str) -> float:
        """The seconds since the request's first setback."""
        return time.monotonic() - self._setbacks_of(key).since

    def accepted(self, key: str) -> None:
        self._setbacks.pop(_request_of(key), None)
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

    def failed(self, key: str) -> bool:
        """Counts a call that broke off while the upstream lived. Returns whether the request gets another attempt."""
        self._setbacks_of(key).failures += 1
        return self.count_failures(key) < MAX_FAILURES

    def count_failures(self, key: str) -> int:
        setbacks = self._setbacks.get(_request_of(key))
        return setbacks.failures if setbacks else 0

    def _setbacks_of(self, key: str) -> Setbacks:
        if len(self._setbacks) > REMEMBERED_REQUESTS:
            self._setbacks.popitem(last=False)
        return self._setbacks.setdefault(_request_of(key), Setbacks())


def _request_of(key: str) -> str:
    return key.rsplit("/", 1)[0]
