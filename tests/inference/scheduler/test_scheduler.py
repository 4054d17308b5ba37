import itertools
import random

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.params import SamplingParams
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.scheduler import LEAST_CHUNK, RECOVERY_STEPS, STEP_SECONDS, Scheduler, StepBudget
from inference.scheduler.sequence import Sequence
from inference.text.processor import ProcessorFactory

FACTORY = ProcessorFactory(Tokenizer(WordLevel({"a": 0}, "a")), ModelCard(999, 999, [], {}, None, {}, []))
KEYS = map(str, itertools.count())


def scheduler_with(blocks=100, max_sequences=8, step_tokens=64):
    return Scheduler(BlockPool(blocks), max_sequences=max_sequences, step_tokens=step_tokens)


def add(scheduler, prompt, max_tokens=100, **fields):
    request = EngineRequest(next(KEYS), [list(prompt)], SamplingParams(max_tokens=max_tokens), **fields)
    sequence = Sequence(*FACTORY.create(request))
    scheduler.add(sequence)
    return sequence


def complete(scheduler, plan, draw):
    scheduler.record(plan)
    sequences = [span.sequence for span in plan if span.samples]
    scheduler.accept(sequences, list(map(draw, sequences)))


def step(scheduler):
    plan = scheduler.plan()
    complete(scheduler, plan, lambda sequence: 1)
    return {span.sequence: span.end - span.start for span in plan}


def test_a_long_prompt_is_chunked_and_never_stops_a_stream():
    scheduler = scheduler_with(step_tokens=32)
    stream = add(scheduler, [1])
    step(scheduler)
    long = add(scheduler, range(70))
    assert [step(scheduler) for _ in range(3)] == [{stream: 1, long: size} for size in (31, 31, 8)]


def test_a_sequence_aborted_in_its_prefill_gets_no_further_chunk():
    scheduler = scheduler_with(step_tokens=32)
    long = add(scheduler, range(200))
    step(scheduler)
    scheduler.abort(long.key)
    assert step(scheduler) == {}
    assert scheduler.pool.free == scheduler.pool.total


def test_the_lower_priority_number_starts_first():
    scheduler = scheduler_with(max_sequences=1)
    order = [add(scheduler, [1], max_tokens=1, priority=priority) for priority in (5, -1, 5, 0)]
    assert [next(iter(step(scheduler))) for _ in order] == [order[1], order[3], order[0], order[2]]


def test_a_full_cache_preempts_the_last_in_rank():
    scheduler = scheduler_with(blocks=2)
    unimportant = add(scheduler, range(15), priority=1)
    step(scheduler)
    urgent = add(scheduler, range(100, 116))
    step(scheduler)
    assert step(scheduler) == {urgent: 1}
    assert list(scheduler.waiting) == [unimportant]
    assert unimportant.processor.token_count == 2


@pytest.mark.parametrize(("scope", "cached"), [("ana", 32), ("ben", 0)])
def test_a_prefix_is_reused_only_within_its_scope(scope, cached):
    scheduler = scheduler_with()
    add(scheduler, range(40), max_tokens=1, cache_scope="ana")
    step(scheduler)
    second = add(scheduler, range(40), cache_scope=scope)
    assert step(scheduler) == {second: 40 - cached}


def test_old_prefixes_give_way_before_more_of_the_cache_is_touched():
    scheduler, touched = Scheduler(BlockPool(100, most_idle=4), max_sequences=1, step_tokens=64), set()
    for token in [*range(30), 29]:
        sequence = add(scheduler, [token] * 33, max_tokens=2)
        step(scheduler)
        touched |= set(sequence.blocks)
        step(scheduler)
    assert (len(touched), sequence.processor.cached_tokens) == (7, 32)


def test_a_full_engine_admits_only_what_outranks_its_waiting_sequences():
    scheduler = scheduler_with(max_sequences=1)
    add(scheduler, [1])
    step(scheduler)
    assert not scheduler.capacity().admits(-1, 1)
    add(scheduler, [1], priority=3)
    assert scheduler.capacity().admits(2, 1)
    assert not scheduler.capacity().admits(3, 1)


@pytest.mark.parametrize("seed", range(10))
def test_under_random_load_every_sequence_reads_its_own_tokens_and_no_block_leaks(seed):
    rng = random.Random(seed)
    scheduler = scheduler_with(blocks=12, max_sequences=5, step_tokens=24)
    cache, sequences = {}, []

    def slot(sequence, position):
        return sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE

    for number in range(5000):
        if number >= 300 and not len(scheduler):
            break
        if number < 300 and rng.random() < 0.2:
            prompt = [rng.randrange(2)] * rng.randrange(60) + [rng.randrange(9)]
            sequences.append(add(scheduler, prompt, rng.randrange(1, 60), priority=rng.randrange(3)))
        if number < 300 and sequences and rng.random() < 0.05:
            scheduler.abort(sequences.pop(rng.randrange(len(sequences))).key)
        plan = scheduler.plan()
        assert sum(span.end - span.start for span in plan) <= 24
        for span in plan:
            cache |= {slot(span.sequence, at): span.sequence.tokens[: at + 1] for at in range(span.start, span.end)}
        for span in plan:
            assert all(cache[slot(span.sequence, at)] == span.sequence.tokens[: at + 1] for at in range(span.end))
        complete(scheduler, plan, lambda sequence: rng.randrange(2))
    assert all(sequence.processor.finish_reason == "length" for sequence in sequences)
    assert scheduler.pool.free == 12
    assert scheduler.preemptions > 0


def beside_a_stream(prompt_tokens, tokens_per_step_seconds):
    """The limit that is set after a step of 100 tokens has shown the machine's speed."""
    scheduler, budget = scheduler_with(step_tokens=500), StepBudget(timed=True)
    add(scheduler, range(100))
    plan = scheduler.plan()
    budget.record(plan, 100 * STEP_SECONDS / tokens_per_step_seconds)
    complete(scheduler, plan, lambda sequence: 1)
    add(scheduler, range(prompt_tokens))
    return budget.limit(scheduler)


def test_chunks_beside_a_stream_shrink_with_the_machine_and_the_context():
    assert beside_a_stream(100, 10_000) == 500
    assert 199 <= beside_a_stream(100, 200) <= 200
    assert beside_a_stream(900, 200) < 170
    assert beside_a_stream(100, 1) == 1 + LEAST_CHUNK


def test_a_prompt_that_keeps_nobody_waiting_gets_the_whole_budget():
    scheduler = scheduler_with(step_tokens=500)
    add(scheduler, range(900))
    assert StepBudget(timed=True).limit(scheduler) == 500


def test_steps_grow_again_after_memory_has_run_out():
    scheduler, budget = scheduler_with(step_tokens=64), StepBudget(timed=False)
    add(scheduler, range(40))
    plan, limits = scheduler.plan(), []
    assert budget.back_off(plan)
    for _ in range(3 * RECOVERY_STEPS):
        limits.append(budget.limit(scheduler))
        budget.record(plan, 1)
    assert limits[::RECOVERY_STEPS] == [20, 40, 64]
