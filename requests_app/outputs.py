"""How a choice's tokens are stored: as chunks while it runs, and as one chunk once it has ended."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.db import connection
from django.db.models import Exists, F, OuterRef

from requests_app import database
from requests_app.changes import Run
from requests_app.models import Choice, Chunk, Request
from requests_app.models.fields import compact_json


def write(runs: Sequence[Run]) -> None:
    """The caller holds the lock on the runs' requests."""
    stored_text = Choice._meta.get_field("held").get_prep_value
    database.write_rows(
        f'INSERT INTO {Chunk._meta.db_table} (choice_id, "first", "count", data) {{values}}',
        [(r.choice.pk, r.first, len(r.ids), compact_json({"ids": r.ids, "content": r.texts})) for r in runs],
    )
    database.write_rows(
        f"UPDATE {Choice._meta.db_table} SET completion_tokens = column2, held = column3, finish_reason = column4"
        " FROM ({values}) AS given WHERE id = column1",
        [(r.choice.pk, r.first + len(r.ids), stored_text(r.held), r.finish_reason) for r in runs],
    )


def cut_off(requests: Sequence[int], finish_reason: str) -> list[tuple[int, int, int]]:
    """Finish the open choices of these locked requests. Returns the request, index and token count of each."""
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {Choice._meta.db_table} SET finish_reason = %s"
            f" WHERE request_id IN ({database.placeholders(requests)}) AND finish_reason IS NULL"
            ' RETURNING request_id, "index", completion_tokens',
            [finish_reason, *requests],
        )
        return sorted(cursor.fetchall())


def read(choices: Sequence[Choice], part: str, offsets: Mapping[int, int] | None = None) -> dict[int, list[Any]]:
    """Each choice's `ids` or `content`, one for each token, by the choice's primary key.

    They run from its offset up to the count that the given row has, even if more has been stored since.
    """
    starts = {choice.pk: (offsets or {}).get(choice.pk, 0) for choice in choices}
    ends = {choice.pk: choice.completion_tokens for choice in choices if choice.completion_tokens > starts[choice.pk]}
    found: dict[int, list[Any]] = {choice.pk: [] for choice in choices}
    if ends:
        chunks = Chunk.objects.filter(choice__in=ends, first__gt=min(starts[pk] for pk in ends) - F("count"))
        for pk, first, data in chunks.order_by("choice", "first").values_list("choice", "first", "data"):
            found[pk] += data[part][max(0, starts[pk] - first) : max(0, ends[pk] - first)]
    return found


def with_texts(request: Request, shown: bool = True) -> list[tuple[Choice, str | None]]:
    choices = sorted(request.choices.all(), key=lambda choice: choice.index)
    if not shown:
        return [(choice, None) for choice in choices]
    content = read(choices, "content")
    return [(choice, "".join(content[choice.pk]) + ("" if request.is_live else choice.held)) for choice in choices]


def compact(pks: list[int], tokens: int) -> list[int]:
    """Merge the chunks of these ended, locked requests, for about this many tokens. Returns those that it finished."""
    in_pieces = Choice.objects.filter(Exists(Chunk.objects.filter(choice=OuterRef("pk"), first__gt=0)), request__in=pks)
    choices, done = [], pks
    for pk, request, count in in_pieces.order_by("request").values_list("pk", "request", "completion_tokens")[:tokens]:
        if tokens <= 0:
            done = pks[: pks.index(request)]
            break
        choices.append(pk)
        tokens -= count
    chunks = Chunk.objects.filter(choice__in=choices)
    merged: dict[int, dict[str, list[Any]]] = {}
    for pk, data in chunks.order_by("choice", "first").values_list("choice", "data"):
        for part, values in data.items():
            merged.setdefault(pk, {}).setdefault(part, []).extend(values)
    chunks.delete()
    Chunk.objects.bulk_create(Chunk(choice_id=pk, first=0, count=len(d["ids"]), data=d) for pk, d in merged.items())
    return done
