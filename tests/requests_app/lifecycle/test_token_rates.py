"""The quota `tokens_per_minute`."""

from datetime import timedelta

import pytest
from django.db.models import F

from requests_app.core.errors import ApiError
from requests_app.lifecycle import housekeeping, settling, transitions
from requests_app.lifecycle.changes import AbortCause, Admission
from requests_app.models import RecentTokens, Request, Team
from requests_app.operations import retention
from tests.requests_app.lifecycle.test_by_the_batch import caller_with


def send(world, caller, prompt, **fields):
    return transitions.admit([world.prepare(prompts=[[5] * prompt], **fields)], caller, None)[0]


def refusal(*call, **fields):
    with pytest.raises(ApiError) as refused:
        send(*call, **fields)
    assert refused.value.code == "rate_limit_exceeded"
    return refused.value


def finish(world, tokens):
    [claim] = world.claim()
    world.append(claim, "a" * tokens, complete=True, finish_reason="stop")


def let_pass(seconds):
    for row in RecentTokens.objects.order_by("second"):
        RecentTokens.objects.filter(pk=row.pk).update(second=F("second") - seconds)


def test_prompts_and_outputs_count_for_a_minute_even_once_their_records_are_deleted(world, sent_notices):
    caller = caller_with(world, tokens_per_minute=100)
    send(world, caller, 30)
    finish(world, 20)
    let_pass(40)
    send(world, caller, 10)
    finish(world, 30)
    settling.settle()
    assert retention.delete_batch(Request.objects.latest("pk").finished_at + timedelta(1)) == 2

    error = refusal(world, caller, 11)
    assert "100 tokens in a minute. It has used 90, and this call's input has 11" in error.message
    assert error.retry_after <= 20 < refusal(world, caller, 61).retry_after
    let_pass(20)
    send(world, caller, 60)
    let_pass(130)
    housekeeping.forget_what_has_expired()
    assert not RecentTokens.objects.exists()


def test_an_input_that_is_larger_than_the_quota_is_not_to_be_retried(world):
    caller = caller_with(world, tokens_per_minute=100)
    assert refusal(world, caller, 101).is_final
    send(world, caller, 100)
    assert not refusal(world, caller, 1).is_final


@pytest.mark.parametrize("together", [True, False])
def test_a_burst_is_held_by_what_its_live_requests_may_write(world, sent_notices, together):
    caller = caller_with(world, tokens_per_minute=200)
    calls = [Admission([world.prepare(prompts=[[5] * 10], max_tokens=50)], caller, None) for _ in range(9)]
    outcomes = [each for some in ([calls] if together else zip(calls)) for each in transitions.admit_all(some)]
    assert [isinstance(each, list) for each in outcomes] == [True] * 4 + [False] * 5
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    send(world, caller, 160)


def test_a_teams_keys_share_its_quota_and_others_are_not_counted(world, sent_notices):
    team = Team.objects.create(name="red", tokens_per_minute=50)
    first, second = caller_with(world, team=team), caller_with(world, team=team)
    send(world, first, 20)
    finish(world, 25)
    send(world, world.caller, 500)
    assert refusal(world, second, 6).message.startswith("The team red may use 50 tokens")
    send(world, second, 5)
