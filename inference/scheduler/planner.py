"""Divides one step's budget among the users, and each user's part among that user's running sequences."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter

import numpy as np
from numpy import ndarray

from inference.interface.fairness import Owner
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.budget import LEAST_CHUNK, StepBudget, StepLimit
from inference.scheduler.cache import KVCache
from inference.scheduler.media import Media
from inference.scheduler.plan import SCORED_PER_STEP, Decodes, Plan, Span
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import COMPUTED, IS_READY, PENDING, RAN_AT, USER, lengths


@dataclass(slots=True)
class _User:
    """A user who may get chunks of prompts."""

    first: Sequence  # by rank
    order: int
    most_work: float
    prompts: list[Sequence]  # those in progress, by rank


class Planner:
    """Plans one step.

    A step takes as long for everybody, so no user gets more work in it than the lightest other user wants, or than a
    share if that is more. A user who is alone gets the whole step.
    """

    def __init__(self, cache: KVCache, limit: StepLimit, start_next: Callable[[Owner], Sequence | None]) -> None:
        """`start_next` starts one more of a user's sequences, if one can start."""
        self._cache, self._limit, self._start_next = cache, limit, start_next
        self._budget = StepBudget(limit.tokens, limit.work, SCORED_PER_STEP)
        self._spans: list[Span] = []

    def plan(self, running: list[Sequence], state: ndarray, waiting_users: Iterable[int], is_shared: bool) -> Plan:
        """`state` has a row for each of `running`. With `is_shared`, even a user who is alone gets only a share."""
        if not running:
            return Plan()
        users, computed, length = state[:, USER], state[:, COMPUTED], lengths(state)
        uncomputed, work = length - computed, self._limit.span_work(computed, length)
        demand = np.bincount(users, work)  # by user number, like all that follows about users
        most_work = self._shares(users, demand) if is_shared else np.full(len(demand), math.inf)

        # Streams get their tokens before any prompt gets a chunk, so a long prompt never stops one.
        rows = ((uncomputed == 1) & (state[:, IS_READY] != 0)).nonzero()[0]
        spent = np.bincount(users[rows], work[rows], len(demand))
        if len(rows) > self._budget.tokens or spent.sum() > self._budget.work or (spent > most_work).any():
            rows = self._select_streams(rows, state, work, _service_order(users, demand * is_shared), most_work)
            spent = np.bincount(users[rows], work[rows], len(demand))
        decodes = self._add_decodes(rows, running, state, work)

        prompts: dict[int, list[Sequence]] = {user: [] for user in waiting_users}
        for row in (uncomputed > 1).nonzero()[0].tolist():
            prompts.setdefault(running[row].state[USER], []).append(running[row])
        if prompts:
            self._spend_on(decodes)
            left = np.maximum(most_work - spent, most_work / 2)  # so that the prompts of a user with streams advance
            order, numbers = _service_order(users, demand * is_shared), users.tolist()
            first_rows = {user: numbers.index(user) for user in prompts if user in numbers}
            found = [_User(running[row], order[user], left[user], prompts[user]) for user, row in first_rows.items()]
            for _, group in groupby(sorted(found, key=attrgetter("first.priority", "order")), _priority):
                if not self._budget.is_spent:
                    self._add_prompts(list(group))
        return Plan(self._spans, decodes)

    def _shares(self, users: ndarray, demand: ndarray) -> ndarray:
        """The most work that each user may have."""
        present = np.bincount(users).nonzero()[0]
        lightest, *second = present[demand[present].argsort()[:2]].tolist()
        most_work = np.full(len(demand), max(self._limit.share, demand[lightest]), np.float64)
        most_work[lightest] = max(self._limit.share, demand[second].sum())
        return most_work

    def _select_streams(
        self, rows: ndarray, state: ndarray, work: ndarray, order: ndarray, most_work: ndarray
    ) -> ndarray:
        """Chooses among streams that do not all fit. Each user's part goes to those that have waited the longest."""
        rows = rows[np.lexsort((state[rows, RAN_AT], order[state[rows, USER]]))]
        users, budget = state[rows, USER], StepBudget(self._budget.tokens, self._budget.work, self._budget.scored)
        starts = np.diff(users, prepend=-1).nonzero()[0].tolist()
        work_before, is_taken = [0.0, *work[rows].cumsum().tolist()], np.zeros(len(rows), np.bool_)
        ends, most = [*starts[1:], len(rows)], most_work[users[starts]].tolist()
        for served, (start, end) in enumerate(zip(starts, ends, strict=True)):
            part = budget.part(len(starts) - served, most[served])
            end = bisect_left(work_before, work_before[start] + part.work, start, min(end, start + part.tokens))
            is_taken[start:end] = True
            budget.spend(end - start, work_before[end] - work_before[start], 0)
        return rows[is_taken]

    def _add_decodes(self, rows: ndarray, running: list[Sequence], state: ndarray, work: ndarray) -> Decodes:
        sequences, state = list(map(running.__getitem__, rows.tolist())), state.take(rows, axis=0)
        # These fill a block with a known token, or follow a step that filled one with a pending token.
        offsets = state[:, COMPUTED] % BLOCK_SIZE
        for row in ((offsets == 0) | (offsets - state[:, PENDING] == BLOCK_SIZE - 1)).nonzero()[0].tolist():
            start = sequences[row].state[COMPUTED]
            self._cache.cache(sequences[row], start, start + 1)
        return Decodes(sequences, state, work[rows])

    def _spend_on(self, decodes: Decodes) -> None:
        if decodes.sequences:
            work = float(decodes.work.sum())
            self._budget.spend(len(decodes.sequences), work, 0)
            self._budget.work = max(LEAST_CHUNK, min(self._budget.work, self._limit.work_beside_streams - work))

    def _add_prompts(self, users: list[_User]) -> None:
        # Those without a prompt in progress go last, and may start sequences with what the others leave.
        sharers = sum(bool(user.prompts) for user in users)
        for served, user in enumerate(sorted(users, key=lambda user: not user.prompts)):
            if not user.prompts and self._budget.is_spent:
                break
            part = self._budget.part(max(1, sharers - served), user.most_work)
            candidates = chain(user.prompts, self._started(user.first.owner, part))
            while not part.is_spent and (sequence := next(candidates, None)):
                if length := self._chunk_length(sequence, part):
                    self._add(sequence, length, part)

    def _started(self, owner: Owner, part: StepBudget) -> Iterator[Sequence]:
        while sequence := self._start_next(owner):
            for budget in (part, self._budget):  # copying and hashing its tokens takes time, even if all are cached
                budget.spend(0, self._limit.span_work(sequence.length, sequence.length), 0)
            yield sequence

    def _chunk_length(self, sequence: Sequence, part: StepBudget) -> int:
        is_scored = bool(sequence.unscored)
        length = min(sequence.uncomputed - (not sequence.is_ready), part.tokens, part.scored if is_scored else math.inf)
        length = int(min(length, max(1, part.work / self._limit.token_work(sequence.computed, is_scored))))
        end = self._cache.reach(sequence, sequence.computed + length)
        return (self._around_images(sequence, sequence.media, end) if sequence.media else end) - sequence.computed

    def _around_images(self, sequence: Sequence, media: Media, end: int) -> int:
        """Moves a chunk's end. Tokens that attend to each other go whole, which may overdraw the step's budget once."""
        start = sequence.computed
        end = media.ready_until(start, end)
        if end == start or not (run := media.indivisible_at(end)):
            return end
        if run[0] > start:
            return run[0]
        return run[1] if self._cache.reach(sequence, run[1]) == run[1] else start

    def _add(self, sequence: Sequence, length: int, part: StepBudget) -> None:
        start, end, unscored = sequence.computed, sequence.computed + length, sequence.unscored
        # Each layer stores the whole step's keys before it attends, so a block can be shared within the step
        # that fills it: prompts that arrive together, and the `n` choices of one, compute their prefix once.
        self._cache.cache(sequence, start, end)
        scored = range(max(unscored.start, start), min(unscored.stop, end))
        work = self._limit.span_work(start, end, bool(scored))
        self._spans.append(Span(sequence, start, end, end == sequence.length, scored, work))
        part.spend(length, work, len(scored))
        self._budget.spend(length, work, len(scored))


def _service_order(users: ndarray, demand: ndarray) -> ndarray:
    """Each user's order. The lightest go first, so that what they leave goes to the others, and then rank decides."""
    first_rows = np.full(len(demand), len(users))
    np.minimum.at(first_rows, users, np.arange(len(users)))
    return np.lexsort((first_rows, demand)).argsort()


def _priority(user: _User) -> int:
    return user.first.priority
