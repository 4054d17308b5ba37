"""Calls that share a transaction cost no more statements than one does, and are treated as if they came alone."""

import asyncio
from decimal import Decimal

import pytest
from django.db import IntegrityError, connection
from django.test.utils import CaptureQueriesContext

from inference.interface.fairness import Capacity
from requests_app.auth import keys
from requests_app.auth.callers import Actor, Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.core.writer import Writer
from requests_app.lifecycle import counting, settling, transitions
from requests_app.lifecycle.changes import Admission, Lease
from requests_app.lifecycle.queue import Eligible
from requests_app.models import Price, Request, Team
from requests_app.operations import pauses
from tests.requests_app.conftest import events_of, with_texts, work_of
from tests.requests_app.core.test_writer import block


def caller_with(world, **limits):
    key, _ = keys.issue(world.caller.user, "test", **limits)
    return Caller(key.user, key)


def codes(world, *calls):
    """Admits the calls together. Each is a caller and the prompts' lengths."""
    admissions = [Admission([world.prepare(prompts=[[5] * n]) for n in sizes], who, None) for who, *sizes in calls]
    return [each.code if isinstance(each, ApiError) else "queued" for each in transitions.admit_all(admissions)]


def statements_for(world, count, caller):
    """From the admission of so many calls until they are settled."""
    counting.last_counts.clear()
    with CaptureQueriesContext(connection) as captured:
        transitions.admit_all([Admission([world.prepare()], caller, Lease(world.web, str(n))) for n in range(count)])
        claims, _ = transitions.claim(Eligible(world.engine), Capacity(99, 999, 999, idle=False))
        assert [work_of(claim).prompts for claim in claims] == [[[5, 6, 7]]] * count
        transitions.append(world.engine, [world.progress(claim, "a") for claim in claims])
        ends = [world.progress(claim, "bc", first=1, complete=True, finish_reason="length") for claim in claims]
        transitions.append(world.engine, ends)
        settling.settle()
    return len(captured)


@pytest.mark.parametrize(
    ("limits", "most"),
    [({}, 34), ({"budget_per_month": Decimal(9), "max_live_requests": 99, "requests_per_minute": 99}, 48)],
    ids=["no limits", "a budget and quotas"],
)
def test_64_chats_take_as_many_statements_as_one(world, sent_notices, limits, most):
    Price.objects.create(model="m", input=1, output=2)
    caller = caller_with(world, **limits)
    assert statements_for(world, 64, caller) == statements_for(world, 1, caller) <= most
    assert set(Request.objects.values_list("status", "settled", "cost")) == {("completed", True, 9_000_000)}
    for request in Request.objects.all():
        assert with_texts(request)[0][1] == "abc"
        assert [event.kind for event in events_of(request)] == ["queued", "running", "completed"]


@pytest.mark.parametrize(
    ("quota", "code"), [("max_live_requests", "too_many_requests"), ("requests_per_minute", "rate_limit_exceeded")]
)
def test_a_quota_counts_the_calls_that_share_the_commit(world, quota, code):
    team = Team.objects.create(name="red", **{quota: 4})
    first, second = caller_with(world, team=team, **{quota: 3}), caller_with(world, team=team)
    assert codes(world, (first, 1)) == ["queued"]
    calls = (first, 1), (first, 1, 1), (first, 1), (first, 1), (second, 1), (second, 1), (world.caller, 1)
    assert codes(world, *calls) == ["queued", code, "queued", code, "queued", code, "queued"]


def test_the_queues_length_counts_the_calls_that_share_the_commit(world, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED", 3)
    calls = [(world.caller, *[1] * count) for count in (2, 2, 1, 1)]
    assert codes(world, *calls) == ["queued", "queue_full", "queued", "queue_full"]


def test_a_refused_call_takes_nothing_from_the_others_in_its_commit(world):
    paused, poor, unpriced = (
        caller_with(world),
        caller_with(world, tokens_per_day=10),
        caller_with(world, budget_per_month=Decimal(1)),
    )
    pauses.pause({"key": paused.key.public_id}, Actor("olga", "api"))
    found = codes(world, (paused, 1), (poor, 8, 8), (unpriced, 1), (poor, 8), (world.caller, 1))
    assert found == ["paused", "insufficient_quota", "model_not_priced", "queued", "queued"]
    assert list(Request.objects.order_by("pk").values_list("prompt_tokens", "turn")) == [(8, 0), (1, 1)]


def test_a_call_that_the_database_refuses_fails_alone(world, sent_notices):
    writer, groups = Writer(), []

    def admit_all(admissions):
        groups.append(len(admissions))
        return transitions.admit_all(admissions)

    async def send():
        go_on = block(writer)
        admissions = [Admission([world.prepare(revision_id=pk)], world.caller, None) for pk in revisions]
        calls = [asyncio.create_task(writer.write_together(admit_all, each, each.size)) for each in admissions]
        await asyncio.sleep(0)
        go_on.set()
        return await asyncio.gather(*calls, return_exceptions=True)

    revisions = [world.revision.pk, world.revision.pk, 999, world.revision.pk]
    outcomes = asyncio.run(send())
    assert (groups, type(outcomes.pop(2))) == ([4, 2, 2, 1, 1], IntegrityError)
    assert [request for [request] in outcomes] == list(Request.objects.order_by("pk"))


def test_an_admitted_request_is_as_its_row_is(world):
    texts = {"label": "nul \0, half \ud83d, é \U0001f600 100%s", "session": '"{a}"', "omitted_tools": ("web",)}
    prepared = [world.prepare(timeout=1.5, n=2, **texts), world.prepare(background=True)]
    admitted = transitions.admit(prepared, caller_with(world), Lease(world.web, "token"))
    names = [field.attname for field in Request._meta.concrete_fields if field.name != "omitted_tools"]
    stored = Request.objects.order_by("pk")
    assert [[vars(each)[name] for name in names] for each in admitted] == list(map(list, stored.values_list(*names)))
    assert (stored[0].label, stored[0].omitted_tools, stored[0].choices.count()) == (texts["label"], ["web"], 2)
