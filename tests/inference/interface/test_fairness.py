from dataclasses import dataclass

from inference.interface.fairness import MAX_WAITING_OWNERS, FairQueue


@dataclass(eq=False)
class Entry:
    owner: object


def join(queue, owner, count=1, priority=0):
    for _ in range(count):
        queue.add(Entry(owner), priority)


def when_full(queue):
    return queue.capacity(sequences=0, step_tokens=99, cache_tokens=99, idle=False)


def test_users_take_turns_within_a_priority_and_a_newcomer_joins_the_turn_being_served():
    queue = FairQueue()
    join(queue, "ana", 6)
    assert [queue.pop().owner for _ in range(3)] == ["ana"] * 3
    join(queue, "late", priority=1)
    join(queue, "ben", 2)
    join(queue, "cy")
    assert " ".join(queue.pop().owner for _ in range(7)) == "ben cy ana ben ana ana late"


def test_a_full_engine_claims_for_a_few_newcomers_only_while_a_user_has_several_choices_waiting():
    queue = FairQueue()
    join(queue, 0)
    assert not when_full(queue).admits(0, 1, owner=1)
    join(queue, 0)
    capacity = when_full(queue)
    assert not capacity.admits(0, 1, owner=0) and not capacity.admits(1, 1, owner=1)
    for owner in range(1, MAX_WAITING_OWNERS):
        assert capacity.admits(0, 1, owner)
        capacity = capacity.after(0, 1, 1, owner)
        assert not capacity.admits(0, 1, owner)
    assert not capacity.admits(0, 1, owner=MAX_WAITING_OWNERS)
