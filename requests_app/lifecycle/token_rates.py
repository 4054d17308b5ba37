"""Counts the tokens of the last minute, for the keys and teams that have a `tokens_per_minute`.

A prompt counts when it is admitted, and output when it is committed. The counts have a table of their own, so that
reading them costs the same at any rate, and deleting a record frees nothing.
"""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from requests_app.core import database
from requests_app.lifecycle import sql
from requests_app.models import RecentTokens, Request

SECONDS = 60
RESERVED_OUTPUT = 256  # the most that a live choice is expected to write yet


def add(used: Iterable[tuple[Request, int]], now: datetime) -> None:
    """Call it after locking the requests."""
    totals: Counter[tuple[str, int, bool, int]] = Counter()
    for request, tokens in used:
        for kind, pk in ("key", request.key_id), ("team", request.team_id):
            if pk:
                totals[kind, pk, request.batch_id is not None, int(now.timestamp())] += tokens
    if totals:
        rows = {key: [tokens] for key, tokens in totals.items()}
        database.add_to_rows(RecentTokens, ("kind", "owner", "of_lines", "second"), ("tokens",), rows)


def read(kind: str, pk: int, with_lines: bool, now: datetime) -> tuple[list[list[int]], int]:
    """Returns each second that has tokens, oldest first, with its count; and what the live requests have reserved."""
    since = int(now.timestamp()) - SECONDS
    found = sql.RECENT_TOKENS[kind].run(pk, since, with_lines, RESERVED_OUTPUT, RESERVED_OUTPUT, pk, with_lines)
    [_, reserved], *seconds = sorted(found)
    return seconds, reserved


def reserved_by(new: Request) -> int:
    most = 0 if new.has_vectors else RESERVED_OUTPUT * new.choice_count
    return most if new.output_limit is None else min(most, new.output_limit)
