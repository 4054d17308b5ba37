"""How users share an engine's slots, its KV cache and the time of its steps."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.fairness import SPARE
from inference.interface.params import SamplingParams
from inference.scheduler.budget import SPARE_DIVISOR, StepLimit
from inference.scheduler.preemption import LEAST_SLICE
from inference.scheduler.scheduler import LINGERING_STEPS, REPLAYED_PER_STEP
from inference.scheduler.sequence import Sequence
from tests.inference.scheduler.test_scheduler import FACTORY, KEYS, add, complete, scheduler_with, step

LIMIT = StepLimit(320, work=320, work_beside_streams=120)


def engine_sized(blocks=3000):
    return scheduler_with(blocks, max_sequences=64, step_tokens=320)


def add_choices(scheduler, prompts, owner, n=1, pieces=(), priority=0, **params):
    choices = [OpenChoice(index, pieces, len(pieces)) for index in range(len(prompts) * n)]
    params = SamplingParams(n=n, **params)
    request = EngineRequest(next(KEYS), list(map(list, prompts)), params, choices, priority, owner, owner)
    sequences = list(map(Sequence, FACTORY.create(request)))
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def run(scheduler, steps):
    for _ in range(steps):
        step(scheduler, LIMIT)


def works_until_done(scheduler, sequences):
    """The work of each step until the sequences have finished."""
    works = []
    while not all(sequence.processor.finish_reason for sequence in sequences):
        plan = scheduler.plan(LIMIT)
        works.append(sum(span.work for span in plan))
        complete(scheduler, plan, lambda sequence: 1)
        assert len(works) < 5000, "they starve"
    return works


def slots(scheduler):
    return Counter(sequence.owner for sequence in scheduler.running)


def different(count, length):
    return [[number] * length for number in range(count)]


FLOODS = {
    "one long n": {"prompts": [[1]], "n": 64},
    "n at a long context": {"prompts": [[1] * 7000], "n": 64},
    "a long prompt": {"prompts": [[1] * 9000] * 2},
    "long prompts that fill the cache": {"prompts": different(20, 7990)},
    "thousands of choices": {"prompts": different(32, 30), "n": 128},
    "short choices": {"prompts": different(32, 30), "n": 128, "max_tokens": 1},
    "prompt logprobs": {"prompts": different(9, 4000), "echoes": ["x"] * 9, "top_logprobs": 1},
    "a higher priority number": {"prompts": [[1]], "n": 128, "priority": 7},
}


@pytest.mark.parametrize("flood", FLOODS.values(), ids=FLOODS)
def test_a_newcomer_gets_a_token_in_every_step_and_the_steps_are_short(flood):
    scheduler = engine_sized()
    add_choices(scheduler, owner="ana", **flood)
    run(scheduler, 60 if "n" in flood and "max_tokens" not in flood else 5)
    works = works_until_done(scheduler, add_choices(scheduler, [range(12)], "ben", max_tokens=8))
    assert len(works) == 8 and LIMIT.share / 2 < min(works) and max(works) < 2.5 * LIMIT.share
    assert scheduler.preemptions <= 1


def test_a_user_who_is_alone_gets_whole_steps_again_soon_after_the_other_has_left():
    scheduler = engine_sized()
    add_choices(scheduler, [[1]], "ana", n=64)
    works_until_done(scheduler, add_choices(scheduler, [[2]], "ben", max_tokens=2))
    assert len(step(scheduler, LIMIT)) <= LIMIT.share
    run(scheduler, LINGERING_STEPS)
    assert len(step(scheduler, LIMIT)) == 64


def test_the_streams_of_a_heavy_user_take_turns_beside_a_light_one():
    scheduler = engine_sized()
    heavy = add_choices(scheduler, [[1]], "ana", n=60)
    add_choices(scheduler, [[2]], "ben")
    run(scheduler, 10)
    assert {sequence for _ in range(3) for sequence in step(scheduler, LIMIT)} >= set(heavy)


def test_long_prompts_of_several_users_advance_evenly_unless_one_has_a_lower_priority_number():
    scheduler = engine_sized()
    prompts = [add_choices(scheduler, [[1] * 4000], owner)[0] for owner in ("ana", "ben", "cy")]
    run(scheduler, 10)
    assert 0 < max(each.computed for each in prompts) < 1.1 * min(each.computed for each in prompts)
    [urgent] = add_choices(scheduler, [[1] * 4000], "dee", priority=-1)
    assert list(step(scheduler, LIMIT)) == [urgent]


def test_heavy_users_end_up_with_about_equal_slots_and_then_preempt_no_more():
    scheduler = engine_sized()
    for owner in "ana", "ben", "cy":
        add_choices(scheduler, [[1]], owner, n=128)
        run(scheduler, 30)
    preemptions = scheduler.preemptions
    run(scheduler, 100)
    assert min(slots(scheduler).values()) >= 19 and len(slots(scheduler)) == 3
    assert scheduler.preemptions == preemptions


def test_a_lower_priority_number_does_not_yield_its_slots():
    scheduler = scheduler_with(max_sequences=4)
    add_choices(scheduler, [[1]], "ana", n=4, priority=-1)
    step(scheduler)
    add_choices(scheduler, [[2]], "ben")
    step(scheduler)
    assert slots(scheduler) == {"ana": 4}


def test_a_newcomer_with_a_long_prompt_takes_blocks_up_to_an_even_share():
    scheduler = engine_sized(blocks=1000)
    add_choices(scheduler, different(64, 900), "ana")
    run(scheduler, 150)
    pool = scheduler.cache.managers[0].pool
    assert pool.free < 100
    [long] = add_choices(scheduler, [[99] * 6000], "ben")
    assert long in step(scheduler, LIMIT)
    assert pool.held_by("ana") > 550


def test_when_the_cache_runs_out_the_heaviest_user_is_preempted_and_not_the_newest():
    scheduler = scheduler_with(blocks=12)
    add_choices(scheduler, different(3, 40), "ana", max_tokens=50)
    run(scheduler, 3)
    assert len(works_until_done(scheduler, add_choices(scheduler, [[9]], "ben", max_tokens=40))) == 40
    assert scheduler.preemptions > 0


def test_a_sequence_that_needs_the_whole_cache_yields_to_short_calls_and_still_finishes():
    scheduler = scheduler_with(blocks=20, step_tokens=320)
    [large] = add_choices(scheduler, [[1] * 310], "ana", max_tokens=10)
    run(scheduler, 3)
    for number in range(2 * LEAST_SLICE):
        add_choices(scheduler, [[2]], "ben", max_tokens=3)  # the calls overlap, so some block is always theirs
        ran = step(scheduler, LIMIT)
        assert number >= LEAST_SLICE or large not in ran
    assert large.processor.finish_reason == "length" and scheduler.preemptions < 5


def test_a_stream_is_not_interrupted_for_a_later_sequence_that_cannot_fit_beside_it():
    scheduler = scheduler_with(blocks=100, step_tokens=320)
    stream = add_choices(scheduler, [[2]], "ben", max_tokens=2 * LEAST_SLICE)
    step(scheduler)
    large = add_choices(scheduler, [[1] * 1590], "ana", max_tokens=10)
    assert len(works_until_done(scheduler, stream)) == 2 * LEAST_SLICE - 1
    works_until_done(scheduler, large)
    assert scheduler.preemptions == 0


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("shares_prefixes", [False, True])
def test_users_who_compete_for_a_small_cache_do_not_preempt_each_other_again_and_again(seed, shares_prefixes):
    rng, scheduler, sequences = random.Random(seed), scheduler_with(blocks=20, max_sequences=32), []
    for _ in range(10):
        prompt = [rng.randrange(2)] * rng.choice([1, 20, 100, 200])
        new = add_choices(scheduler, [prompt], rng.choice("abcd"), rng.choice([1, 8]), max_tokens=rng.randrange(1, 60))
        for sequence in new:
            sequence.cache_scope = "" if shares_prefixes else sequence.cache_scope
        sequences += new
        run(scheduler, 6)
    works_until_done(scheduler, sequences)
    assert scheduler.preemptions < 2 * len(sequences)


def test_choices_that_wait_are_never_visited(monkeypatch):
    scheduler = engine_sized()
    sequences = add_choices(scheduler, different(32, 30), "ana", n=128, stop=["x"], tools=[{}])
    monkeypatch.setattr(type(scheduler.waiting), "__iter__", None)
    for _ in range(20):
        step(scheduler, LIMIT)
        scheduler.capacity()
    assert sum(bool(sequence._tokens) for sequence in sequences) <= 65
    assert sum("parser" in vars(sequence.processor) for sequence in sequences) == 64
    scheduler.abort(sequences[0].key)
    assert (len(scheduler), scheduler.cache.used_tokens) == (0, 0)


def test_stored_pieces_are_replayed_a_few_in_each_step_and_before_anything_is_sampled(monkeypatch):
    scheduler, replayed = engine_sized(), []
    sequences = add_choices(scheduler, [[1]], "ana", n=16, pieces=[0] * 400, max_tokens=401)
    monkeypatch.setattr("inference.text.detokenizer.Detokenizer.push", lambda self, token: replayed.append(token) or "")
    while len(scheduler):
        replayed.clear()
        step(scheduler, LIMIT)
        assert replayed.count(0) <= REPLAYED_PER_STEP
    assert [sequence.processor.token_count for sequence in sequences] == [401] * 16


def test_sequences_whose_grammar_is_not_ready_compute_their_prompts_and_keep_nobody_out(monkeypatch):
    grammar = SimpleNamespace(is_ready=False, accept=lambda token: False)
    monkeypatch.setattr(FACTORY, "grammar", lambda request: request.params.schema and grammar)
    scheduler = scheduler_with(max_sequences=4)
    stalled = add_choices(scheduler, [range(20)], "ana", n=4, schema={"type": "string"}, max_tokens=2)
    run(scheduler, 3)
    assert ([sequence.computed for sequence in stalled], len(scheduler.plan())) == ([19] * 4, 0)
    assert len(works_until_done(scheduler, add_choices(scheduler, [[2]], "ben", n=2, max_tokens=3))) == 3
    grammar.is_ready = True
    works_until_done(scheduler, stalled)


class Panic(BaseException):
    """As a Rust library raises it."""


@pytest.mark.parametrize("pieces", [(), (0, 0)], ids=["new", "resumed"])
@pytest.mark.parametrize("part", ["parser", "grammar", "read"])
def test_an_error_in_one_sequences_output_fails_only_its_request(monkeypatch, part, pieces):
    def panic(*given):
        raise Panic("it quotes the output")

    scheduler = scheduler_with()
    good = add(scheduler, [1], max_tokens=3)
    step(scheduler)
    monkeypatch.setattr(*(("inference.text.parsers.Parser.read",) if part == "read" else (FACTORY, part)), panic)
    [bad, _] = add_choices(scheduler, [[1]], "ana", n=2, pieces=pieces, tools=[{}])
    plan = scheduler.plan()
    scheduler.record(plan)
    sampled = [span.sequence for span in plan if span.samples]
    outputs, [failure] = scheduler.accept(sampled, [0] * len(sampled))
    assert ([output.key for output in outputs], scheduler.running) == ([good.key], [good])
    assert (failure.key, failure.kind, failure.code) == (bad.key, "final", "engine_error")
    assert "Panic" in failure.message and "quotes" not in failure.message


@pytest.mark.parametrize("blocks", [3000, 64 * 5], ids=["slots", "blocks"])
def test_spare_work_is_invisible_to_a_request_and_fills_only_short_steps(blocks):
    scheduler, idle = engine_sized(blocks), engine_sized(blocks)
    spare = add_choices(scheduler, different(64, 30), "batch", priority=SPARE, max_tokens=2000)
    for _ in range(150):
        assert sum(span.tokens for span in step_plan(scheduler)) <= LIMIT.share
    assert replace(scheduler.capacity(), spare=0) == replace(idle.capacity(), spare=0)
    assert scheduler.capacity().spare <= 0 < idle.capacity().spare

    [live] = add_choices(scheduler, [[99] * 300], "batch's owner", max_tokens=5)
    assert [(span.sequence, span.tokens) for span in step_plan(scheduler)] == [(live, 300)]
    plan = step_plan(scheduler)
    assert plan.sampling[0] is live and 1 < sum(span.tokens for span in plan) <= LIMIT.share // SPARE_DIVISOR
    before = sum(sequence.processor.token_count for sequence in spare)
    run(scheduler, 50)
    assert live.processor.finish_reason and sum(sequence.processor.token_count for sequence in spare) > before


def step_plan(scheduler):
    plan = scheduler.plan(LIMIT)
    complete(scheduler, plan, lambda sequence: 1)
    return plan
