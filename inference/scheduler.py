import itertools
from bisect import insort
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter

from inference.blocks import BLOCK_SIZE, BlockPool
from inference.room import Room
from inference.sequence import Output, Sequence

_by_rank = attrgetter("rank")


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so the step picks the next one

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Scheduler:
    """Plans each step under one token budget. It holds no tensors."""

    def __init__(self, pool: BlockPool, *, max_sequences: int, step_tokens: int) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.running: list[Sequence] = []  # both lists are sorted by rank
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._arrivals = itertools.count()
        self._turn = 0  # the latest that has started
        self._newest: dict[Hashable, Sequence] = {}  # by owner, until it starts or leaves

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        """An owner has one sequence in each turn, and a newcomer joins the turn that is being served."""
        before = self._newest.get(sequence.owner)
        sequence.turn = max(self._turn, before.turn + 1) if before else self._turn
        sequence.arrival = next(self._arrivals)
        self._newest[sequence.owner] = sequence
        insort(self.waiting, sequence, key=_by_rank)

    def remove(self, sequence: Sequence) -> None:
        sequence.pending = 0
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence)
        elif sequence in self.waiting:
            self._stop_waiting(sequence)

    def plan(self, limit: int | None = None) -> list[Span]:
        """`limit` lowers this step's budget."""
        budget = limit or self.step_tokens
        self._make_room()
        # Every stream gets its next token before any prompt gets a chunk, so a long prompt never stops one.
        decoding = [sequence for sequence in self.running if sequence.uncomputed == 1]
        prefilling = (sequence for sequence in self.running[:] if sequence.uncomputed > 1)
        plan = [self._span(sequence, 1) for sequence in decoding[:budget]]
        budget -= len(plan)
        while budget > 0 and (sequence := next(prefilling, None) or self._start_next()):
            plan.append(self._span(sequence, min(budget, sequence.uncomputed)))
            budget -= plan[-1].tokens
        return plan

    def record(self, plan: list[Span]) -> None:
        """The step is under way. The next one can be planned before its tokens are accepted."""
        for span in plan:
            span.sequence.computed = span.end
        for row, sequence in enumerate(span.sequence for span in plan if span.samples):
            sequence.pending += 1
            sequence.pending_row = row

    def accept(self, sequences: list[Sequence], tokens: list[int]) -> list[Output]:
        """What a step drew. Sequences that have ended or been removed since then take nothing."""
        outputs = []
        for sequence, token in zip(sequences, tokens, strict=True):
            if sequence.pending:
                sequence.pending -= 1
                outputs.append(sequence.append(token))
                if sequence.finish_reason:
                    self.remove(sequence)
        return outputs

    def undo(self, plan: list[Span]) -> None:
        """The step broke off, with its blocks half written. Its sequences start again from the blocks before those."""
        for span in plan:
            self.pool.withdraw(span.sequence, span.start)
        for span in plan:
            self._preempt(span.sequence)

    def room(self) -> Room:
        backlog = sum(sequence.uncomputed for sequence in itertools.chain(self.running, self.waiting))
        unplaced = sum(len(sequence.tokens) for sequence in self.waiting)
        owners = frozenset(sequence.owner for sequence in self.waiting)
        return Room(
            sequences=self.max_sequences - len(self),
            step_tokens=self.step_tokens - max(0, backlog - self.step_tokens),
            cache_tokens=self.pool.free * BLOCK_SIZE - unplaced,
            idle=not len(self),
            first_waiting=self.waiting[0].priority if self.waiting else None,
            crowding=owners if len(owners) < len(self.waiting) else frozenset(),
        )

    def _make_room(self) -> None:
        """Give each running sequence a slot for its newest token, preempting the last in rank as needed."""
        placed = 0
        while placed < len(self.running):
            if self.pool.grow(self.running[placed]):
                placed += 1
            else:
                self._preempt(self.running[-1])

    def _preempt(self, victim: Sequence) -> None:
        self.running.remove(victim)
        self.pool.release(victim)
        insort(self.waiting, victim, key=_by_rank)
        self.preemptions += 1

    def _start_next(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_sequences or not self.pool.start(self.waiting[0]):
            return None
        sequence = self.waiting[0]
        self._stop_waiting(sequence)
        self._turn = max(self._turn, sequence.turn)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        insort(self.running, sequence, key=_by_rank)
        return sequence

    def _stop_waiting(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        if self._newest.get(sequence.owner) is sequence:
            del self._newest[sequence.owner]

    def _span(self, sequence: Sequence, length: int) -> Span:
        end = sequence.computed + length
        # Each layer stores the whole step's keys before it attends, so a block can be shared within the step
        # that fills it: prompts that arrive together, and the `n` choices of one, compute their prefix once.
        self.pool.remember(sequence, sequence.computed, end)
        return Span(sequence, sequence.computed, end, samples=end == sequence.length)
