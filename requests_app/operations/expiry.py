"""Removes texts by itself, when the server's, a key's or a team's time for keeping them is over.

So it does for requests that were sent with `store: false`.
"""

from collections.abc import Callable, Collection, Iterator
from datetime import datetime, timedelta
from functools import cache, partial
from typing import Any

from django.conf import settings
from django.db.models import OuterRef, Q, Subquery, Value

from requests_app.core import database
from requests_app.lifecycle import files
from requests_app.models import ApiKey, Process, Request, Team
from requests_app.operations import conversations, retention

LEAST_SECONDS = 1  # so that a client can read the end of its reply
UNUSED_FILES = timedelta(hours=1)  # the least time for which a file is kept until it has been run, or downloaded


def due_writes() -> list[Callable[[], Any]]:
    """A few short writes that remove what is due. Finding them takes no lock."""
    now, limits = database.now(), _limits().run()
    writes: list[Callable[[], Any]] = []
    if (seconds := settings.REINS_KEEP_TEXTS_SECONDS) is not None:
        if retention.to_blank(cutoff := _cutoff(now, seconds)).exists():
            writes.append(partial(retention.blank_batch, cutoff))
        writes += _other_texts(Q(), cutoff)
    for kind, pk, seconds, oldest in limits:
        if oldest and oldest <= _cutoff(now, seconds):
            writes.append(partial(retention.blank_batch, _cutoff(now, seconds), **{kind: pk}))
    for kind, seconds in {(kind, seconds) for kind, _, seconds, _ in limits}:
        writes += _other_texts(Q(**{f"{kind}__keep_texts_seconds": seconds}), _cutoff(now, seconds))
    return writes + ([files.remove_some] if files.expired().exists() else [])


def unstored(web: Process, leases: Collection[str]) -> list[int]:
    """The requests with `store: false` whose clients are done with them. `leases` is this process's changing set."""
    if not (ended := _unstored().run()):
        return []
    now = database.now()
    due = [(pk, holder, token) for pk, at, seconds, holder, token in ended if at <= _cutoff(now, seconds)]
    living = set(Process.objects.living().filter(pk__in={holder for _, holder, _ in due}).values_list("pk", flat=True))
    return [pk for pk, holder, token in due if (token not in leases if holder == web.pk else holder not in living)]


@cache
def _unstored() -> database.CompiledQuery:
    ended = retention.with_texts().starting_from(Request.objects.filter(blanked_at=None, blank_after__isnull=False))
    return database.CompiledQuery(ended.values_list("pk", "finished_at", "blank_after", "web", "hold"))


def _cutoff(now: datetime, seconds: float) -> datetime:
    return now - timedelta(seconds=max(seconds, LEAST_SECONDS))


def _other_texts(owned: Q, cutoff: datetime) -> Iterator[Callable[[], Any]]:
    unused_cutoff = min(cutoff, database.now() - UNUSED_FILES)
    old = retention.kept_files().filter(owned, Q(used_at__lte=cutoff) | Q(used_at=None, created_at__lte=unused_cutoff))
    if old.exists():
        yield partial(retention.expire_files, old)
    if conversations.has_texts(owned, cutoff):
        yield partial(conversations.blank_texts, owned, cutoff)


@cache
def _limits() -> database.CompiledQuery:
    """Each key and team that has a time of its own, with when its oldest request that has texts ended."""
    keys, teams = (
        model.objects.exclude(keep_texts_seconds=None).values_list(
            Value(kind),
            "pk",
            "keep_texts_seconds",
            Subquery(retention.with_texts().filter(**{kind: OuterRef("pk")}).values("finished_at")[:1]),
        )
        for kind, model in (("key", ApiKey), ("team", Team))
    )
    return database.CompiledQuery(keys.union(teams, all=True))
