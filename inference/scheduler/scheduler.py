import itertools
from bisect import insort
from dataclasses import dataclass

from inference.interface.fairness import Capacity
from inference.interface.output import Output
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.sequence import Sequence
from inference.scheduler.waiting import WaitingQueue, by_rank

SCORED_PER_STEP = 256  # each scored position takes a row of logits


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so the step picks the next one
    scored: range = range(0)  # the positions whose logits are wanted too

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Scheduler:
    """Plans each step under one token budget. It holds no tensors."""

    def __init__(self, pool: BlockPool, *, max_sequences: int, step_tokens: int) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.running: list[Sequence] = []  # by rank
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self.failed: list[Sequence] = []

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.join(sequence)

    def remove(self, sequence: Sequence) -> None:
        sequence.pending = 0
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence)
        else:
            self.waiting.leave(sequence)

    def plan(self, limit: int | None = None) -> list[Span]:
        """`limit` lowers this step's budget."""
        budget = limit or self.step_tokens
        self._make_room()
        # Every stream gets its next token before any prompt gets a chunk, so a long prompt never stops one.
        decoding = [sequence for sequence in self.running if sequence.uncomputed == 1]
        prefilling = (sequence for sequence in self.running[:] if sequence.uncomputed > 1)
        plan = [self._span(sequence, 1) for sequence in decoding[:budget]]
        budget -= len(plan)
        scorable = SCORED_PER_STEP
        while budget > 0 and scorable > 0 and (sequence := next(prefilling, None) or self._start_next()):
            plan.append(
                self._span(sequence, min(budget, sequence.uncomputed, scorable if sequence.unscored else budget))
            )
            budget -= plan[-1].tokens
            scorable -= len(plan[-1].scored)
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
            if sequence.pending and sequence.failure:
                self.failed.append(sequence)
                self.remove(sequence)
            elif sequence.pending:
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

    def room(self) -> Capacity:
        backlog = sum(sequence.uncomputed for sequence in itertools.chain(self.running, self.waiting))
        unplaced = sum(len(sequence.tokens) for sequence in self.waiting)
        return Capacity(
            sequences=self.max_sequences - len(self),
            step_tokens=self.step_tokens - max(0, backlog - self.step_tokens),
            cache_tokens=self.pool.free * BLOCK_SIZE - unplaced,
            idle=not len(self),
            first_waiting=self.waiting.first_priority,
            crowding=self.waiting.crowding,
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
        self.waiting.rejoin(victim)
        self.preemptions += 1

    def _start_next(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_sequences or not self.pool.start(self.waiting.first):
            return None
        sequence = self.waiting.take_first()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        insort(self.running, sequence, key=by_rank)
        return sequence

    def _span(self, sequence: Sequence, length: int) -> Span:
        end = sequence.computed + length
        # Each layer stores the whole step's keys before it attends, so a block can be shared within the step
        # that fills it: prompts that arrive together, and the `n` choices of one, compute their prefix once.
        self.pool.remember(sequence, sequence.computed, end)
        unscored = sequence.unscored
        scored = range(max(unscored.start, sequence.computed), min(unscored.stop, end))
        return Span(sequence, sequence.computed, end, end == sequence.length, scored)
