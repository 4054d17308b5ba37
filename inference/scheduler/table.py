"""Keeps the running sequences in arrays from step to step, so that a step does no work in Python for each of them."""

from array import array
from bisect import bisect_left, insort
from collections import Counter
from itertools import count
from operator import attrgetter

import numpy as np
from numpy import ndarray

from inference.interface.fairness import SPARE, Owner, by_rank
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import COLUMNS, LAST_TOKEN, NO_PLACE, PLACE, START_NUMBER, USER

MOST_RECENT = 64  # the tokens of one sequence that the table can hold

_place_of = attrgetter("place")
_start_numbers = count(1)


def places_of(sequences: list[Sequence]) -> ndarray:
    return np.fromiter(map(_place_of, sequences), np.int64, len(sequences))


class SequenceTable:
    """Each array has a row for each place. A sequence keeps its place until it ends or is preempted."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []  # by rank
        self.places_held: Counter[Owner] = Counter()
        self.user_numbers: dict[Owner, int] = {}
        self.state = np.zeros((0, COLUMNS), np.int64)
        self.recent = np.zeros((0, MOST_RECENT), np.int64)  # tokens that their sequences have not collected
        self.recent_scores = np.zeros((0, MOST_RECENT, 0), np.float32)
        self._free_places: list[int] = []
        self._free_user_numbers: list[int] = []
        self._order: ndarray | None = None  # the places of `running`

    @property
    def first_spare(self) -> int:
        """Where spare work starts in `running`. It ranks after all else."""
        return bisect_left(self.running, (SPARE,), key=by_rank)

    def running_state(self) -> ndarray:
        """A copy of the state of each sequence in `running`."""
        if self._order is None:
            self._order = places_of(self.running)
        return self.state.take(self._order, axis=0)

    def add(self, sequence: Sequence) -> None:
        if not self._free_places or sequence.score_width > self.recent_scores.shape[2]:
            self._grow(sequence.score_width)
        owner, state, free_numbers = sequence.owner, sequence.state, self._free_user_numbers
        if owner not in self.user_numbers:
            self.user_numbers[owner] = free_numbers.pop() if free_numbers else len(self.user_numbers)
        self.places_held[owner] += 1
        state[PLACE] = sequence.place = self._free_places.pop()
        state[START_NUMBER], state[USER] = next(_start_numbers), self.user_numbers[owner]
        state[LAST_TOKEN] = sequence.tokens[-1]
        self.state[sequence.place] = state
        self._attach(sequence)
        insort(self.running, sequence, key=by_rank)
        self._order = None

    def remove(self, sequence: Sequence) -> None:
        """The sequence takes its state with it."""
        sequence.collect()
        sequence.state = memoryview(array("q", sequence.state.tobytes()))
        self._free_places.append(sequence.place)
        sequence.state[PLACE] = sequence.place = NO_PLACE
        self.places_held[sequence.owner] -= 1
        if not self.places_held[sequence.owner]:
            self.places_held.pop(sequence.owner)
            self._free_user_numbers.append(self.user_numbers.pop(sequence.owner))
        self.running.remove(sequence)
        self._order = None

    def _attach(self, sequence: Sequence) -> None:
        sequence.state, sequence.recent = self.state[sequence.place].data, self.recent[sequence.place].data
        if sequence.score_width:
            sequence.recent_scores = self.recent_scores[sequence.place, :, : sequence.score_width].data

    def _grow(self, score_width: int) -> None:
        """Makes room for one more sequence, which has scores of this width."""
        for sequence in self.running:
            sequence.collect()
        before = len(self.state)
        places = before if self._free_places else max(16, 2 * before)
        self._free_places += reversed(range(before, places))
        self.state = np.concatenate((self.state, np.zeros((places - before, COLUMNS), np.int64)))
        self.recent = np.zeros((places, MOST_RECENT), np.int64)
        self.recent_scores = np.zeros((places, MOST_RECENT, max(score_width, self.recent_scores.shape[2])), np.float32)
        for sequence in self.running:
            self._attach(sequence)
