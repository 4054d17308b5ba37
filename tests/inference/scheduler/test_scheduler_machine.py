"""Random histories of the scheduler, on a simulated KV cache whose every slot remembers what was written to it."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from inference.scheduler.blocks import BLOCK_SIZE, blocks_for
from tests.inference.scheduler.test_scheduler import add, scheduler_with

BLOCKS, SEQUENCES, STEP_TOKENS = 12, 4, 24
MOST_STEPS_PER_SEQUENCE = 200  # several times what one needs alone, so more would be thrashing


def slot(sequence, position):
    return sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE


def meaning(sequence, position):
    """A token's keys and values depend on all that comes before it."""
    pending = [len(sequence.tokens) % 2]
    return sequence.cache_scope, (sequence.tokens + pending)[: position + 1]


class Scheduling(RuleBasedStateMachine):
    def __init__(self, seen):
        super().__init__()
        self.scheduler = scheduler_with(BLOCKS, SEQUENCES, STEP_TOKENS)
        self.cache, self.live, self.seen = {}, [], seen
        self.pending_steps = []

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

    @precondition(lambda self: self.live)
    @rule(steps=st.integers(1, 12), overlap=st.booleans())
    def step(self, steps, overlap):
        for _ in range(steps):
            before, firsts = list(self.scheduler.running), self.scheduler.waiting.firsts()
            plan = self.scheduler.plan()
            self.check_fairness(plan, before, firsts)
            assert bool(plan) == bool(self.live) or any(self.pending_steps)
            assert sum(span.end - span.start for span in plan) <= STEP_TOKENS
            for span in plan:
                self.cache |= {
                    slot(span.sequence, at): meaning(span.sequence, at) for at in range(span.start, span.end)
                }
            for span in plan:
                assert all(self.cache[slot(span.sequence, at)] == meaning(span.sequence, at) for at in range(span.end))
                if span.sequence.processor.cached_tokens:
                    self.seen.add("reused")
            self.scheduler.record(plan)
            self.pending_steps.append([span.sequence for span in plan if span.samples])
            while len(self.pending_steps) > overlap:
                finished = self.pending_steps.pop(0)
                self.scheduler.accept(finished, [len(sequence.tokens) % 2 for sequence in finished])
            self.live = [sequence for sequence in self.live if not sequence.processor.finish_reason]
        if self.scheduler.preemptions:
            self.seen.add("preempted")

    def check_fairness(self, plan, before, firsts):
        running, pool = self.scheduler.running, self.scheduler.pool
        places, served = Counter(each.owner for each in running), {span.sequence.owner for span in plan}
        assert all(span.sequence in running for span in plan)
        assert served >= {each.owner for each in running if each.uncomputed == 1}, "a user's streams got nothing"
        if len(places) > 1 and any(each not in running for each in before):
            self.seen.add("yielded")
        for newcomer in self.scheduler.waiting.firsts():
            is_new = all(each.owner != newcomer.owner for each in [*before, *running])
            could_yield = [
                each for each in running if places[each.owner] > 1 and each.priority >= newcomer.priority
                and not each.protected_length and each in before
            ]  # fmt: skip
            if is_new and newcomer in firsts and pool.fits(newcomer) and set(before) <= set(running):
                assert not could_yield, "a newcomer was kept out"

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
        self.scheduler.pool.reset_prefix_cache()

    @precondition(lambda self: self.live)
    @rule()
    def run_out_of_memory(self):
        plan = self.scheduler.plan()
        self.cache |= {slot(span.sequence, at): "half written" for span in plan for at in range(span.start, span.end)}
        self.scheduler.preemptions -= len(self.scheduler.running)
        self.scheduler.undo(plan)

    @invariant()
    def every_block_is_free_or_held(self):
        running, waiting = self.scheduler.running, list(self.scheduler.waiting)
        assert Counter(running + waiting) == Counter(self.live)
        assert len(running) <= SEQUENCES
        assert all(blocks_for(each.computed) <= len(set(each.blocks)) == len(each.blocks) for each in running)
        assert not any(each.blocks for each in waiting)
        assert self.scheduler.pool.free + len({block for each in running for block in each.blocks}) == BLOCKS
        for owner in range(3):
            held = {block for each in running if each.owner == owner for block in each.blocks}
            assert self.scheduler.pool.held_by(owner) == len(held)

    def teardown(self):
        for _ in range(MOST_STEPS_PER_SEQUENCE * len(self.live)):
            if self.live:
                self.step(1, overlap=False)
        assert (self.scheduler.pool.free, self.scheduler.requests) == (BLOCKS, {})


def test_any_history_reads_only_its_own_tokens_ends_and_leaks_no_block():
    seen = set()
    run_state_machine_as_test(
        lambda: Scheduling(seen), settings=settings(settings.get_profile("seeded"), max_examples=60)
    )
    assert seen == {"reused", "preempted", "yielded"}
