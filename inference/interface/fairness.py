"""The fair queueing policy, which orders both the requests in the database and the choices inside an engine.

1. A lower priority number goes first.
2. Within a priority, users take turns: each has one entry in each turn, and a newcomer joins the turn being served.
3. An engine claims only what it can start. But while one user has several choices waiting in it, it also claims a
   request from each of a few other users, so that one request with thousands of choices cannot take every free place.
"""

import itertools
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

MAX_WAITING_OWNERS = 8  # the "few" of rule 3

by_rank = attrgetter("rank")


def next_turn(being_served: int, owners_last: int | None) -> int:
    """The turn of a new entry. `owners_last` is the turn of its owner's newest waiting entry, if there is one."""
    return being_served if owners_last is None else max(being_served, owners_last + 1)


@dataclass(frozen=True, slots=True)
class Capacity:
    """What an engine could start in the step after the coming one."""

    sequences: int
    step_tokens: int
    cache_tokens: int
    idle: bool
    first_waiting: int | None = None  # the priority of the choice that is next to start, if any has to wait
    waiting_owners: frozenset[int | None] = frozenset()  # empty unless one of them has several choices waiting

    def admits(self, priority: int, tokens: int, owner: int | None = None) -> bool:
        """Whether to claim a request whose first choice has this many tokens."""
        if self.idle or (self.first_waiting is not None and priority < self.first_waiting):
            return True
        is_newcomer = 0 < len(self.waiting_owners) < MAX_WAITING_OWNERS and owner not in self.waiting_owners
        if is_newcomer and priority == self.first_waiting:
            return True
        return self.sequences > 0 and self.step_tokens > 0 and tokens <= self.cache_tokens

    def after(self, priority: int, sequences: int, tokens: int, owner: int | None) -> "Capacity":
        """What is left once such a request has been claimed."""
        first = None if self.first_waiting is None else min(self.first_waiting, priority)
        left = self.sequences - sequences, self.step_tokens - tokens, self.cache_tokens - tokens
        return Capacity(*left, False, first, self.waiting_owners and self.waiting_owners | {owner})


class Ranked(Protocol):
    owner: int | None
    rank: tuple[int, int, int]  # priority, turn and order of arrival. The lowest starts first


T = TypeVar("T", bound=Ranked)


class FairQueue(Generic[T]):
    """The choices that wait to start in an engine, by rank."""

    def __init__(self) -> None:
        self.entries: list[T] = []
        self._arrivals = itertools.count()
        self._being_served = 0
        self._newest: dict[int | None, T] = {}  # each owner's newest entry, for as long as it waits

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[T]:
        return iter(self.entries)

    def add(self, entry: T, priority: int) -> None:
        newest = self._newest.get(entry.owner)
        entry.rank = priority, next_turn(self._being_served, newest.rank[1] if newest else None), next(self._arrivals)
        self._newest[entry.owner] = entry
        self.put_back(entry)

    def put_back(self, entry: T) -> None:
        """The entry keeps the rank that it had."""
        insort(self.entries, entry, key=by_rank)

    def pop(self) -> T:
        entry = self.entries[0]
        self._being_served = max(self._being_served, entry.rank[1])
        self.discard(entry)
        return entry

    def discard(self, entry: T) -> None:
        if entry in self.entries:
            self.entries.remove(entry)
        if self._newest.get(entry.owner) is entry:
            del self._newest[entry.owner]

    def capacity(self, sequences: int, step_tokens: int, cache_tokens: int, idle: bool) -> Capacity:
        """Adds what is waiting here to an engine's own figures."""
        owners = frozenset(entry.owner for entry in self.entries)
        first = self.entries[0].rank[0] if self.entries else None
        has_backlog = len(owners) < len(self.entries)
        return Capacity(sequences, step_tokens, cache_tokens, idle, first, owners if has_backlog else frozenset())
