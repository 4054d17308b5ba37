from requests_app.core.limiters import Limiter


def granted(*claims):
    return [claim.granted.is_set() for claim in claims]


def test_a_users_claims_are_granted_in_order_and_one_that_is_withdrawn_holds_up_none():
    memory = Limiter(10)
    held, large, small = (memory.claim("ana", size) for size in (6, 8, 1))
    assert granted(held, large, small, memory.claim("ben", 99)) == [True, False, False, True]
    large.release()
    assert granted(large, small) == [False, True]


def test_users_who_wait_for_the_total_share_what_is_released():
    memory = Limiter(10, total=3)
    kept, last = [memory.claim(user) for user in ("ana", "ben")], memory.claim("ana")
    waiting, order = [memory.claim(user) for user in ["ana"] * 3 + ["ben"] * 3], []
    while waiting:
        last.release()
        [last] = [claim for claim in waiting if claim.granted.is_set()]
        waiting.remove(last)
        order.append(last.owner)
    assert order == ["ana", "ben"] * 3
    assert granted(*kept) == [True, True]
