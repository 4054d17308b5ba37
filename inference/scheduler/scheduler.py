"""Keeps track of the sequences: which wait, which have a slot and blocks, and what each step has done for them."""

import math
from collections import defaultdict
from dataclasses import replace
from operator import attrgetter

import numpy as np
from numpy import ndarray

from inference.interface.errors import SequenceError
from inference.interface.fairness import MAX_WAITING_SPARE, SPARE, Capacity, Owner, WaitingQueue, by_rank
from inference.interface.output import StepResult
from inference.scheduler import preemption
from inference.scheduler.budget import StepLimit
from inference.scheduler.cache import KVCache
from inference.scheduler.outputs import OutputBuffer
from inference.scheduler.plan import Plan, Span
from inference.scheduler.planner import Planner
from inference.scheduler.sequence import Sequence
from inference.scheduler.speculation import LEAST_GAIN, LONGEST_DRAFT, DraftLimit
from inference.scheduler.state import COMPUTED, KNOWN, NO_SLOT, PENDING, PENDING_ROW, RAN_AT, ROOM, SLOT, lengths
from inference.scheduler.table import SequenceTable

REPLAYED_PER_STEP = 512  # stored pieces of resumed sequences, for all users together
COOLDOWN_STEPS = 64  # a preempted sequence takes nobody's blocks for this long, or users would trade them to and fro
LINGERING_STEPS = 32  # steps stay short for this long after a user has left, since another call often follows


class Scheduler:
    """A step is `plan`, then the model's run, then `record`, and `accept` once the sampled tokens are known."""

    def __init__(self, cache: KVCache, *, max_sequences: int, step_tokens: int) -> None:
        self.cache = cache
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self._table = SequenceTable()
        self.running = self._table.running  # by rank
        self.outputs = OutputBuffer(self._table)
        self.waiting: WaitingQueue[Sequence] = WaitingQueue()
        self.requests: dict[str, list[Sequence]] = {}  # each request's unfinished sequences, by key
        self.with_images: set[Sequence] = set()  # the running ones that have tokens of images left to compute
        self.preemptions = 0
        self._step = self._shared_until = 0
        self._failed: list[Sequence] = []  # the next `accept` fails their requests
        self._to_prepare: set[Sequence] = set()  # the running ones that are not ready, or have a grammar
        self._left_unread: list[Sequence] = []  # those that have been preempted since the last flush

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def is_shared(self) -> bool:
        """Whether several users have sequences running, or have just had."""
        return self._step <= self._shared_until

    def add(self, sequence: Sequence) -> None:
        self.requests.setdefault(sequence.key, []).append(sequence)
        self.waiting.add(sequence, sequence.priority)

    def abort(self, key: str) -> None:
        while key in self.requests:
            self.remove(self.requests[key][0])

    def fail(self, sequence: Sequence, error: SequenceError) -> None:
        """The next step's result has the failure of its request."""
        sequence.error = error
        self._failed.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.requests[sequence.key].remove(sequence)
        if not self.requests[sequence.key]:
            del self.requests[sequence.key]
        sequence.pending = 0
        self.outputs.forget(sequence)
        if sequence.slot != NO_SLOT:
            self._stop(sequence)
        else:
            self.waiting.discard(sequence)
        sequence.unread = []

    def plan(self, limit: StepLimit | None = None) -> Plan:
        """The plan is empty if every sequence is waiting for its grammar, or for a token that is on the device."""
        limit = limit or StepLimit(self.step_tokens)
        self._step += 1
        if self.with_images:
            self._release_images()
        self._grow_caches()
        self._free_slots()
        if self.waiting:
            self._start_fairly(limit)
        replayable: dict[Owner, int] = defaultdict(lambda: max(1, REPLAYED_PER_STEP // len(self._table.slots_held)))
        for sequence in sorted(self._to_prepare, key=by_rank):
            replayable[sequence.owner] -= self._prepare(sequence, replayable[sequence.owner])
        first_spare = self._table.first_spare
        if len(self._table.slots_held) - len(self._spare_owners(first_spare)) > 1:
            self._shared_until = self._step + LINGERING_STEPS
        has_spare = first_spare < len(self.running)
        plan = self._plan_for(slice(first_spare), limit, self.is_shared)
        if has_spare and plan.tokens == len(plan) and (left := limit.for_spare_work(len(plan))).tokens > 0:
            plan += self._plan_for(slice(self._table.first_spare, None), left, is_shared=False)
        if plan and self.cache.states:
            self.cache.states.prepare(plan)
        return plan

    def with_drafts(self, plan: Plan, limit: DraftLimit, step_tokens: int) -> Plan:
        """Adds drafts to a plan that has only decodes, if enough of them are likely to prove right."""
        least_chance = limit.chance_needed(len(self.running))
        if least_chance >= 1 or self.waiting or not plan or any(span.tokens > 1 or span.scored for span in plan.spans):
            return plan
        most, drafts, gain = min(LONGEST_DRAFT, min(limit.tokens, step_tokens) // len(plan) - 1), [], 0.0
        for span in plan:
            sequence = span.sequence
            sequence.drafter.follow(sequence.tokens, sequence.prompt_length)
            room = min(most, self.cache.longest(sequence) - span.end) if span.samples else 0
            draft, expected = sequence.drafter.draft(sequence.pending, room, least_chance)
            drafts.append(tuple(draft))
            gain += expected
        if gain < LEAST_GAIN * len(plan):
            return plan
        spans = [
            span._replace(draft=draft) if draft and self.cache.grow(span.sequence, len(draft)) else span
            for span, draft in zip(plan, drafts, strict=True)
        ]
        return Plan(spans)

    def confirm(self, sequence: Sequence, drafted: int) -> Span | None:
        """If the sequence's newest token is the drafted one, returns the span that has been computed for it."""
        if not sequence.blocks or sequence.error or sequence.tokens[-1] != drafted:
            return None
        self._prepare(sequence, 0)
        if not sequence.is_ready:
            return None
        self.cache.cache(sequence, sequence.computed, sequence.length)
        return Span(sequence, sequence.computed, sequence.length, True)

    def record(self, plan: Plan) -> None:
        """Notes that the step has started. The next one can be planned before this one's tokens are accepted."""
        state, slots = self._table.state, plan.decodes.state[:, SLOT]
        state[slots, COMPUTED] += 1
        for span in plan.spans:
            span.sequence.computed = span.end
        if plan.spans:
            slots = np.append(slots, np.array([span.sequence.slot for span in plan.spans if span.samples], np.int64))
        state[slots, PENDING] += 1
        state[slots, PENDING_ROW], state[slots, RAN_AT] = np.arange(len(slots)), self._step

    def accept(
        self, sequences: list[Sequence], tokens: ndarray | list[int], scores: ndarray | None = None
    ) -> StepResult:
        """Appends the tokens that a step sampled. A sequence that has been removed since then gets nothing.

        `scores` has a row for each sequence, as in `EngineOutput.scores`, if any of them wants logprobs.
        """
        return self.read(self.outputs.store(sequences, np.asarray(tokens, np.int64), scores))

    def flush(self) -> StepResult:
        """Returns all the output that has been held back."""
        preempted, self._left_unread = self._left_unread, []
        result = self.read(self.running + preempted)
        self.outputs.release()
        return StepResult(result.outputs + self.outputs.take_released(), result.failures)

    def read(self, sequences: list[Sequence]) -> StepResult:
        """Turns the sequences' new tokens into output, and removes those that end. Returns what may leave now."""
        failed, self._failed = self._failed, []
        for sequence in sequences:
            self.outputs.read(sequence)
            if sequence.error:
                failed.append(sequence)
            elif sequence.processor.finish_reason and sequence in self.requests.get(sequence.key, ()):
                self.remove(sequence)
        failures = []
        for sequence in failed:
            if sequence.error and sequence.key in self.requests:
                failures.append(sequence.error.as_failure(sequence.key))
                self.give_up(sequence.key)
        return StepResult(self.outputs.take_released(), failures)

    def give_up(self, key: str) -> None:
        """Aborts a request that has failed. What it has generated is released, since that is still to be stored."""
        for sequence in self.requests.get(key, ()):
            self.outputs.read(sequence)
        self.outputs.release(self.requests.get(key, ()))
        self.abort(key)

    def undo(self, plan: Plan) -> None:
        """Preempts everything after a step that broke off. The blocks that it half wrote must not be reused."""
        for span in plan:
            self.cache.uncache(span.sequence, span.start)
            span.sequence.forget_logprobs(span.scored)
        if self.cache.states:
            self.cache.states.undo(plan)
        self.preempt_all()

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running[-1])

    def capacity(self) -> Capacity:
        """Spare work gives up whatever a request needs, so it counts as taking no slot, step time or cache."""
        running, held = self._table.first_spare, self._table.slots_held
        count = running + len(self.waiting) - self.waiting.count(SPARE)
        free_slots = self.max_sequences - count
        # With no free slot, their tokens make no difference.
        waiting = (sequence for sequence in self.waiting if sequence.priority != SPARE) if free_slots > 0 else ()
        yielding, state = self._spare_owners(running), self._table.running_state()[:running]
        unallocated = [sequence.known for sequence in waiting]
        backlog = sum(unallocated) + int((lengths(state) - state[:, COMPUTED]).sum())
        capacity = self.waiting.capacity(
            sequences=free_slots,
            step_tokens=self.step_tokens - max(0, backlog - self.step_tokens),
            cache_tokens=self.cache.room(unallocated, yielding),
            idle=not count,
            running={owner: slots for owner, slots in held.items() if owner not in yielding},
        )
        return replace(
            capacity,
            users={owner: load for owner, load in capacity.users.items() if SPARE not in load.waiting},
            last_running=self.running[running - 1].priority if running else math.inf,
            spare=min(self.max_sequences - len(self), MAX_WAITING_SPARE - len(self.waiting)),
        )

    def _spare_owners(self, first_spare: int) -> set[Owner]:
        return set(map(attrgetter("owner"), self.running[first_spare:]))

    def _plan_for(self, part: slice, limit: StepLimit, is_shared: bool) -> Plan:
        numbers = self._table.user_numbers
        firsts = self.waiting.firsts() if len(self.running) < self.max_sequences else []
        waiting_users = [numbers[each.owner] for each in firsts if each.owner in numbers]
        planner = Planner(self.cache, limit, self._start_next)
        return planner.plan(self.running[part], self._table.running_state()[part], waiting_users, is_shared)

    def _running_where(self, condition: ndarray) -> list[Sequence]:
        return [self.running[row] for row in condition.nonzero()[0].tolist()]

    def _release_images(self) -> None:
        for sequence in list(self.with_images):
            assert sequence.media
            sequence.media.release(sequence.computed)
            if sequence.computed >= sequence.media.end:
                self.with_images.remove(sequence)

    def _may_start(self, sequence: Sequence) -> bool:
        """A choice waits until the one before it has computed their images, so that it finds those in the cache."""
        return not sequence.media or self.with_images.isdisjoint(self.requests[sequence.key])

    def _grow_caches(self) -> None:
        """Gives each running sequence room in the cache for its newest token, preempting as needed."""
        state = self._table.running_state()
        if not (growing := self._running_where(state[:, KNOWN] + state[:, PENDING] > state[:, ROOM])):
            return
        for sequence in self.cache.outgrown(growing):
            self._preempt(sequence)
        while full := self.cache.make_room(growing := [each for each in growing if each.slot != NO_SLOT]):
            self._preempt(preemption.when_the_cache_is_full(self.running, full.pool))
        for sequence in growing:
            sequence.state[ROOM] = self.cache.lasts_until(sequence)

    def _free_slots(self) -> None:
        """Preempts as much spare work as it takes for every other sequence to have a slot."""
        wanted = len(self.waiting) - self.waiting.count(SPARE)
        while self.running and self.running[-1].priority == SPARE and len(self.running) + wanted > self.max_sequences:
            self._preempt(self.running[-1])

    def _start_fairly(self, limit: StepLimit) -> None:
        """Starts sequences for the users with the fewest slots, until each has a share of a step to compute.

        Only this preempts for a newcomer. It comes before any span is planned, so no span loses its blocks.
        """
        backlog: dict[Owner, float] = defaultdict(float)
        state, held, may_start = self._table.running_state(), self._table.slots_held, self._may_start
        for sequence in self._running_where(lengths(state) - state[:, COMPUTED] > 1):
            backlog[sequence.owner] += limit.span_work(sequence.computed, sequence.length)
        while firsts := [
            each for each in self.waiting.firsts(held) if backlog[each.owner] < limit.share and may_start(each)
        ]:
            newcomer = firsts[0]
            if self.cache.await_prefix(newcomer):
                backlog[newcomer.owner] = math.inf
                continue
            for victim in self._make_room(newcomer):
                backlog[victim.owner] = math.inf  # so it cannot start again in the newcomer's slot
            has_started = self._start(newcomer)
            backlog[newcomer.owner] += limit.span_work(newcomer.computed, newcomer.length) if has_started else math.inf

    def _make_room(self, newcomer: Sequence) -> list[Sequence]:
        """Preempts other users' sequences, but only if the newcomer can then start. Returns them."""
        running, cache, preempted = self.running, self.cache, []
        while newcomer.priority != SPARE and running and running[-1].priority == SPARE and not cache.fits(newcomer):
            preempted.append(running[-1])
            self._preempt(running[-1])
        is_full = len(running) >= self.max_sequences
        for_a_slot = preemption.for_a_slot(newcomer, running, self._table.slots_held) if is_full else None
        if is_full and not for_a_slot:
            return preempted
        victims = [for_a_slot] if for_a_slot else []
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
        if not sequence or not self._may_start(sequence) or self.cache.await_prefix(sequence):
            return None
        if not self._start(sequence):
            return None
        self._prepare(sequence, 0)
        return sequence

    def _start(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_sequences or not self.cache.allocate(sequence):
            return False
        self.waiting.take(sequence)
        self._table.add(sequence)
        self._to_prepare.add(sequence)
        self.outputs.watch(sequence)
        if sequence.media and sequence.computed < sequence.media.end:
            self.with_images.add(sequence)
        sequence.state[ROOM] = self.cache.lasts_until(sequence)
        sequence.started_at = self._step
        if preemption.is_overdue(sequence, self._step):
            sequence.protected_length = sequence.length + preemption.time_slice(sequence)
        if sequence.processor.cached_tokens is None:  # a hit after a preemption does not count
            sequence.processor.cached_tokens = min(sequence.computed, sequence.prompt_length)
        return True

    def _prepare(self, sequence: Sequence, most_replayed: int) -> int:
        """Finds out whether the sequence can sample in this step. Returns how many stored pieces it replayed."""
        if sequence not in self._to_prepare:
            return 0
        try:
            replayed = sequence.processor.prepare(most_replayed)
            sequence.is_ready = sequence.processor.is_ready()
            if sequence.is_ready and not sequence.processor.grammar:
                self._to_prepare.remove(sequence)
        except SequenceError as error:
            replayed, sequence.is_ready = most_replayed, False
            self.fail(sequence, error)
        return replayed

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.put_back(sequence)
        if sequence.unread:
            self._left_unread.append(sequence)
        if sequence.ran_at >= sequence.started_at:
            sequence.blocked_since = math.inf
        sequence.preempted_at = self._step
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self._table.remove(sequence)
        self._to_prepare.discard(sequence)
        if sequence.media:
            self.with_images.discard(sequence)
            sequence.media.release()
        self.cache.release(sequence)
