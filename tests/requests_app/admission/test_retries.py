from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db.models import F

from requests_app.admission import idempotency
from requests_app.admission.idempotency import Retry
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.lifecycle import housekeeping, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import IdempotencyKey, Request


def call(world, body="body", items=1, caller=None):
    prepared = [world.prepare() for _ in range(items)]
    return idempotency.admit_or_join(Retry.of("key", None, body), lambda: prepared, caller or world.caller, None)


ENDINGS = {
    "queued": (lambda world: None, True),
    "running": (lambda world: world.claim(), True),
    "completed": (lambda world: world.append(world.claim()[0], "a", finish_reason="stop", complete=True), True),
    "failed": (lambda world: transitions.fail(Request.objects.all(), ApiError("engine_error", "")), False),
} | {
    reason: (
        lambda world, reason=reason: transitions.abort(Request.objects.all(), AbortCause(reason)),
        reason == "requested",
    )
    for reason in Request.Reason.values
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_retry_joins_or_starts_anew_by_how_the_earlier_request_ended(world, ending):
    end, joins = ENDINGS[ending]
    first = call(world)
    end(world)
    second = call(world)
    assert (second == first, call(world), Request.objects.count()) == (joins, second, 1 if joins else 2)


def test_a_retried_list_starts_anew_only_the_items_that_need_it(world):
    first = call(world, items=3)
    transitions.abort(Request.objects.filter(pk=first[1].pk), AbortCause("timeout"))
    assert [new == old for new, old in zip(call(world, items=3), first, strict=True)] == [True, False, True]


def test_another_body_is_refused_but_the_order_of_its_keys_does_not_count(world):
    assert call(world, {"a": 1, "b": 2}) == call(world, {"b": 2, "a": 1})
    with pytest.raises(ApiError) as refused:
        call(world, {"a": 1})
    assert (refused.value.status, Request.objects.count()) == (422, 1)


def test_each_user_has_keys_of_their_own(world):
    assert call(world) != call(world, caller=Caller(User.objects.create(username="ben")))


def test_a_key_lasts_24_hours(world):
    def wait(**time):
        IdempotencyKey.objects.update(used_at=F("used_at") - timedelta(**time))

    first = call(world)
    wait(hours=23)
    housekeeping.forget_what_has_expired()
    assert call(world) == first
    wait(hours=1)
    second = call(world, "another body")
    assert first != second == call(world, "another body")
    wait(hours=24)
    housekeeping.forget_what_has_expired()
    assert not IdempotencyKey.objects.exists()
