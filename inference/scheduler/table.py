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
from inference.scheduler.state import COLUMNS, LAST_TOKEN, NO_SLOT, SLOT, START_NUMBER, USER

MOST_RECENT = 64  # the tokens of one sequence that the table can hold

_slot_of = attrgetter("slot")
_start_numbers = count(1)


def slots_of(sequences: list[Sequence]) -> ndarray:
    return np.fromiter(map(_slot_of, sequences), np.int64, len(sequences))


class SequenceTable:
    """Each array has a row for each slot. A sequence keeps its slot until it ends or is preempted."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []  # by rank
        self.slots_held: Counter[Owner] = Counter()
        self.user_numbers: dict[Owner, int] = {}
        self.state = np.zeros((0, COLUMNS), np.int64)
        self.recent = np.zeros((0, MOST_RECENT), np.int64)  # tokens that their sequences have not collected
        self.recent_scores = np.zeros((0, MOST_RECENT, 0), np.float32)
        self._free_slots: list[int] = []
        self._free_user_numbers: list[int] = []
        self._order: ndarray | None = None  # the slots of `running`

    @property
    def first_spare(self) -> int:
        """Where spare work starts in `running`. It ranks after all else."""
        return bisect_left(self.running, (SPARE,), key=by_rank)

    def running_state(self) -> ndarray:
        """A copy of the state of each sequence in `running`."""
        if self._order is None:
            self._order = slots_of(self.running)
        return self.state.take(self._order, axis=0)

    def add(self, sequence: Sequence) -> None:
        if not self._free_slots or sequence.score_width > self.recent_scores.shape[2]:
            self._grow(sequence.score_width)
        owner, state, free_numbers = sequence.owner, sequence.state, self._free_user_numbers
        if owner not in self.user_numbers:
            self.user_numbers[owner] = free_numbers.pop() if free_numbers else len(self.user_numbers)
        self.slots_held[owner] += 1
        state[SLOT] = sequence.slot = self._free_slots.pop()
        state[START_NUMBER], state[USER] = next(_start_numbers), self.user_numbers[owner]
        state[LAST_TOKEN] = sequence.tokens[-1]
        self.state[sequence.slot] = state
        self._attach(sequence)
        insort(self.running, sequence, key=by_rank)
        self._order = None

    def remove(self, sequence: Sequence) -> None:
        """The sequence takes its state with it."""
        sequence.collect()
        sequence.state = memoryview(array("q", sequence.state.tobytes()))
        self._free_slots.append(sequence.slot)
        sequence.state[SLOT] = sequence.slot = NO_SLOT
        self.slots_held[sequence.owner] -= 1
        if not self.slots_held[sequence.owner]:
            self.slots_held.pop(sequence.owner)
            self._free_user_numbers.append(self.user_numbers.pop(sequence.owner))
        self.running.remove(sequence)
        self._order = None

    def _attach(self, sequence: Sequence) -> None:
        sequence.state, sequence.recent = self.state[sequence.slot].data, self.recent[sequence.slot].data
        if sequence.score_width:
            sequence.recent_scores = self.recent_scores[sequence.slot, :, : sequence.score_width].data

    def _grow(self, score_width: int) -> None:
        """Makes room for one more sequence, which has scores of this width."""
        for sequence in self.running:
            sequence.collect()
        before = len(self.state)
        slots = before if self._free_slots else max(16, 2 * before)
        self._free_slots += reversed(range(before, slots))
        self.state = np.concatenate((self.state, np.zeros((slots - before, COLUMNS), np.int64)))
        self.recent = np.zeros((slots, MOST_RECENT), np.int64)
        self.recent_scores = np.zeros((slots, MOST_RECENT, max(score_width, self.recent_scores.shape[2])), np.float32)
        for sequence in self.running:
            self._attach(sequence)
