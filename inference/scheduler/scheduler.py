"""Plans each step: which sequences run in it, and how many of their tokens it computes."""

import itertools
from bisect import insort
from dataclasses import dataclass

from inference.interface.fairness import Capacity, FairQueue, by_rank
from inference.interface.output import StepResult
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.sequence import Sequence

SCORED_PER_STEP = 256  # each prompt position with a logprob takes a row of logits
STEP_SECONDS = 0.1  # the longest that a prompt's chunk should keep streams waiting
LEAST_CHUNK = 32  # a smaller chunk would be no quicker, since reading the weights takes most of its time
DOUBLING_CONTEXT = 4096  # at about this context, attention makes a token cost twice as much in a small model
RECOVERY_STEPS = 256  # after running out of memory, steps double in size again this often


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so the step picks the next one
    scored: range = range(0)  # the prompt positions whose logits are wanted too, for logprobs

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Scheduler:
    """A step is `plan`, then the model's run, then `record`, and `accept` once the sampled tokens are known."""

    def __init__(self, pool: BlockPool, *, max_sequences: int, step_tokens: int) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.running: list[Sequence] = []  # by rank
        self.waiting: FairQueue[Sequence] = FairQueue()
        self.requests: dict[str, list[Sequence]] = {}  # each request's unfinished sequences, by key
        self.preemptions = 0

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.requests.setdefault(sequence.key, []).append(sequence)
        self.waiting.add(sequence, sequence.processor.request.priority)

    def abort(self, key: str) -> None:
        while key in self.requests:
            self.remove(self.requests[key][0])

    def remove(self, sequence: Sequence) -> None:
        self.requests[sequence.key].remove(sequence)
        if not self.requests[sequence.key]:
            del self.requests[sequence.key]
        sequence.pending = 0
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence)
        else:
            self.waiting.discard(sequence)

    def plan(self, limit: int | None = None) -> list[Span]:
        """`limit` lowers this step's token budget."""
        budget = limit or self.step_tokens
        self._allocate_slots()
        # Every stream gets its next token before any prompt gets a chunk, so a long prompt never stops one.
        decoding = [sequence for sequence in self.running if sequence.uncomputed == 1]
        prefilling = (sequence for sequence in self.running[:] if sequence.uncomputed > 1)
        plan = [self._span(sequence, 1) for sequence in decoding[:budget]]
        budget -= len(plan)
        scorable = SCORED_PER_STEP
        while budget > 0 and scorable > 0 and (sequence := next(prefilling, None) or self._start_next()):
            length = min(budget, sequence.uncomputed, scorable if sequence.unscored else budget)
            plan.append(self._span(sequence, length))
            budget -= length
            scorable -= len(plan[-1].scored)
        return plan

    def record(self, plan: list[Span]) -> None:
        """Notes that the step has started. The next one can be planned before this one's tokens are accepted."""
        for span in plan:
            span.sequence.computed = span.end
        for row, sequence in enumerate(span.sequence for span in plan if span.samples):
            sequence.pending += 1
            sequence.pending_row = row

    def accept(self, sequences: list[Sequence], tokens: list[int]) -> StepResult:
        """Appends the tokens that a step sampled. A sequence that has been removed since then gets nothing."""
        outputs, failures = [], []
        for sequence, token in zip(sequences, tokens, strict=True):
            if sequence.pending and sequence.error:
                failures.append(sequence.error.as_failure(sequence.key))
                self.abort(sequence.key)
            elif sequence.pending:
                sequence.pending -= 1
                sequence.tokens.append(token)
                sequence.output_counts[token] += 1
                outputs.append(sequence.processor.append(token))
                if sequence.processor.finish_reason:
                    self.remove(sequence)
        return StepResult(outputs, failures)

    def undo(self, plan: list[Span]) -> None:
        """Preempts the sequences of a step that broke off. The blocks that it half wrote must not be reused."""
        for span in plan:
            self.pool.uncache(span.sequence, span.start)
        for span in plan:
            self._preempt(span.sequence)

    def capacity(self) -> Capacity:
        backlog = sum(sequence.uncomputed for sequence in itertools.chain(self.running, self.waiting))
        unallocated = sum(len(sequence.tokens) for sequence in self.waiting)
        return self.waiting.capacity(
            sequences=self.max_sequences - len(self),
            step_tokens=self.step_tokens - max(0, backlog - self.step_tokens),
            cache_tokens=self.pool.free * BLOCK_SIZE - unallocated,
            idle=not self.requests,
        )

    def _allocate_slots(self) -> None:
        """Gives each running sequence a cache slot for its newest token, preempting the last in rank as needed."""
        placed = 0
        while placed < len(self.running):
            if self.pool.grow(self.running[placed]):
                placed += 1
            else:
                self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        self.waiting.put_back(sequence)
        self.preemptions += 1

    def _start_next(self) -> Sequence | None:
        waiting = self.waiting.firsts()
        if not waiting or len(self.running) >= self.max_sequences or not self.pool.allocate(waiting[0]):
            return None
        sequence = self.waiting.pop()
        if sequence.processor.cached_tokens is None:  # a hit after a preemption does not count
            sequence.processor.cached_tokens = min(sequence.computed, sequence.prompt_length)
        insort(self.running, sequence, key=by_rank)
        return sequence

    def _span(self, sequence: Sequence, length: int) -> Span:
        end = sequence.computed + length
        # Each layer stores the whole step's keys before it attends, so a block can be shared within the step
        # that fills it: prompts that arrive together, and the `n` choices of one, compute their prefix once.
        self.pool.cache(sequence, sequence.computed, end)
        unscored = sequence.unscored
        scored = range(max(unscored.start, sequence.computed), min(unscored.stop, end))
        return Span(sequence, sequence.computed, end, end == sequence.length, scored)


class StepBudget:
    """Makes steps smaller than the scheduler's budget: after memory has run out, and if `timed` beside streams."""

    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self._work_per_second = 0.0
        self._ceiling: int | None = None
        self._good_steps = 0

    def limit(self, scheduler: Scheduler) -> int:
        """The most tokens for the next step."""
        limit = min(scheduler.step_tokens, self._ceiling or scheduler.step_tokens)
        streams = sum(sequence.uncomputed == 1 for sequence in scheduler.running)
        if self._timed and 0 < streams < len(scheduler):
            longest = max(sequence.length for sequence in (*scheduler.running, *scheduler.waiting))
            affordable = int(STEP_SECONDS * self._work_per_second / _work(1, longest))
            return min(limit, max(affordable, streams + LEAST_CHUNK))
        return limit

    def record(self, plan: list[Span], seconds: float) -> None:
        """Notes a step that succeeded. Only one with enough prompt tokens shows how quickly those are computed."""
        if sum(span.tokens for span in plan) - len(plan) >= LEAST_CHUNK // 2:
            rate = sum(_work(span.tokens, span.end) for span in plan) / seconds
            self._work_per_second = (rate + (self._work_per_second or rate)) / 2
        self._good_steps += 1
        if self._ceiling and self._good_steps % RECOVERY_STEPS == 0:
            self._ceiling = None if self._ceiling > 2**20 else 2 * self._ceiling

    def back_off(self, plan: list[Span]) -> bool:
        """Notes a step that ran out of memory. Returns whether a smaller one is possible."""
        self._ceiling, self._good_steps = sum(span.tokens for span in plan) // 2, 0
        return self._ceiling > 0


def _work(tokens: int, context: int) -> float:
    return tokens * (1 + context / DOUBLING_CONTEXT)
