"""Divides one step's budget among the users, and each user's part among that user's running sequences."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from inference.interface.fairness import Owner
from inference.scheduler.budget import LEAST_CHUNK, Budget, StepLimit
from inference.scheduler.cache import KVCache
from inference.scheduler.sequence import Sequence

SCORED_PER_STEP = 256  # each prompt position with a logprob takes a row of logits


class Span(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's last token, so the step picks the next one
    scored: range = range(0)  # the prompt positions whose logits are wanted too, for logprobs
    work: float = 0
    guess: tuple[int, ...] = ()  # tokens that may follow `end`. They are computed too, and each gets a row of logits

    @property
    def tokens(self) -> int:
        return self.end - self.start + len(self.guess)


@dataclass(slots=True)
class _User:
    sequences: list[Sequence]  # by rank
    demand: float = 0  # the work that they have left
    most_work: float = math.inf


class Planner:
    """Plans one step.

    A step takes as long for everybody, so no user gets more work in it than the lightest other user wants, or than a
    share if that is more. A user who is alone gets the whole step.
    """

    def __init__(self, cache: KVCache, limit: StepLimit, start_next: Callable[[Owner], Sequence | None]) -> None:
        """`start_next` starts one more of a user's sequences, if one can start."""
        self._cache, self._limit, self._start_next = cache, limit, start_next
        self._budget = Budget(limit.tokens, limit.work, SCORED_PER_STEP)
        self._spans: list[Span] = []

    def plan(self, running: list[list[Sequence]], is_shared: bool) -> list[Span]:
        """`running` has each user's sequences. With `is_shared`, even a user who is alone gets only a share."""
        users = [_User(sequences) for sequences in running]
        if is_shared:
            self._set_shares(users)
        # Streams get their tokens before any prompt gets a chunk, so a long prompt never stops one.
        work = self._add_decodes(users)
        if self._spans:
            self._budget.work = max(LEAST_CHUNK, min(self._budget.work, self._limit.work_beside_streams - work))
        for _, group in groupby(sorted(users, key=_priority), _priority):
            if not self._budget.is_spent:
                self._add_prompts(list(group))
        return self._spans

    def _set_shares(self, users: list[_User]) -> None:
        """It also puts the lightest users first, so that what they leave of their parts goes to the others."""
        for user in users:
            user.demand = sum(self._limit.span_work(each.computed, each.length) for each in user.sequences)
        users.sort(key=attrgetter("demand"))
        for user in users:
            lightest_other = next((other.demand for other in users if other is not user), 0)
            user.most_work = max(self._limit.share, lightest_other)

    def _add_decodes(self, users: list[_User]) -> float:
        """Returns their work. A user's streams take turns if they do not all fit."""
        streams = [(user, [s for s in user.sequences if s.is_ready and s.uncomputed == 1]) for user in users]
        streams, total = [each for each in streams if each[1]], 0.0
        for served, (user, sequences) in enumerate(streams):
            part, work = self._budget.part(len(streams) - served, user.most_work), 0.0
            for sequence in sorted(sequences, key=attrgetter("ran_at")):
                if part.is_spent:
                    break
                work += self._add(sequence, 1, part)
            user.most_work = max(user.most_work - work, user.most_work / 2)  # so that its prompts still advance
            total += work
        return total

    def _add_prompts(self, users: list[_User]) -> None:
        # Those without a prompt in progress go last, and may start sequences with what the others leave.
        prompts = [(user, [each for each in user.sequences if each.uncomputed > 1]) for user in users]
        sharers = sum(bool(sequences) for _, sequences in prompts)
        for served, (user, sequences) in enumerate(sorted(prompts, key=lambda each: not each[1])):
            if not sequences and self._budget.is_spent:
                break
            part = self._budget.part(max(1, sharers - served), user.most_work)
            candidates = chain(sequences, self._started(user.sequences[0].owner, part))
            while not part.is_spent and (sequence := next(candidates, None)):
                if length := self._chunk_length(sequence, part):
                    self._add(sequence, length, part)

    def _started(self, owner: Owner, part: Budget) -> Iterator[Sequence]:
        while sequence := self._start_next(owner):
            for budget in (part, self._budget):  # copying and hashing its tokens takes time, even if all are cached
                budget.spend(0, self._limit.span_work(sequence.length, sequence.length), 0)
            yield sequence

    def _chunk_length(self, sequence: Sequence, part: Budget) -> int:
        is_scored = bool(sequence.unscored)
        length = min(sequence.uncomputed - (not sequence.is_ready), part.tokens, part.scored if is_scored else math.inf)
        length = int(min(length, max(1, part.work / self._limit.token_work(sequence.computed, is_scored))))
        return self._cache.reach(sequence, sequence.computed + length) - sequence.computed

    def _add(self, sequence: Sequence, length: int, part: Budget) -> float:
        start, end, unscored = sequence.computed, sequence.computed + length, sequence.unscored
        # Each layer stores the whole step's keys before it attends, so a block can be shared within the step
        # that fills it: prompts that arrive together, and the `n` choices of one, compute their prefix once.
        self._cache.cache(sequence, start, end)
        scored = range(max(unscored.start, start), min(unscored.stop, end))
        work = self._limit.span_work(start, end, bool(scored))
        self._spans.append(Span(sequence, start, end, end == sequence.length, scored, work))
        part.spend(length, work, len(scored))
        self._budget.spend(length, work, len(scored))
        return work


def _priority(user: _User) -> int:
    return user.sequences[0].priority
