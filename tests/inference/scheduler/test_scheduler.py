import random

import pytest

from inference.interface.params import SamplingParams
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import Sequence


class NoText:
    held, stopped = "", False

    def push(self, token):
        return ""

    def release(self):
        return ""


def scheduler_with(blocks=100, max_sequences=8, step_tokens=64):
    return Scheduler(BlockPool(blocks), max_sequences=max_sequences, step_tokens=step_tokens)


def add(scheduler, prompt, max_tokens=100, **placing):
    sequence = Sequence(None, list(prompt), SamplingParams(max_tokens=max_tokens), NoText(), max_length=999, **placing)
    scheduler.add(sequence)
    return sequence


def land(scheduler, plan, draw):
    scheduler.record(plan)
    sequences = [span.sequence for span in plan if span.samples]
    scheduler.accept(sequences, list(map(draw, sequences)))


def step(scheduler):
    plan = scheduler.plan()
    land(scheduler, plan, lambda sequence: 1)
    return {span.sequence: span.end - span.start for span in plan}


def test_a_long_prompt_is_chunked_and_never_stops_a_stream():
    scheduler = scheduler_with(step_tokens=32)
    stream = add(scheduler, [1])
    step(scheduler)
    long = add(scheduler, range(70))
    assert [step(scheduler) for _ in range(3)] == [{stream: 1, long: size} for size in (31, 31, 8)]


def test_a_sequence_dropped_in_its_prefill_gets_no_further_chunk():
    scheduler = scheduler_with(step_tokens=32)
    long = add(scheduler, range(200))
    step(scheduler)
    scheduler.remove(long)
    assert step(scheduler) == {}
    assert scheduler.pool.free == scheduler.pool.total


def test_the_lower_priority_number_starts_first():
    scheduler = scheduler_with(max_sequences=1)
    order = [add(scheduler, [1], max_tokens=1, priority=priority) for priority in (5, -1, 5, 0)]
    assert [next(iter(step(scheduler))) for _ in order] == [order[1], order[3], order[0], order[2]]


def test_a_full_cache_preempts_the_last_in_rank():
    scheduler = scheduler_with(blocks=2)
    humble = add(scheduler, range(15), priority=1)
    step(scheduler)
    urgent = add(scheduler, range(100, 116))
    step(scheduler)
    assert step(scheduler) == {urgent: 1}
    assert list(scheduler.waiting) == [humble]
    assert humble.generated == 2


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
    assert (len(touched), sequence.cached_tokens) == (7, 32)


def test_a_full_engine_has_room_only_for_what_outranks_its_waiting_sequences():
    scheduler = scheduler_with(max_sequences=1)
    add(scheduler, [1])
    step(scheduler)
    assert not scheduler.room().admits(-1, 1)
    add(scheduler, [1], priority=3)
    assert scheduler.room().admits(2, 1)
    assert not scheduler.room().admits(3, 1)


@pytest.mark.parametrize("seed", range(10))
def test_under_random_load_every_sequence_reads_its_own_tokens_and_no_block_leaks(seed):
    chance = random.Random(seed)
    scheduler = scheduler_with(blocks=12, max_sequences=5, step_tokens=24)
    cache, sequences = {}, []

    def slot(sequence, position):
        return sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE

    for turn in range(5000):
        if turn < 300 and chance.random() < 0.2:
            prompt = [chance.randrange(2)] * chance.randrange(60) + [chance.randrange(9)]
            sequences.append(add(scheduler, prompt, chance.randrange(1, 60), priority=chance.randrange(3)))
        if turn < 300 and sequences and chance.random() < 0.05:
            scheduler.remove(sequences.pop(chance.randrange(len(sequences))))
        plan = scheduler.plan()
        assert sum(span.end - span.start for span in plan) <= 24
        for span in plan:
            cache |= {slot(span.sequence, at): span.sequence.tokens[: at + 1] for at in range(span.start, span.end)}
        for span in plan:
            assert all(cache[slot(span.sequence, at)] == span.sequence.tokens[: at + 1] for at in range(span.end))
        land(scheduler, plan, lambda sequence: chance.randrange(2))
    assert all(sequence.finish_reason == "length" for sequence in sequences)
    assert scheduler.pool.free == 12
    assert scheduler.preemptions > 0
