"""Which tokens of which sequences a step computes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from inference.scheduler.sequence import Sequence
from inference.scheduler.state import COMPUTED, NO_STATE

SCORED_PER_STEP = 256  # each prompt position with a logprob takes a row of logits


class Span(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so the step picks the next one
    scored: range = range(0)  # the prompt positions whose logits are wanted too, for logprobs
    work: float = 0
    draft: tuple[int, ...] = ()  # tokens that may follow `end`. They are computed too, and each gets a row of logits

    @property
    def tokens(self) -> int:
        return self.end - self.start + len(self.draft)


class Save(NamedTuple):
    """The step copies a sequence's recurrent state to this slot, as it is before the token at `position`."""

    sequence: Sequence
    position: int
    slot: int


class Decodes(NamedTuple):
    """The sequences of which a step computes only the newest token, and samples the next."""

    sequences: list[Sequence]
    state: ndarray  # a row for each, as it was when the step was planned
    work: ndarray


NO_DECODES = Decodes([], NO_STATE, np.zeros(0))


@dataclass
class Plan:
    """What a step computes. Iterating over it makes a Span of each decode too, which is slow for a large step."""

    spans: list[Span] = field(default_factory=list)
    decodes: Decodes = NO_DECODES
    # For recurrent layers. Before the step, each restore copies its first slot to its second, in this order.
    restores: list[tuple[int, int]] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.decodes.sequences) + len(self.spans)

    def __iter__(self) -> Iterator[Span]:
        sequences, state, works = self.decodes
        for sequence, start, work in zip(sequences, state[:, COMPUTED].tolist(), works.tolist(), strict=True):
            yield Span(sequence, start, start + 1, True, work=work)
        yield from self.spans

    def __add__(self, other: "Plan") -> "Plan":
        own, more = self.decodes, other.decodes
        state, work = np.concatenate((own.state, more.state)), np.concatenate((own.work, more.work))
        decodes = Decodes(own.sequences + more.sequences, state, work)
        return Plan(self.spans + other.spans, decodes)

    @property
    def tokens(self) -> int:
        return len(self.decodes.sequences) + sum(span.tokens for span in self.spans)

    @property
    def work(self) -> float:
        return float(self.decodes.work.sum()) + sum(span.work for span in self.spans)

    @cached_property
    def sampling(self) -> list[Sequence]:
        """The sequences that get a token, in the order of their rows of logits."""
        return self.decodes.sequences + [span.sequence for span in self.spans if span.samples]

    def sampling_state(self) -> ndarray:
        """A row for each of `sampling`. Call it before the step is recorded."""
        others = [span.sequence.state for span in self.spans if span.samples]
        return np.concatenate((self.decodes.state, np.array(others))) if others else self.decodes.state
