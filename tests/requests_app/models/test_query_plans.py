"""SQLite must answer these queries from the few live or unsettled requests, however many ended ones there are."""

from datetime import date, timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.db.models import Q
from django.http import QueryDict
from django.utils import timezone

from requests_app.api.control import pages
from requests_app.api.control.filters import RequestFilters
from requests_app.auth.callers import AbortScope, Actor, Caller
from requests_app.core import database
from requests_app.lifecycle import counting, gate, settling
from requests_app.models import ApiKey, Request, Team
from requests_app.operations import aborting, expiry
from requests_app.operations.selectors import Selector
from requests_app.reporting import counts, overview, usage

pytestmark = pytest.mark.skipif(database.is_postgresql(), reason="PostgreSQL plans with statistics")

ENDED = 1000
MONTHS = date(2000, 1, 1), date(9000, 1, 1)


def abort(**selector):
    everyone = AbortScope(Request.objects.all(), Request.objects.all())
    return aborting.abort(Selector(**selector), everyone, Actor("olga", "api"))


QUERIES = {
    "abort all": lambda: abort(stop_all=True),
    "abort by user": lambda: abort(user="ana"),
    "abort by model": lambda: abort(model="m"),
    "abort by age": lambda: abort(older_than=60),
    "abort by team": lambda: abort(team="red"),
    "a key's spending": lambda: usage.spent("key", ApiKey.objects.get().pk, "key-1", *MONTHS),
    "a team's spending": lambda: usage.spent("team", Team.objects.get().pk, "red", *MONTHS),
    "quotas": lambda: gate.require_open(Caller(User.objects.get(), ApiKey.objects.get()), timezone.now()),
    "looking for texts to blank": expiry.due_writes,
    "a team's dashboard": lambda: overview.present([Q(team_id=Team.objects.get().pk)]),
    "looking for requests to settle": lambda: settling.is_due(web=1),
    "settling": lambda: settling.settle(500),
    "metrics": counts.read,
    "dashboard": overview.present,
    "the start of what was live": lambda: overview.earliest_live_at(timezone.now()),
    **{f"usage by {group}": lambda group=group: usage.report([group], {}, None) for group in usage.GROUPS},
}


def count_instructions(query):
    """How many instructions SQLite's virtual machine runs for the query. Unlike a time, it is the same in every run."""
    instructions = []
    counting.last_counts.clear()
    connection.connection.set_progress_handler(lambda: instructions.append(None), 1)
    try:
        query()
    finally:
        connection.connection.set_progress_handler(None, 1)
    return len(instructions)


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_does_not_read_the_ended_requests(db, name):
    user, yesterday = User.objects.create(username="ana"), timezone.now() - timedelta(days=1)
    limits = {"max_live_requests": 9, "requests_per_minute": 9, "keep_texts_seconds": 9}
    key = ApiKey.objects.create(public_id="key-1", user=user, team=Team.objects.create(name="red", **limits), **limits)
    before = count_instructions(QUERIES[name])
    ended = {"status": "rejected", "error": {}, "settled": True, "created_at": yesterday, "finished_at": yesterday}
    ended |= {"key": key, "team": key.team, "blanked_at": yesterday}
    Request.objects.bulk_create(Request(public_id=f"cmpl-{n}", user=user, model="m", **ended) for n in range(ENDED))
    assert count_instructions(QUERIES[name]) - before < ENDED


def test_a_team_keys_list_and_the_search_for_unstored_texts_do_not_read_every_record(world):
    key = ApiKey.objects.create(public_id="key-1", user=world.caller.user, team=Team.objects.create(name="red"))
    caller, now = Caller(key.user, key), timezone.now()
    ended = {"status": "rejected", "error": {}, "settled": True, "finished_at": now, "user": key.user, "key": key}

    def add(numbers):
        rows = (Request(public_id=n, team=key.team, created_at=now - timedelta(seconds=n), **ended) for n in numbers)
        Request.objects.bulk_create(rows)

    def query():
        pages.first(RequestFilters.read(QueryDict(), caller.visible()).parts(caller.reach("view_request")), 10)
        expiry.unstored(world.web, set())

    add(range(20))
    before = count_instructions(query)
    add(range(20, ENDED))
    assert count_instructions(query) - before < ENDED
