"""The queue through which users share anything that they must wait for: threads, memory, sockets, or an engine.

It is start-time fair queueing. Each owner has a *usage*, in whatever unit the caller charges, and the owner with the
least goes next. So one who sends a flood waits for it, and nobody else does.
"""

import itertools
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_tickets = itertools.count(1)


class FairQueue(Generic[T]):
    """Serves each owner's items in order, and owners with equal usage by their first items' age. The caller locks it.

    Adding, taking and charging cost a binary search among the owners, however many items wait.
    """

    def __init__(self, clock: float = 0) -> None:
        self._items: dict[Hashable, deque[tuple[int, T]]] = {}  # with their tickets, in that order, and never empty
        self._order: list[
            tuple[float, int, Hashable]
        ] = []  # the usage and first ticket of each owner who waits, sorted
        self._usage: dict[Hashable, float] = {}
        self.clock = clock  # the highest usage at which an owner has been served
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return (item for items in self._items.values() for _, item in items)

    def counts(self) -> dict[Any, int]:
        """How many items each owner has waiting."""
        return {owner: len(items) for owner, items in self._items.items()}

    def firsts(self) -> Iterator[T]:
        """Each owner's first item, in the order of service."""
        return (self._items[owner][0][1] for _, _, owner in self._order)

    def first_of(self, owner: Hashable) -> T | None:
        return items[0][1] if (items := self._items.get(owner)) else None

    def push(self, owner: Hashable, item: T, ticket: int | None = None) -> int:
        """Returns the item's ticket. Pushed again with that ticket, it goes before its owner's newer items."""
        entry = ticket or next(_tickets), item
        if not (items := self._items.get(owner)):
            self._items[owner] = deque([entry])
            self._usage[owner] = max(self._usage.get(owner, 0), self.clock)  # nobody saves up by being idle
            self._enter(owner)
        elif ticket is None:
            items.append(entry)
        else:
            self._leave(owner)
            items.insert(bisect_left(items, (ticket,)), entry)
            self._enter(owner)
        self._length += 1
        return entry[0]

    def pop(self, may_start: Callable[[Any], bool] | None = None) -> tuple[Any, T] | None:
        """Takes the next item of the owners who `may_start`. The caller then charges its owner."""
        for _, ticket, owner in self._order:
            if may_start is None or may_start(owner):
                item = self._items[owner][0][1]
                self.serve(owner)
                self.remove(owner, ticket)
                return owner, item
        return None

    def serve(self, owner: Hashable) -> None:
        """Notes that this owner is being served, so that newcomers start level with them. `pop` calls it."""
        self.clock = max(self.clock, self._usage[owner])

    def charge(self, owner: Hashable, cost: float) -> None:
        if is_waiting := owner in self._items:
            self._leave(owner)
        self._usage[owner] = self._usage.get(owner, self.clock) + cost
        if is_waiting:
            self._enter(owner)

    def remove(self, owner: Hashable, ticket: int) -> None:
        """Withdraws an item, if it is still waiting."""
        if not (items := self._items.get(owner)):
            return
        at = 0 if items[0][0] == ticket else bisect_left(items, (ticket,))
        if at == len(items) or items[at][0] != ticket:
            return
        self._leave(owner)
        del items[at]
        self._length -= 1
        if items:
            self._enter(owner)
        else:
            del self._items[owner]

    def _enter(self, owner: Hashable) -> None:
        insort(self._order, (self._usage[owner], self._items[owner][0][0], owner))

    def _leave(self, owner: Hashable) -> None:
        del self._order[bisect_left(self._order, (self._usage[owner], self._items[owner][0][0]))]
