"""Random histories of the scheduler, on a simulated KV cache whose every slot remembers what was written to it."""

import math
from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from inference.scheduler.blocks import BLOCK_SIZE, BlockPool, blocks_for
from inference.scheduler.managers import WindowManager
from inference.scheduler.metadata import NO_SAVE, build_metadata
from inference.scheduler.plan import Plan
from inference.scheduler.recurrent import StateManager
from inference.scheduler.speculation import DraftLimit
from tests.inference.scheduler.test_scheduler import add, scheduler_with

BLOCKS, WINDOW_BLOCKS, SEQUENCES, STEP_TOKENS = 12, 6, 4, 24
MOST_STEPS_PER_SEQUENCE = 200  # several times what one needs alone, so more would be thrashing


def slot(table, position):
    return table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


def next_token(length):
    return length % 2


class Drafter:
    """Its first two drafts are right."""

    def follow(self, tokens, prompt_length):
        self.length = len(tokens)

    def draft(self, pending, most, least_chance):
        return [next_token(self.length + pending + at) + (at > 1) for at in range(most)], most


class Scheduling(RuleBasedStateMachine):
    def __init__(self, seen, window, switch, saved_states):
        super().__init__()
        windows = window and WindowManager(BlockPool(WINDOW_BLOCKS), window, ahead=4)
        self.states = None if saved_states is None else StateManager(BlockPool(SEQUENCES + saved_states), interval=2)
        cache = {"windows": windows, "rope_switch": switch, "states": self.states}
        self.scheduler = scheduler_with(BLOCKS, SEQUENCES, STEP_TOKENS, **cache)
        self.window, self.switch = window, switch or math.inf
        self.cache, self.live, self.seen = {}, [], seen
        self.pending_steps, self.kept_out = [], []

    @rule(
        parts=st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 15, 16, 17])), min_size=1, max_size=4),
        max_tokens=st.integers(1, 50),
        priority=st.integers(0, 1),
        scope=st.sampled_from("ab"),
        owner=st.integers(0, 2),
        count=st.sampled_from([1, 1, 5]),
    )
    def arrive(self, parts, max_tokens, priority, scope, owner, count):
        prompt = [token for token, length in parts for _ in range(length)]
        fields = {"priority": priority, "cache_scope": scope, "owner": owner}
        self.live += [add(self.scheduler, prompt, max_tokens, **fields) for _ in range(count)]
        for sequence in self.live:
            sequence.drafter = Drafter()

    @precondition(lambda self: self.live)
    @rule(steps=st.integers(1, 12), overlap=st.booleans(), drafts=st.booleans())
    def step(self, steps, overlap, drafts=False):
        for _ in range(steps):
            before, firsts = list(self.scheduler.running), self.scheduler.waiting.firsts()
            plan = self.scheduler.plan()
            self.check_fairness(plan, before, firsts)
            assert bool(plan) == bool(self.live) or any(self.pending_steps)
            if drafts and not self.states:
                plan = self.scheduler.with_drafts(plan, DraftLimit(STEP_TOKENS, 99, 0), STEP_TOKENS)
            assert sum(span.tokens for span in plan) <= STEP_TOKENS
            self.compute(plan)
            self.scheduler.record(plan)
            self.pending_steps.append([span.sequence for span in plan if span.samples])
            while len(self.pending_steps) > (overlap and not any(span.draft for span in plan)):
                self.accept(self.pending_steps.pop(0))
            for span in plan:
                self.verify(span)
            self.live = [sequence for sequence in self.live if not sequence.processor.finish_reason]
        if self.scheduler.preemptions:
            self.seen.add("preempted")

    def compute(self, plan):
        """Stores all of the step's tokens where its metadata says, and then reads what each span attends to."""
        batch, reads = build_metadata(plan, None, bool(self.states)), []
        if self.states:
            self.recur(plan, batch)
        spans = sorted(plan, key=lambda span: span.tokens > 1)
        for span, (row, length, table) in zip(spans, batch.query_tiles.tolist(), strict=True):
            sequence, end = span.sequence, span.start + length
            tokens = [*sequence.tokens, next_token(len(sequence.tokens))][: span.end] + list(span.draft)
            is_long = sequence.length + len(span.draft) > self.switch
            assert batch.rope_positions[row] == span.start + (self.switch if is_long else 0)
            kinds = [("full", batch.slots, batch.blocks, 0)]
            if self.window:
                kinds += [("window", batch.window_slots, batch.window_blocks, max(0, span.start + 1 - self.window))]
            for kind, slots, blocks, first in kinds:
                # A token's keys and values depend on all that comes before it, and on the angles.
                meanings = {at: (sequence.cache_scope, is_long, tokens[: at + 1]) for at in range(first, end)}
                self.cache |= {(kind, slots[row + at - span.start]): meanings[at] for at in range(span.start, end)}
                reads += [((kind, slot(blocks[table:], at)), meaning) for at, meaning in meanings.items()]
            if sequence.processor.cached_tokens:
                self.seen.add("reused")
        assert all(self.cache[place] == meaning for place, meaning in reads)

    def recur(self, plan, batch):
        """A state stands for all of the tokens that it has seen."""
        for saved, own in plan.restores:
            self.cache["state", own] = self.cache["state", saved]
        written = [*batch.state_spans[:, 2], *batch.saves[batch.saves != NO_SAVE]]
        assert len(set(written)) == len(written)
        spans = sorted(plan, key=lambda span: span.tokens > 1)
        for span, (row, length, own) in zip(spans, batch.state_spans.tolist(), strict=True):
            scope, tokens = span.sequence.cache_scope, [*span.sequence.tokens, next_token(len(span.sequence.tokens))]
            assert not span.start or self.cache["state", own] == (scope, tokens[: span.start])
            self.cache["state", own] = scope, tokens[: span.end]
            for position, saved in enumerate(batch.saves[row : row + length].tolist(), span.start):
                self.cache["state", saved] = scope, tokens[:position]

    def accept(self, sequences):
        self.scheduler.accept(sequences, [next_token(len(sequence.tokens)) for sequence in sequences])

    def verify(self, span):
        for token in span.draft:
            if not (confirmed := self.scheduler.confirm(span.sequence, token)):
                self.seen.add("rejected")
                break
            self.scheduler.record(Plan([confirmed]))
            self.accept([span.sequence])

    def check_fairness(self, plan, before, firsts):
        running, cache = self.scheduler.running, self.scheduler.cache
        slots, served = Counter(each.owner for each in running), {span.sequence.owner for span in plan}
        assert all(span.sequence in running for span in plan)
        assert served >= {each.owner for each in running if each.uncomputed == 1}, "a user's streams got nothing"
        if len(slots) > 1 and any(each not in running for each in before):
            self.seen.add("yielded")
        kept_out, self.kept_out = self.kept_out, []
        for newcomer in self.scheduler.waiting.firsts():
            is_new = all(each.owner != newcomer.owner for each in [*before, *running])
            could_yield = [
                each for each in running if slots[each.owner] > 1 and each.priority >= newcomer.priority
                and not each.protected_length and each in before
            ]  # fmt: skip
            if is_new and newcomer in firsts and cache.fits(newcomer) and set(before) <= set(running):
                # The plan itself may have cached the window or the state that it lacked. Then it starts a step later.
                may_be_late = self.window or self.states
                assert not could_yield or (may_be_late and newcomer not in kept_out), "a newcomer was kept out"
                self.kept_out += [newcomer] * bool(could_yield)

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 99))
    def abort(self, pick):
        self.scheduler.abort(self.live.pop(pick % len(self.live)).key)

    @precondition(lambda self: self.live)
    @rule()
    def fail_a_step(self):
        for span in self.scheduler.plan():
            self.scheduler.remove(span.sequence)
            self.live.remove(span.sequence)
        self.scheduler.cache.reset_prefix_cache()

    @precondition(lambda self: self.live)
    @rule()
    def run_out_of_memory(self):
        plan = self.scheduler.plan()
        batch = build_metadata(plan, None)
        for kind, slots in ("full", batch.slots), ("window", batch.window_slots):
            self.cache |= {(kind, each): "half written" for each in slots}
        self.cache |= {("state", save.slot): "half written" for save in plan.saves}
        self.scheduler.preemptions -= len(self.scheduler.running)
        self.scheduler.undo(plan)

    @invariant()
    def every_block_is_free_or_held(self):
        running, waiting = self.scheduler.running, list(self.scheduler.waiting)
        assert Counter(running + waiting) == Counter(self.live)
        assert len(running) <= SEQUENCES
        assert all(blocks_for(each.computed) <= len(set(each.blocks)) == len(each.blocks) for each in running)
        assert not any(each.blocks or each.window_blocks for each in waiting)
        assert not self.states or self.states.pool.free + len(running) == self.states.pool.total
        for manager in self.scheduler.cache.managers:
            pool = manager.pool
            assert pool.free + len({block for each in running for block in manager.held(each)}) == pool.total
            for owner in range(3):
                held = {block for each in running if each.owner == owner for block in manager.held(each)}
                assert pool.held_by(owner) == len(held)

    def teardown(self):
        for _ in range(MOST_STEPS_PER_SEQUENCE * len(self.live)):
            if self.live:
                self.step(1, overlap=False)
        assert (self.scheduler.cache.used_tokens, self.scheduler.requests) == (0, {})


@pytest.mark.parametrize(
    ("window", "switch", "saved_states"),
    [
        (None, None, None),
        (20, 40, None),
        *(pytest.param(window, None, None, marks=pytest.mark.slow) for window in (1, 16, 17, 33)),
        pytest.param(None, None, 2, marks=pytest.mark.slow),
    ],
)
def test_any_history_reads_only_its_own_tokens_ends_and_leaks_no_block(window, switch, saved_states):
    seen = set()
    # Shrinking a history that fails would take minutes.
    options = settings(settings.get_profile("seeded"), max_examples=60, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Scheduling(seen, window, switch, saved_states), settings=options)
    assert seen == {"reused", "preempted", "yielded", *["rejected"] * (saved_states is None)}
