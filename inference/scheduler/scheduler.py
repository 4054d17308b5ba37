"""Keeps track of the sequences: which wait, which have a place and blocks, and what each step has done for them."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from inference.interface.errors import SequenceError
from inference.interface.fairness import MAX_WAITING_SPARE, SPARE, Capacity, Owner, WaitingQueue, by_rank
from inference.interface.output import StepResult
from inference.scheduler import preemption
from inference.scheduler.budget import StepLimit
from inference.scheduler.cache import KVCache
from inference.scheduler.plan import Planner, Span
from inference.scheduler.sequence import Sequence
from inference.scheduler.speculation import LEAST_GAIN, LONGEST_GUESS, GuessLimit

REPLAYED_PER_STEP = 512  # stored pieces of resumed sequences, for all users together
COOLDOWN_STEPS = 64  # a preempted sequence takes nobody's blocks for this long, or users would trade them to and fro
LINGERING_STEPS = 32  # steps stay short for this long after a user has left, since another call often follows


class Scheduler:
    """A step is `plan`, then the model's run, then `record`, and `accept` once the sampled tokens are known."""

    def __init__(self, cache: KVCache, *, max_sequences: int, step_tokens: int) -> None:
        self.cache = cache
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.running: list[Sequence] = []  # by rank
        self.waiting: WaitingQueue[Sequence] = WaitingQueue()
        self.requests: dict[str, list[Sequence]] = {}  # each request's unfinished sequences, by key
        self.preemptions = 0
        self._step = self._shared_until = 0
        self._failed: list[Sequence] = []  # the next `accept` fails their requests

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.requests.setdefault(sequence.key, []).append(sequence)
        self.waiting.add(sequence, sequence.priority)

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
            self.cache.release(sequence)
        else:
            self.waiting.discard(sequence)

    def plan(self, limit: StepLimit | None = None) -> list[Span]:
        """The plan is empty if every sequence is waiting for its grammar, or for a token that is on the device."""
        limit = limit or StepLimit(self.step_tokens)
        self._step += 1
        self._allocate_slots()
        self._free_places()
        if self.waiting:
            self._start_in_turn(limit)
        users: dict[Owner, list[Sequence]] = defaultdict(list)
        for sequence in self.running:
            users[sequence.owner].append(sequence)
        for sequences in users.values():
            replayable = max(1, REPLAYED_PER_STEP // len(users))
            for sequence in sequences:
                replayable -= self._prepare(sequence, replayable)
        live = [sequences for sequences in users.values() if sequences[0].priority != SPARE]
        if len(live) > 1:
            self._shared_until = self._step + LINGERING_STEPS
        plan = Planner(self.cache, limit, self._start_next).plan(live, self._step <= self._shared_until)
        spare = [sequences for sequences in users.values() if sequences[0].priority == SPARE]
        if spare and all(span.tokens == 1 for span in plan) and (left := limit.for_spare_work(len(plan))).tokens > 0:
            plan += Planner(self.cache, left, self._start_next).plan(spare, is_shared=False)
        return plan

    def with_guesses(self, plan: list[Span], limit: GuessLimit, step_tokens: int) -> list[Span]:
        """Adds guesses to a plan that has only decodes, if enough of them are likely to prove right."""
        least_chance = limit.chance_needed(len(self.running))
        if least_chance >= 1 or self.waiting or not plan or any(span.tokens > 1 or span.scored for span in plan):
            return plan
        most, guesses, gain = min(LONGEST_GUESS, min(limit.tokens, step_tokens) // len(plan) - 1), [], 0.0
        for span in plan:
            sequence = span.sequence
            sequence.guesser.follow(sequence.tokens, sequence.prompt_length)
            room = min(most, self.cache.longest(sequence) - span.end) if span.samples else 0
            guess, expected = sequence.guesser.guess(sequence.pending, room, least_chance)
            guesses.append(tuple(guess))
            gain += expected
        if gain < LEAST_GAIN * len(plan):
            return plan
        return [
            span._replace(guess=guess) if guess and self.cache.grow(span.sequence, len(guess)) else span
            for span, guess in zip(plan, guesses, strict=True)
        ]

    def confirm(self, sequence: Sequence, guessed: int) -> Span | None:
        """If the sequence's newest token is the guessed one, returns the span that has been computed for it."""
        if not sequence.blocks or sequence.error or sequence.tokens[-1] != guessed:
            return None
        self._prepare(sequence, 0)
        if not sequence.is_ready:
            return None
        self.cache.cache(sequence, sequence.computed, sequence.length)
        return Span(sequence, sequence.computed, sequence.length, True)

    def record(self, plan: list[Span]) -> None:
        """Notes that the step has started. The next one can be planned before this one's tokens are accepted."""
        for span in plan:
            span.sequence.computed = span.end
        for row, sequence in enumerate(span.sequence for span in plan if span.samples):
            sequence.pending += 1
            sequence.pending_row = row
            sequence.ran_at, sequence.blocked_since = self._step, math.inf

    def accept(self, sequences: list[Sequence], tokens: list[int]) -> StepResult:
        """Appends the tokens that a step sampled. A sequence that has been removed since then gets nothing."""
        result = StepResult([], [])
        for sequence, token in zip(sequences, tokens, strict=True):
            if sequence.pending and not sequence.error:
                try:
                    result.outputs.append(sequence.processor.append(token))
                except SequenceError as error:
                    sequence.error = error
                sequence.pending -= 1
                sequence.tokens.append(token)
                if sequence.processor.finish_reason:
                    self.remove(sequence)
        failed, self._failed = self._failed, []
        for sequence in chain(failed, sequences):
            if sequence.error and sequence.key in self.requests:
                result.failures.append(sequence.error.as_failure(sequence.key))
                self.abort(sequence.key)
        return result

    def undo(self, plan: list[Span]) -> None:
        """Preempts everything after a step that broke off. The blocks that it half wrote must not be reused."""
        for span in plan:
            self.cache.uncache(span.sequence, span.start)
            span.sequence.forget_logprobs(span.scored)
        while self.running:
            self._preempt(self.running[-1])

    def capacity(self) -> Capacity:
        """Spare work gives up whatever a request needs, so it counts as taking no place, step time or cache."""
        running = [sequence for sequence in self.running if sequence.priority != SPARE]
        count = len(running) + len(self.waiting) - self.waiting.count(SPARE)
        free_places = self.max_sequences - count
        # With no free place, their tokens make no difference.
        waiting = (sequence for sequence in self.waiting if sequence.priority != SPARE) if free_places > 0 else ()
        yielding = {each.owner for each in self.running if each.priority == SPARE}
        unallocated = [sequence.prompt_length + sequence.processor.token_count for sequence in waiting]
        backlog = sum(unallocated) + sum(sequence.uncomputed for sequence in running)
        capacity = self.waiting.capacity(
            sequences=free_places,
            step_tokens=self.step_tokens - max(0, backlog - self.step_tokens),
            cache_tokens=self.cache.room(unallocated, yielding),
            idle=not count,
            running=(sequence.owner for sequence in running),
        )
        return replace(
            capacity,
            users={owner: load for owner, load in capacity.users.items() if SPARE not in load.waiting},
            last_running=max((each.priority for each in running), default=math.inf),
            spare=min(self.max_sequences - len(self), MAX_WAITING_SPARE - len(self.waiting)),
        )

    def _owners(self) -> Iterator[Owner]:
        return (sequence.owner for sequence in self.running)

    def _allocate_slots(self) -> None:
        """Gives each running sequence a cache slot for its newest token, preempting as needed."""
        for sequence in self.cache.outgrown(self.running):
            self._preempt(sequence)
        while full := self.cache.make_room(self.running):
            self._preempt(preemption.when_the_cache_is_full(self.running, full.pool))

    def _free_places(self) -> None:
        """Preempts as much spare work as it takes for every other sequence to have a place."""
        wanted = len(self.waiting) - self.waiting.count(SPARE)
        while self.running and self.running[-1].priority == SPARE and len(self.running) + wanted > self.max_sequences:
            self._preempt(self.running[-1])

    def _start_in_turn(self, limit: StepLimit) -> None:
        """Starts sequences for the users with the fewest places, until each has a share of a step to compute.

        Only this preempts for a newcomer. It comes before any span is planned, so no span loses its blocks.
        """
        backlog: dict[Owner, float] = defaultdict(float)
        for sequence in self.running:
            if sequence.uncomputed > 1:
                backlog[sequence.owner] += limit.span_work(sequence.computed, sequence.length)
        while firsts := [each for each in self.waiting.firsts(self._owners()) if backlog[each.owner] < limit.share]:
            newcomer = firsts[0]
            for victim in self._make_room(newcomer):
                backlog[victim.owner] = math.inf  # so it cannot start again in the newcomer's place
            has_started = self._start(newcomer)
            backlog[newcomer.owner] += limit.span_work(newcomer.computed, newcomer.length) if has_started else math.inf

    def _make_room(self, newcomer: Sequence) -> list[Sequence]:
        """Preempts other users' sequences, but only if the newcomer can then start. Returns them."""
        running, cache, preempted = self.running, self.cache, []
        while newcomer.priority != SPARE and running and running[-1].priority == SPARE and not cache.fits(newcomer):
            preempted.append(running[-1])
            self._preempt(running[-1])
        is_full = len(running) >= self.max_sequences
        for_a_place = preemption.for_a_place(newcomer, running) if is_full else None
        if is_full and not for_a_place:
            return preempted
        victims = [for_a_place] if for_a_place else []
        if not cache.fits(newcomer, without=victims):
            victims = self._victims_for_blocks(newcomer)
        for victim in victims:
            if len(running) >= self.max_sequences or not cache.fits(newcomer):
                self._preempt(victim)
                preempted.append(victim)
        return preempted

    def _victims_for_blocks(self, newcomer: Sequence) -> list[Sequence]:
        if not self.cache.is_used_by(newcomer.owner):
            newcomer.blocked_since = min(newcomer.blocked_since, self._step)
        if self._step - newcomer.preempted_at < COOLDOWN_STEPS:
            return []
        victims: list[Sequence] = []
        for manager, wanted in self.cache.lacking(newcomer).items():  # shares count only where blocks are scarce
            victims += preemption.for_blocks(newcomer, self.running, manager, wanted)
        victims = list(dict.fromkeys(victims))
        if not self.cache.fits(newcomer, without=victims) and preemption.is_overdue(newcomer, self._step):
            victims = preemption.for_an_overdue(newcomer, self.running)
        return victims if self.cache.fits(newcomer, without=victims) else []

    def _start_next(self, owner: Owner) -> Sequence | None:
        sequence = self.waiting.first_of(owner) if len(self.running) < self.max_sequences else None
        if not sequence or not self._start(sequence):
            return None
        self._prepare(sequence, 0)
        return sequence

    def _start(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_sequences or not self.cache.allocate(sequence):
            return False
        self.waiting.take(sequence)
        insort(self.running, sequence, key=by_rank)
        sequence.started_at = self._step
        if preemption.is_overdue(sequence, self._step):
            sequence.protected_length = sequence.length + preemption.time_slice(sequence)
        if sequence.processor.cached_tokens is None:  # a hit after a preemption does not count
            sequence.processor.cached_tokens = min(sequence.computed, sequence.prompt_length)
        return True

    def _prepare(self, sequence: Sequence, most_replayed: int) -> int:
        """Finds out whether the sequence can sample in this step. Returns how many stored pieces it replayed."""
        if sequence.is_ready and not sequence.processor.grammar:
            return 0
        try:
            replayed = sequence.processor.prepare(most_replayed)
            sequence.is_ready = sequence.processor.is_ready()
        except SequenceError as error:
            replayed, sequence.is_ready, sequence.error = most_replayed, False, error
            self._failed.append(sequence)
        return replayed

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
        self.waiting.put_back(sequence)
        sequence.preempted_at = self._step
        self.preemptions += 1
