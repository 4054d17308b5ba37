from hypothesis import given
from hypothesis import strategies as st

from inference.interface.fair_queue import FairQueue


def serve(queue, count):
    served = []
    for _ in range(count):
        user, seconds = queue.pop()
        queue.charge(user, seconds)
        served.append(user)
    return served


def test_users_share_time_and_not_the_number_of_jobs():
    queue = FairQueue()
    for _ in range(20):
        queue.push("slow", 4)
        queue.push("quick", 1)
    assert serve(queue, 15).count("slow") == 3


def test_a_user_who_was_idle_has_saved_up_no_time():
    queue = FairQueue()
    for _ in range(100):
        queue.push("busy", 1)
    serve(queue, 50)
    for _ in range(50):
        queue.push("new", 1)
    assert serve(queue, 10).count("busy") in (4, 5)


def test_a_user_who_may_not_start_holds_up_nobody_and_stays_first():
    queue = FairQueue()
    for user in ("ana", None, 7):
        queue.push(user, "job")
    assert queue.pop(lambda user: user != "ana") == (None, "job")
    assert queue.pop(lambda user: False) is None
    assert [queue.pop(), queue.pop(), queue.pop()] == [("ana", "job"), (7, "job"), None]


@given(st.lists(st.tuples(st.sampled_from(["push", "pop", "charge", "remove", "return"]), st.integers(0, 11))))
def test_it_serves_as_a_search_of_all_the_waiting_items_would(steps):
    queue, clock, usage = FairQueue(), 0, dict.fromkeys(range(3), 0)
    waiting, gone, tickets = {}, {}, {}  # the first two map an item to its user

    def join(item, user):
        if user not in waiting.values():
            usage[user] = max(usage[user], clock)
        waiting[item] = user
        tickets[item] = queue.push(user, item, tickets.get(item))

    for item, (action, number) in enumerate(steps):
        if action == "push":
            join(item, number % 3)
        elif action == "return" and gone:
            join(*gone.popitem())
        elif action == "charge" and (user := number % 3) in (waiting | gone).values():
            queue.charge(user, number)
            usage[user] += number
        elif action == "remove" and number in tickets:
            queue.remove((waiting | gone)[number], tickets[number])
            gone |= {number: waiting.pop(number)} if number in waiting else {}
        elif action == "pop" and waiting:
            first = min(waiting, key=lambda each: (usage[waiting[each]], each))
            assert queue.pop() == (waiting[first], first)
            gone[first], clock = waiting[first], max(clock, usage[waiting.pop(first)])
        assert (sorted(queue), len(queue)) == (sorted(waiting), len(waiting))
