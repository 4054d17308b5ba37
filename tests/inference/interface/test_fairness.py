from dataclasses import dataclass, replace

from inference.interface.fairness import MAX_WAITING_CHOICES, MAX_WAITING_OWNERS, MAX_WAITING_PRIORITIES, WaitingQueue


@dataclass(eq=False)
class Entry:
    owner: object


def join(queue, owner, count=1, priority=0):
    for _ in range(count):
        queue.add(Entry(owner), priority)


def pop(queue, running=()):
    entry = queue.firsts(running)[0]
    queue.take(entry)
    return entry


def when_full(queue, running):
    return queue.capacity(sequences=0, step_tokens=99, cache_tokens=99, idle=False, running=running)


def claimed(capacity, requests):
    """How many of the (priority, owner) pairs are admitted, one after the other."""
    count = 0
    for priority, owner in requests:
        if capacity.admits(priority, 1, owner):
            capacity, count = capacity.after(priority, 1, 1, owner), count + 1
    return count


def test_a_full_engine_claims_nothing_that_all_its_running_choices_outrank():
    capacity = replace(when_full(WaitingQueue(), running=["ana"] * 8), last_running=0)
    assert [capacity.admits(priority, 5, "ben") for priority in (-1, 0, 1)] == [True, True, False]


def test_users_take_turns_within_a_priority_and_a_newcomer_joins_the_round_being_served():
    queue = WaitingQueue()
    join(queue, "ana", 6)
    assert [pop(queue).owner for _ in range(3)] == ["ana"] * 3
    join(queue, "late", priority=1)
    join(queue, "ben", 2)
    join(queue, "cy")
    assert " ".join(pop(queue).owner for _ in range(7)) == "ben cy ana ben ana ana late"


def test_the_user_with_the_fewest_running_choices_starts_first():
    queue = WaitingQueue()
    join(queue, "ana", 2)
    join(queue, "ben", 2)
    assert [pop(queue, running=["ana", "ana", "ben"]).owner for _ in range(3)] == ["ben", "ben", "ana"]


def test_a_full_engine_claims_for_a_newcomer_only_if_somebody_has_a_slot_to_yield():
    capacity = when_full(WaitingQueue(), running=["ana"] * 2)
    assert capacity.admits(0, 1, "ben") and not capacity.admits(0, 1, "ana") and not capacity.is_closed
    capacity = when_full(WaitingQueue(), running=["ana", "cy"])
    assert not capacity.admits(0, 1, "ben") and capacity.is_closed


def test_a_newcomer_is_claimed_beside_a_long_prompt_but_not_before_a_lower_priority_number():
    assert WaitingQueue().capacity(9, -999, 0, False, running=["ana"]).admits(0, 50, "ben")
    queue = WaitingQueue()
    join(queue, "ana", 9)
    assert [when_full(queue, ["ana"]).admits(priority, 1, "ben") for priority in (-1, 0, 1)] == [True, True, False]


def test_no_flood_gets_more_than_a_few_requests_into_a_full_engine():
    queue = WaitingQueue()
    join(queue, "ana", 500, priority=999)
    capacity = when_full(queue, running=["ana"] * 64)
    assert claimed(capacity, [(999, "ana")] * 99) == 0
    assert claimed(capacity, [(999, "ben")] * 99) == MAX_WAITING_CHOICES
    assert claimed(capacity, [(999, user) for user in range(99)]) == MAX_WAITING_OWNERS
    assert claimed(capacity, [(998 - step, "ben") for step in range(99)]) == MAX_WAITING_PRIORITIES
