"""Settles ended requests: merges their chunks and adds them to the reports. Aborts and flushes do not wait for it.

It is kept out of the commit that completes a request, so that no last token waits for it, and engines do not contend
for the rows of totals. A prune touches only settled requests.
"""

from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from requests_app.core import database, statements
from requests_app.lifecycle import chunks, sql
from requests_app.lifecycle.outputs import CHUNK_PIECES
from requests_app.models import Body, Request
from requests_app.reporting import counts, tracing, usage

LEFT_TO_ITS_PROCESS = timedelta(seconds=5)
# These keep each write to about 10 ms, as an abort may be waiting for the database.
REQUESTS, CHUNKS, TOKENS = 200, 1500, 50_000


class _Chunk(NamedTuple):
    request: int
    pk: int
    choice: int
    first: int
    pieces: int
    text: str


def is_due(web: int) -> bool:
    """Whether this web process should settle. It leaves a request that another one served to that one, for a while."""
    return bool(_first_due(web).run())


@transaction.atomic(savepoint=False)
def settle(tokens: int = TOKENS, requests: int = REQUESTS) -> bool:
    """Settles up to about this many tokens and requests. Returns whether there is more to do."""
    taken = sorted(sql.UNSETTLED.run(requests), key=attrgetter("pieces"))  # so that a huge request delays no other
    totals = [total for total in accumulate(request.pieces for request in taken) if total <= tokens]
    done = _merge(taken[: len(totals)], tokens)
    if len(done) == len(totals):
        done += _merge(taken[len(totals) :][:1], tokens - max(totals, default=0))
    if done:
        usage.add(done)
        counts.add(done)
        if responses := [request.id for request in done if request.endpoint == Request.Endpoint.RESPONSES]:
            Body.objects.filter(request__in=responses, passage__isnull=False).update(prompts=None)
        pks = [request.id for request in done]
        statements.execute(sql.SETTLE, statements.listed(pks))
        tracing.export_on_commit(pks)
    return len(done) < len(taken) or len(taken) == requests


def _merge(requests: list[Request], pieces: int) -> list[Request]:
    """Merges about this many pieces of these locked requests. Returns the requests that have none left to merge."""
    if not (pks := [request.id for request in requests if request.pieces > 1]):
        return requests
    found = list(map(_Chunk._make, sql.SHORT_CHUNKS.run(statements.listed(pks), CHUNK_PIECES, CHUNKS)))
    unfinished = None  # the first request that has more
    runs: list[list[_Chunk]] = []
    for run in _runs(found):
        if pieces <= 0:
            unfinished = run[0].request
            break
        runs.append(run)
        pieces -= _end(run) - run[0].first
    if runs:
        statements.execute(sql.DELETE_CHUNKS, statements.listed([chunk.pk for run in runs for chunk in run]))
        sql.ADD_CHUNKS.run([_merged(run) for run in runs])
        if len(found) == CHUNKS:
            unfinished = unfinished or found[-1].request
    return [request for request in requests if unfinished is None or request.id < unfinished]


def _runs(found: list[_Chunk]) -> Iterator[list[_Chunk]]:
    """Each run is two or more consecutive chunks of a choice, which together have about CHUNK_PIECES at most."""
    run: list[_Chunk] = []
    for chunk in found:
        is_next = run and chunk.choice == run[0].choice and chunk.first == _end(run)
        if is_next and chunk.first - run[0].first < CHUNK_PIECES:
            run.append(chunk)
            continue
        if len(run) > 1:
            yield run
        run = [chunk]
    if len(run) > 1:
        yield run


def _end(run: list[_Chunk]) -> int:
    return run[-1].first + run[-1].pieces


def _merged(run: list[_Chunk]) -> tuple[int, int, int, str]:
    text = chunks.merge([(chunk.pieces, chunk.text) for chunk in run])
    return run[0].choice, run[0].first, _end(run) - run[0].first, text


@cache
def _first_due(web: int) -> database.CompiledQuery:
    is_ours = Q(web=web) | Q(web=None) | Q(finished_at__lt=Now() - LEFT_TO_ITS_PROCESS)
    return database.CompiledQuery(Request.objects.to_settle().filter(is_ours).values_list("pk")[:1])
