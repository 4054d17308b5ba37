"""Limits are kept in the commit itself, so these tests drive the transitions as an engine would."""

from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from importlib import import_module

import pytest
from django.apps import apps
from django.db.models import F

from requests_app.auth import keys
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.lifecycle import settling, transitions
from requests_app.models import ModelRevision, Price, Request, Team
from requests_app.reporting import usage
from requests_app.reporting.models import ModelNames
from tests.requests_app.conftest import with_texts

ONE = 10**12  # in picos


@pytest.fixture
def limit(world, sent_notices):
    """A prompt costs 3, or less from the cache, and an output token 2. The function gives the world a limited key."""
    Price.objects.create(model="m", input=Decimal(10**6), output=Decimal(2 * 10**6), cached_input=Decimal(5 * 10**5))

    def limit(**limits):
        world.caller = Caller(world.caller.user, keys.issue(world.caller.user, "test", **limits)[0])

    return limit


def spent():
    return Decimal(next(usage.report([], {}, None))["cost"])


def append(world, claim, texts, first=0, changes=(), **details):
    """Returns whether the request may go on."""
    progress = replace(world.progress(claim, texts, first, **details), **{"new_tokens": len(texts)} | dict(changes))
    return not transitions.append(world.engine, [progress])


@pytest.mark.parametrize("limits", [{"budget_per_month": Decimal("10.5")}, {"tokens_per_day": 6}])
def test_output_is_cut_at_the_last_token_that_is_paid_for(world, limit, limits):
    limit(**limits)
    claim = world.start()
    assert (spent(), append(world, claim, "a"), spent()) == (3, True, 5)
    assert not append(world, claim, "bcde", 1, complete=True, finish_reason="stop")
    request = Request.objects.get()
    [(choice, text)] = with_texts(request)
    assert (text, choice.completion_tokens, choice.finish_reason, request.completion_tokens) == ("abc", 3, "abort", 3)
    assert (request.abort_reason, request.cost, spent()) == ("budget", 9 * ONE, 9)
    with pytest.raises(ApiError, match=f"The key {world.caller.key.public_id} has .* It renews on 20"):
        world.admit()


def test_a_teams_keys_share_its_budget_whether_or_not_their_requests_are_settled(world, limit):
    team = Team.objects.create(name="red", budget_per_month=Decimal(15))
    limit(team=team)
    assert append(world, world.start(), "ab", complete=True, finish_reason="stop")
    settling.settle(1000)
    limit(team=team)
    for _ in range(3):
        world.admit()
    first, second = world.claim()
    assert Request.objects.values_list("abort_reason", "started_at", "cost").last() == ("budget", None, 0)
    assert (append(world, first, "a"), append(world, second, "a"), spent()) == (True, False, 15)


def test_cached_tokens_are_refunded_and_a_request_keeps_the_price_of_its_admission(world, limit):
    limit()
    claim = world.start()
    Price.objects.update(input=Decimal(0), output=Decimal("0.000001"), cached_input=Decimal(0))
    append(world, claim, "a", changes={"cached_tokens": 2})
    append(world, world.start(), "abc")
    assert (list(Request.objects.order_by("pk").values_list("cost", flat=True)), spent()) == (
        [4 * ONE, 3],
        Decimal("4.000000000003"),
    )


def test_a_budget_renews_each_month_and_refuses_a_model_with_no_price(world, limit):
    limit(budget_per_month=Decimal(5))
    append(world, world.start(), "a", complete=True, finish_reason="stop")
    with pytest.raises(ApiError):
        world.admit()
    with pytest.raises(ApiError, match="other has no price"):
        world.admit(model="other")
    Request.objects.update(created_at=F("created_at") - timedelta(days=32))
    world.admit()


def test_an_upstreams_late_count_is_recorded_even_past_the_limit(world, limit):
    limit(budget_per_month=Decimal(9))
    claim = world.start(estimated_tokens=3)
    assert append(world, claim, "a", changes={"is_estimate": True})
    assert append(world, claim, "b", 1, {"prompt_tokens": 8}, complete=True, finish_reason="stop")
    assert (Request.objects.get().status, spent()) == ("completed", 12)


def test_the_migration_expands_a_stored_short_name_only_if_it_means_one_model(world):
    for name in "org/one", "org/two", "other/two":
        ModelRevision.objects.create(name=name, published_at=world.revision.published_at)
    Price.objects.bulk_create(Price(model=name, input=1, output=1) for name in ("one", "two"))
    Team.objects.create(name="red", models=["one", "two", "gone"])
    import_module("requests_app.migrations.0015_prices_and_short_names").expand_short_names(apps, None)
    assert sorted(Price.objects.values_list("model", flat=True)) == ["org/one", "two"]
    assert Team.objects.get().models == ["org/one", "two", "gone"]
    with pytest.raises(ApiError, match="short for several models"):
        ModelNames().full("two")
