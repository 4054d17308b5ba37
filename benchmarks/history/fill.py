"""Writes a month of ended requests straight into the database: `python -m benchmarks.history.fill COUNT`.

A few users, teams, models and labels are very common and most are rare, so that a filter meets both cases.
"""

import os
import random
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "reins.settings"
django.setup()

from django.contrib.auth.models import User  # noqa: E402
from django.db import connection, transaction  # noqa: E402

from requests_app.auth import keys  # noqa: E402
from requests_app.core import database  # noqa: E402
from requests_app.models import AuditEntry, Body, Choice, Chunk, Membership, ModelRevision, Request, Team  # noqa: E402
from requests_app.reporting import counts, usage  # noqa: E402

USERS, TEAMS, END_USERS, AT_ONCE = 200, 20, 20_000, 5000
TO_ERASE = 1000  # the requests of the end user `leaver`
MONTH = timedelta(days=30)


def invent(count: int) -> Iterator[Request]:
    chance, start = random.Random(0), datetime.now(UTC) - MONTH
    users = [User.objects.get(username="bench"), *(User.objects.create(username=f"user-{n}") for n in range(1, USERS))]
    owners = [user.api_keys.first() or keys.issue(user, "benchmark")[0] for user in users]
    teams = [Team.objects.create(name=f"team-{number}") for number in range(TEAMS)]
    for number, key in enumerate(owners):
        key.team = teams[number % TEAMS]
        key.save()
        Membership.objects.create(team=key.team, user=key.user)
    revision = ModelRevision.objects.get()
    for number in range(count):
        key, at = owners[(int(chance.paretovariate(1)) - 1) % USERS], start + MONTH * (number / count)
        status = chance.choices(["completed", "aborted", "failed"], [940, 59, 1])[0]
        reason = chance.choices(["disconnect", "requested", "timeout"], [90, 9, 1])[0] if status == "aborted" else None
        end_user = f"person-{chance.randrange(END_USERS)}" if chance.random() < 0.5 else None
        yield Request(
            public_id=f"chatcmpl-{chance.getrandbits(96):024x}",
            label=chance.choices([None, "nightly", f"job-{number}"], [5, 2, 3])[0],
            user_id=key.user_id,
            key=key,
            team=key.team,
            end_user=end_user if number % max(1, count // TO_ERASE) else "leaver",
            session=f"session-{number // 1000}" if key is owners[1] else None,
            cost=chance.randrange(10**9),
            model=chance.choices([revision.name, "other", "rare"], [8000, 1999, 1])[0],
            revision=revision,
            weights=f"fingerprint {revision.fingerprint}",
            endpoint="chat",
            transport="sse",
            status=status,
            attempts=1,
            settled=True,
            pieces=1,
            choice_count=1,
            prompt_tokens=chance.randrange(10, 2000),
            completion_tokens=chance.randrange(1, 500),
            created_at=at,
            started_at=at + timedelta(seconds=0.02),
            first_token_at=at + timedelta(seconds=0.2),
            finished_at=at + timedelta(seconds=2),
            abort_reason=reason,
            abort_via=reason and "system",
            error={"code": "engine_error", "message": "Invented."} if status == "failed" else None,
        )


@transaction.atomic
def store(requests: list[Request]) -> None:
    Request.objects.bulk_create(requests)
    usage.add(requests)
    counts.add(requests)
    AuditEntry.objects.bulk_create(
        AuditEntry(
            public_id=request.public_id.replace("chatcmpl", "control"),
            created_at=request.created_at,
            action="abort",
            actor="olga",
            via="api",
            selector={"req_ids": [request.public_id]},
            result={"stopped": [{"id": request.public_id, "completion_tokens": request.completion_tokens}]},
        )
        for request in requests
        if request.abort_reason == "requested"
    )


def add_children(after: int) -> None:
    """Gives each new request a body, a choice and a chunk."""
    new = f"FROM {Request._meta.db_table} WHERE id > {after}"
    statements: list[tuple[Any, str]] = [
        (Body, f"""(request_id, input) SELECT id, '{{"prompt":"{"word " * 40}"}}' {new}"""),
        (
            Choice,
            '(request_id, "index", completion_tokens, finish_reason, held, held_part, pieces)'
            f" SELECT id, 0, completion_tokens, 'stop', '', 'content', 1 {new}",
        ),
        (
            Chunk,
            """(choice_id, "first", "count", data) SELECT id, 0, 1, '{"ids":[1],"content":["word"]}'"""
            f" FROM {Choice._meta.db_table} WHERE request_id > {after}",
        ),
    ]
    with connection.cursor() as cursor:
        for model, statement in statements:
            cursor.execute(f"INSERT INTO {model._meta.db_table} {statement}")


def main() -> None:
    with connection.cursor() as cursor:
        cursor.execute("SET synchronous_commit = off" if database.is_postgresql() else "PRAGMA cache_size = -1000000")
    before = Request.objects.order_by("pk").values_list("pk", flat=True).last() or 0
    waiting: list[Request] = []
    for request in invent(int(sys.argv[1])):
        waiting.append(request)
        if len(waiting) == AT_ONCE:
            store(waiting)
            waiting = []
    store(waiting)
    add_children(before)
    with connection.cursor() as cursor:  # what autovacuum, or SQLite's next checkpoints, would have done by now
        cursor.execute("VACUUM ANALYZE" if database.is_postgresql() else "PRAGMA wal_checkpoint(TRUNCATE)")


main()
