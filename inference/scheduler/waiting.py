import itertools
from bisect import insort
from collections.abc import Hashable, Iterator
from operator import attrgetter

from inference.scheduler.sequence import Sequence

by_rank = attrgetter("rank")


class WaitingQueue:
    """The sequences that wait to start, by rank. An owner has one in each turn; a newcomer joins the current turn."""

    def __init__(self) -> None:
        self._sequences: list[Sequence] = []
        self._arrivals = itertools.count()
        self._turn = 0  # the latest that has started
        self._newest: dict[Hashable, Sequence] = {}  # by owner, until it starts or leaves

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    @property
    def first(self) -> Sequence:
        return self._sequences[0]

    @property
    def first_priority(self) -> int | None:
        return self.first.priority if self else None

    @property
    def crowding(self) -> frozenset[Hashable]:
        owners = frozenset(sequence.owner for sequence in self)
        return owners if len(owners) < len(self) else frozenset()

    def join(self, sequence: Sequence) -> None:
        before = self._newest.get(sequence.owner)
        sequence.turn = max(self._turn, before.turn + 1) if before else self._turn
        sequence.arrival = next(self._arrivals)
        self._newest[sequence.owner] = sequence
        self.rejoin(sequence)

    def rejoin(self, sequence: Sequence) -> None:
        """In the place that it had."""
        insort(self._sequences, sequence, key=by_rank)

    def take_first(self) -> Sequence:
        sequence = self.first
        self._turn = max(self._turn, sequence.turn)
        self.leave(sequence)
        return sequence

    def leave(self, sequence: Sequence) -> None:
        if sequence in self._sequences:
            self._sequences.remove(sequence)
        if self._newest.get(sequence.owner) is sequence:
            del self._newest[sequence.owner]
