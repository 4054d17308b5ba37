import itertools
import random

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.params import SamplingParams
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.budget import LEAST_CHUNK, RECOVERY_STEPS, STEP_SECONDS, StepSizer
from inference.scheduler.cache import KVCache
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import Sequence
from inference.text.processor import ProcessorFactory

FACTORY = ProcessorFactory(Tokenizer(WordLevel({"a": 0}, "a")), ModelCard(9999, 999, [], {}, None, {}, []))
KEYS = map(str, itertools.count())


def scheduler_with(blocks=100, max_sequences=8, step_tokens=64, **cache):
    return Scheduler(KVCache(BlockPool(blocks), **cache), max_sequences=max_sequences, step_tokens=step_tokens)


def add(scheduler, prompt, max_tokens=100, **fields):
    request = EngineRequest(next(KEYS), [list(prompt)], SamplingParams(max_tokens=max_tokens), **fields)
    sequence = Sequence(*FACTORY.create(request))
    scheduler.add(sequence)
    return sequence


def complete(scheduler, plan, draw):
    scheduler.record(plan)
    sequences = [span.sequence for span in plan if span.samples]
    scheduler.accept(sequences, list(map(draw, sequences)))


def step(scheduler, limit=None):
    plan = scheduler.plan(limit)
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
    assert scheduler.cache.used_tokens == 0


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
    scheduler, touched = Scheduler(KVCache(BlockPool(100, most_idle=4)), max_sequences=1, step_tokens=64), set()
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
    assert scheduler.cache.used_tokens == 0
    assert scheduler.preemptions > 0


def chunk_beside_a_stream(computed, work_per_step_seconds):
    scheduler, sizer = scheduler_with(blocks=999, step_tokens=500), StepSizer(on_cpu=True)
    sizer.record(100, 100, 100 * STEP_SECONDS / work_per_step_seconds)
    add(scheduler, [1])
    long = add(scheduler, range(9000))
    while step(scheduler) and long.computed < computed:
        pass
    return step(scheduler, sizer.limit(500))[long]


def test_chunks_beside_a_stream_shrink_with_the_machine_and_the_context():
    assert chunk_beside_a_stream(0, 10_000) > 350
    assert 150 < chunk_beside_a_stream(0, 200) < 200
    assert chunk_beside_a_stream(4096, 200) < 100
    assert LEAST_CHUNK * 0.75 < chunk_beside_a_stream(0, 1) <= LEAST_CHUNK


@pytest.mark.parametrize(("on_cpu", "last_chunk"), [(True, range(90, 120)), (False, [500])])
def test_a_prompt_alone_gets_the_whole_step_which_on_a_cpu_never_takes_longer_than_the_first(on_cpu, last_chunk):
    scheduler, limit = scheduler_with(blocks=999, step_tokens=500), StepSizer(on_cpu).limit(500)
    long, chunks = add(scheduler, range(9000)), []
    while long.computed < 8000:
        chunks.append(step(scheduler, limit)[long])
    assert chunks[0] == 500 and chunks[-1] in last_chunk


def test_steps_grow_again_after_memory_has_run_out():
    sizer, limits = StepSizer(on_cpu=False), []
    assert sizer.back_off(40)
    for _ in range(3 * RECOVERY_STEPS):
        limits.append(sizer.limit(64).tokens)
        sizer.record(0, 1, 1)
    assert limits[::RECOVERY_STEPS] == [20, 40, 64]
