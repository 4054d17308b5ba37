from inference.scheduler.budget import LEAST_CHUNK, RECOVERY_STEPS, STEP_SECONDS, StepBudget
from tests.inference.scheduler.test_scheduler import add, land, scheduler_with


def beside_a_stream(prompt_tokens, tokens_per_step_seconds):
    """The limit that is set after a step of 100 tokens has shown the machine's speed."""
    scheduler, budget = scheduler_with(step_tokens=500), StepBudget(timed=True)
    add(scheduler, range(100))
    plan = scheduler.plan()
    budget.ran(plan, 100 * STEP_SECONDS / tokens_per_step_seconds)
    land(scheduler, plan, lambda sequence: 1)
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
        budget.ran(plan, 1)
    assert limits[::RECOVERY_STEPS] == [20, 40, 64]
