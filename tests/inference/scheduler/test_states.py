"""Which recurrent states are saved, and who goes on from them."""

from inference.interface.fairness import SPARE
from inference.scheduler.blocks import BlockPool
from inference.scheduler.recurrent import StateManager
from tests.inference.scheduler.test_scheduler import add, scheduler_with, step

PROMPT = list(range(2, 202))
OTHER = list(range(300, 500))


def with_states(slots=24, interval=64, **sizes):
    return scheduler_with(400, states=StateManager(BlockPool(slots), interval), **sizes)


def drain(scheduler):
    """Returns how many tokens are computed."""
    return sum(sum(step(scheduler).values()) for _ in iter(scheduler.__len__, 0))


def cached(scheduler, prompt, max_tokens=1, **fields):
    sequence = add(scheduler, prompt, max_tokens, **fields)
    drain(scheduler)
    return sequence.processor.cached_tokens


def test_the_next_turn_goes_on_from_the_end_of_the_output_or_of_the_prompt():
    scheduler = with_states()
    assert cached(scheduler, PROMPT, 100) == 0
    assert len(scheduler.cache.states.pool.by_hash) == 2
    assert cached(scheduler, [*PROMPT, *[1] * 100, 5, 6]) == 288
    assert cached(scheduler, [*PROMPT[:-16], *OTHER]) == 176  # the template has dropped the reply's opening
    assert cached(scheduler, PROMPT, cache_scope="another key") == 0


def test_a_prompt_that_forks_goes_on_from_an_interval_and_saves_the_fork_for_the_next():
    scheduler = with_states(interval=4)
    assert [cached(scheduler, [*PROMPT[:100], *OTHER[skipped:]]) for skipped in range(3)] == [0, 64, 96]


def test_a_long_output_does_not_push_out_the_state_of_its_prompt():
    scheduler = with_states(slots=6, interval=2, max_sequences=1)
    cached(scheduler, PROMPT, 600)
    assert cached(scheduler, [*PROMPT[:-2], *OTHER]) == 176


def test_choices_that_arrive_together_compute_their_prompt_once():
    scheduler = with_states()
    for _ in range(5):
        add(scheduler, PROMPT, 1)
    assert drain(scheduler) == 200 + 4 * 8


def test_a_request_waits_neither_for_spare_work_nor_for_an_aborted_one():
    scheduler = with_states(step_tokens=32)
    add(scheduler, PROMPT, priority=SPARE, owner=-1)
    step(scheduler)
    first, second = add(scheduler, PROMPT), add(scheduler, PROMPT)
    assert first in step(scheduler) and second not in scheduler.running
    scheduler.abort(first.key)
    assert second in step(scheduler)


def test_a_preempted_sequence_computes_less_than_a_block_again_in_its_prompt_and_in_its_output():
    scheduler = with_states(step_tokens=50)
    sequence = add(scheduler, PROMPT)
    for steps in 2, 60:
        for _ in range(steps):
            step(scheduler)
        computed = sequence.computed
        scheduler._preempt(sequence)
        (span,) = plan = scheduler.plan()
        assert computed - 16 <= span.start < computed and len(plan.restores) == 1
        scheduler.undo(plan)


def test_saved_states_never_keep_a_sequence_from_starting():
    scheduler = with_states(slots=3, max_sequences=3, step_tokens=999)
    cached(scheduler, PROMPT, 40)
    sequences = [add(scheduler, [token] * 40) for token in range(3)]
    assert list(step(scheduler)) == sequences and not scheduler.cache.states.pool.by_hash


def test_clearing_the_prefix_cache_drops_the_states():
    scheduler = with_states()
    cached(scheduler, PROMPT, 40)
    scheduler.cache.reset_prefix_cache()
    assert not scheduler.cache.states.pool.by_hash and cached(scheduler, PROMPT) == 0
