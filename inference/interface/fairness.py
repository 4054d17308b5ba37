"""The fair queueing policy, which orders both the requests in the database and the choices inside an engine.

1. A lower priority number goes first.
2. Within a priority, each user has one entry in each round, and a newcomer joins the round that is being served.
   Inside an engine, the user with the fewest running choices goes before the others.
3. An engine claims what it has room to start. Without room, it still claims a few requests of a user for whom other
   users would have to yield, and any request that outranks all that waits in it.
4. Spare work is claimed apart from all that, for the slots that are left.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from inference.interface.fair_queue import FairQueue

# The bounds of rule 3, which keep a flood in the database and out of an engine's memory.
MAX_WAITING_OWNERS = 8  # users who have nothing running
MAX_WAITING_CHOICES = 4  # of one user, at one priority
MAX_WAITING_PRIORITIES = 4  # of one user
MAX_WAITING_SPARE = 16

SPARE = 2**31  # the priority of work that may use only what other requests leave. No caller can ask for it

Owner = int | None

by_rank = attrgetter("rank")


def next_round(being_served: int, owners_last: int | None) -> int:
    """The round of a new entry. `owners_last` is the round of its owner's newest waiting entry, if there is one."""
    return being_served if owners_last is None else max(being_served, owners_last + 1)


def must_yield(held: int, other_would_hold: int) -> bool:
    """Whether a user gives up slots or blocks to another. The margin keeps near equals from trading them for ever."""
    return held > other_would_hold + other_would_hold // 8


@dataclass(frozen=True, slots=True)
class Load:
    """One user's choices in an engine."""

    running: int = 0
    waiting: Mapping[int, int] = field(default_factory=dict)  # how many, by priority

    @property
    def total(self) -> int:
        return self.running + sum(self.waiting.values())


@dataclass(frozen=True)
class Capacity:
    """What an engine could start in the step after the coming one, and who is using it."""

    sequences: int
    step_tokens: int
    cache_tokens: int
    idle: bool
    users: Mapping[Owner, Load] = field(default_factory=dict)
    last_running: float = math.inf  # the highest priority number that runs. No slot is yielded to a higher one
    spare: int = 0  # how many choices of spare work it would take

    def admits(self, priority: int, tokens: int, owner: Owner = None) -> bool:
        """Whether to claim a request whose first choice has this many tokens."""
        return self.idle or (self._has_room and tokens <= self.cache_tokens) or priority < self._refused_from(owner)

    def after(self, priority: int, sequences: int, tokens: int, owner: Owner) -> "Capacity":
        """What is left once such a request has been claimed."""
        if priority == SPARE:
            return replace(self, spare=self.spare - sequences)
        load = self.users.get(owner, Load())
        load = replace(load, waiting={**load.waiting, priority: load.waiting.get(priority, 0) + sequences})
        left = self.sequences - sequences, self.step_tokens - tokens, self.cache_tokens - tokens
        return Capacity(*left, False, {**self.users, owner: load}, self.last_running, self.spare - sequences)

    @property
    def is_closed(self) -> bool:
        """Whether it admits no request at all."""
        return not (self._has_room or self.first_waiting is not None or self._is_shared_with(Load()))

    @cached_property
    def refused(self) -> dict[Owner, float]:
        """For users of the engine, the priority number from which no request of theirs is admitted."""
        return {} if self._has_room else {owner: self._refused_from(owner) for owner in self.users}

    @cached_property
    def first_waiting(self) -> int | None:
        """The priority of the choice that is next to start, if any has to wait."""
        return min((priority for load in self.users.values() for priority in load.waiting), default=None)

    @property
    def _has_room(self) -> bool:
        return self.idle or (self.sequences > 0 and self.step_tokens > 0)

    @cached_property
    def _most_choices(self) -> int:
        return max((load.total for load in self.users.values()), default=0)

    def _refused_from(self, owner: Owner) -> float:
        """Without room, only a user's requests with a lower priority number than this are admitted."""
        own, first = self.users.get(owner, Load()), self.first_waiting
        if len(own.waiting) >= MAX_WAITING_PRIORITIES:
            return -math.inf
        if first is None:
            unless_outranked = math.inf if self.sequences > 0 else self.last_running + 1
            return unless_outranked if self._is_shared_with(own) else -math.inf
        may_wait = own.waiting.get(first, 0) < MAX_WAITING_CHOICES and self._is_shared_with(own)
        return first + 1 if may_wait else first

    def _is_shared_with(self, own: Load) -> bool:
        """Whether other users would yield some of their steps, cache or slots to a user with this load."""
        if not own.total and sum(not load.running for load in self.users.values()) >= MAX_WAITING_OWNERS:
            return False
        has_others = len(self.users) > bool(own.total)
        return has_others and (self.sequences > 0 or must_yield(self._most_choices, own.total + 1))


class Ranked(Protocol):
    owner: Owner
    rank: tuple[int, int, int]  # its priority, the round in which it first started, and its ticket in the queue


T = TypeVar("T", bound=Ranked)


class WaitingQueue(Generic[T]):
    """The choices that wait to start in an engine: a FairQueue for each priority, where a start costs its owner 1."""

    def __init__(self) -> None:
        self._queues: dict[int, FairQueue[T]] = {}  # by priority, and never empty
        self._round = 1  # the latest in which an entry has started. An entry's is 0 until it starts

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[T]:
        return (entry for queue in self._queues.values() for entry in queue)

    def count(self, priority: int) -> int:
        return len(self._queues.get(priority, ()))

    def add(self, entry: T, priority: int) -> None:
        entry.rank = priority, 0, self._queue_of(priority).push(entry.owner, entry)

    def put_back(self, entry: T) -> None:
        """Undoes `take`. The entry keeps its rank, and its owner is not charged twice for it."""
        priority, _, ticket = entry.rank
        queue = self._queue_of(priority)
        queue.charge(entry.owner, -1)
        queue.push(entry.owner, entry, ticket)

    def firsts(self, running: Iterable[Owner] = ()) -> list[T]:
        """Each user's first entry at the lowest priority number that waits, in the order in which they should start.

        `running` has the owner of each running choice, or is a Counter of them.
        """
        if not self._queues:
            return []
        counts = Counter(running)
        return sorted(self._queues[min(self._queues)].firsts(), key=lambda entry: counts[entry.owner])

    def first_of(self, owner: Owner) -> T | None:
        """The user's first entry, unless a lower priority number waits."""
        return self._queues[min(self._queues)].first_of(owner) if self._queues else None

    def take(self, entry: T) -> None:
        """Removes an entry that starts."""
        self.charge(entry, 1)
        priority, first_round, ticket = entry.rank
        entry.rank = priority, first_round or self._round, ticket
        self.discard(entry)

    def charge(self, entry: T, cost: int) -> None:
        """Notes that a waiting entry has been served at this cost. It stays in the queue."""
        queue = self._queues[entry.rank[0]]
        queue.serve(entry.owner)
        queue.charge(entry.owner, cost)
        self._round = max(self._round, int(queue.clock))

    def discard(self, entry: T) -> None:
        priority, _, ticket = entry.rank
        if queue := self._queues.get(priority):
            queue.remove(entry.owner, ticket)
            if not queue:
                del self._queues[priority]

    def capacity(
        self, sequences: int, step_tokens: int, cache_tokens: int, idle: bool, running: Iterable[Owner] = ()
    ) -> Capacity:
        """Adds who is waiting here, and who is running, to an engine's own figures.

        It keeps a quarter of the slots from spare work, which suits an engine that cannot preempt.
        """
        counts = Counter(running)
        spare = min(sequences - (sequences + counts.total() + len(self)) // 4, MAX_WAITING_SPARE - len(self))
        waiting: dict[Owner, dict[int, int]] = {}
        for priority, queue in self._queues.items():
            for owner, count in queue.counts().items():
                waiting.setdefault(owner, {})[priority] = count
        users = {owner: _only_running(count) for owner, count in counts.items()}
        users |= {owner: Load(counts[owner], by_priority) for owner, by_priority in waiting.items()}
        return Capacity(sequences, step_tokens, cache_tokens, idle, users, spare=spare)

    def _queue_of(self, priority: int) -> FairQueue[T]:
        if priority not in self._queues:
            self._queues[priority] = FairQueue(self._round)
        return self._queues[priority]


_only_running = cache(Load)  # an engine reports its capacity after every step, and most users have nothing waiting
