"""Layers with a window hold few blocks, and the prefix cache still has the windows that later prompts need."""

import pytest

from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.managers import WindowManager
from tests.inference.scheduler.test_scheduler import add, scheduler_with, step

WINDOW = 64


def windowed(window_blocks=60, **sizes):
    windows = WindowManager(BlockPool(window_blocks), WINDOW, ahead=BLOCK_SIZE)
    return scheduler_with(**{"blocks": 2000, "step_tokens": 128} | sizes, windows=windows), windows.pool


def text(name, length):
    return [name, *[7] * (length - 1)]


def run(scheduler, *prompts, max_tokens=1, **fields):
    sequences = [add(scheduler, prompt, max_tokens, **fields) for prompt in prompts]
    while len(scheduler):
        assert step(scheduler)
    return sequences


def test_the_smallest_pool_runs_a_sequence_of_any_length():
    scheduler, pool = windowed(WindowManager.most_tokens(WINDOW, BLOCK_SIZE) // BLOCK_SIZE)
    [sequence] = run(scheduler, text(1, 3000), max_tokens=200)
    assert (sequence.processor.token_count, scheduler.preemptions, pool.free) == (200, 0, 6)


def test_a_prompt_gets_whole_chunks_and_a_stream_keeps_only_its_window():
    scheduler, pool = windowed()
    sequence = add(scheduler, text(1, 1280))
    assert [step(scheduler)[sequence] for _ in range(11)] == [128] * 10 + [1]
    assert pool.total - pool.free == WINDOW // BLOCK_SIZE + 1


def test_sequences_run_together_though_the_pool_could_not_hold_one_of_them_whole():
    scheduler, _ = windowed()
    sequences = [add(scheduler, text(name, 1000), 200) for name in range(8)]
    for _ in range(80):
        ran = step(scheduler)
    assert (ran, scheduler.preemptions) == (dict.fromkeys(sequences, 1), 0)


@pytest.mark.parametrize(("reply_is_kept", "cached"), [(True, 1296), (False, 992)])
def test_the_next_turn_hits_even_after_a_long_prompt_of_another_user(reply_is_kept, cached):
    scheduler, _ = windowed()
    [first] = run(scheduler, text(1, 1000), max_tokens=300)
    run(scheduler, text(2, 8000), owner=2)
    [second] = run(scheduler, (first.tokens if reply_is_kept else text(1, 996)) + [9] * 50)
    assert second.processor.cached_tokens == cached


def test_the_choices_of_a_long_prompt_compute_it_once():
    scheduler, _ = windowed(max_sequences=2)
    choices = run(scheduler, *[text(1, 1000)] * 5, max_tokens=150)
    assert [each.processor.cached_tokens for each in choices] == [0, *[992] * 4]


def test_a_system_prompt_hits_while_its_window_is_cached():
    scheduler, _ = windowed()
    calls = [run(scheduler, text(1, 800) + text(name, 300))[0] for name in range(10, 14)]
    assert [each.processor.cached_tokens for each in calls] == [0, 800, 800, 800]


def test_a_system_prompt_whose_window_was_evicted_is_computed_once_more_and_then_kept():
    scheduler, _ = windowed()
    calls = [run(scheduler, text(1, 800) + text(name, 3000))[0] for name in range(10, 22)]
    assert [each.processor.cached_tokens for each in calls] == [0, 0, *[800] * 10]


def test_a_newcomer_takes_window_blocks_from_the_user_who_has_most_of_them():
    scheduler, _ = windowed(28, max_sequences=32)
    long = add(scheduler, text(1, 5000), 500, owner="ana")  # it has by far the most blocks in the other layers
    while long.uncomputed > 1:
        step(scheduler)
    for name in range(10, 30):
        add(scheduler, text(name, 66), 500, owner="ben")
    for _ in range(10):
        step(scheduler)
    newcomer = add(scheduler, text(2, 100), owner="cy")
    assert not scheduler.cache.fits(newcomer)
    assert {long, newcomer} <= set(step(scheduler))


def test_capacity_counts_a_long_prompt_as_one_window():
    scheduler, _ = windowed(14)
    assert scheduler.capacity().cache_tokens == 2000 * BLOCK_SIZE
    add(scheduler, text(1, 5000))
    assert scheduler.capacity().cache_tokens == 2000 * BLOCK_SIZE - 5000
    add(scheduler, text(2, 5000))
    assert scheduler.capacity().cache_tokens == 2 * BLOCK_SIZE
