"""A choice's output is a list of pieces, usually one for each token.

The pieces are stored as several chunks while the choice runs, and as one chunk once it has ended.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db import connection
from django.db.models import Exists, F, OuterRef

from inference.interface.output import EngineOutput, Logprob, Marks
from requests_app.core import database
from requests_app.models import Choice, Chunk, Request
from requests_app.models.fields import compact_json

Piece = tuple[str, Marks | None]  # its content, and whatever else it has


@dataclass
class OutputDelta:
    """Consecutive pieces of one choice, merged."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_text: str = ""  # the text of a tool call that is not complete
    logprobs: list[Logprob] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "OutputDelta":
        output, texts = cls(), []
        for text, marks in pieces:
            texts.append(text)
            if marks:
                output.reasoning += marks.get("reasoning", "")
                output.calls += marks.get("calls", ())
                output.call_text = ("" if "calls" in marks else output.call_text) + marks.get("call_text", "")
                output.logprobs += marks.get("logprobs", ())
                output.token_ids += marks.get("token_ids", ())
        output.text = "".join(texts)
        return output


def is_visible(piece: Piece) -> bool:
    """Whether a client is sent anything for the piece. A tool call is sent only once it is complete."""
    text, marks = piece
    return bool(text) or any(value for name, value in (marks or {}).items() if name != "call_text")


def write(outputs: Mapping[int, EngineOutput]) -> None:
    """Stores new pieces, given by their choice's primary key. The caller must have locked the requests."""
    stored_text = Choice._meta.get_field("held").get_prep_value
    chunks, choices = [], []
    for pk, new in outputs.items():
        count, held = len(new.tokens), stored_text(new.held)
        chunks.append((pk, new.position, count, compact_json(_data(new.tokens, new.texts, new.marks))))
        choices.append((pk, new.position + count, new.token_count, held, new.held_part, new.finish_reason))
    database.write_rows(f'INSERT INTO {Chunk._meta.db_table} (choice_id, "first", "count", data) {{values}}', chunks)
    database.write_rows(
        f"UPDATE {Choice._meta.db_table} SET pieces = column2, completion_tokens = column3, held = column4,"
        " held_part = column5, finish_reason = column6 FROM ({values}) AS given WHERE id = column1",
        choices,
    )


def finish_open_choices(requests: Sequence[int], finish_reason: str) -> list[tuple[int, int, int]]:
    """The caller must have locked the requests. Returns the request, index and token count of each choice."""
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {Choice._meta.db_table} SET finish_reason = %s"
            f" WHERE request_id IN ({database.placeholders(requests)}) AND finish_reason IS NULL"
            ' RETURNING request_id, "index", completion_tokens',
            [finish_reason, *requests],
        )
        return sorted(cursor.fetchall())


def read_ids(choices: Sequence[Choice]) -> dict[int, list[int | str]]:
    """The stored tokens that an engine replays, by the choice's primary key."""
    found: dict[int, list[int | str]] = {choice.pk: [] for choice in choices}
    for pk, data, wanted in _chunks(choices, {}):
        found[pk] += data["ids"][wanted]
    return found


def read(choices: Sequence[Choice], offsets: Mapping[int, int]) -> dict[int, list[Piece]]:
    """Each choice's pieces by its primary key: from its offset up to the given row's count, even if more is stored."""
    found: dict[int, list[Piece]] = {choice.pk: [] for choice in choices}
    for pk, data, wanted in _chunks(choices, offsets):
        found[pk] += zip(data["content"][wanted], _marks(data)[wanted], strict=True)
    return found


def held_piece(choice: Choice) -> Piece:
    """Text that was still held back when its request ended counts as one more piece."""
    return (choice.held, None) if choice.held_part == "content" else ("", {choice.held_part: choice.held})


def whole(request: Request) -> list[tuple[Choice, list[Piece]]]:
    """Each choice with all of its pieces."""
    choices = sorted(request.choices.all(), key=lambda choice: choice.index)
    pieces = read(choices, {})
    return [(c, pieces[c.pk] + ([held_piece(c)] if c.held and not request.is_live else [])) for c in choices]


def read_choices(request: Request, shown: bool = True) -> list[tuple[Choice, OutputDelta | None]]:
    """Each choice with its whole output, or with None if the texts may not be `shown`."""
    if not shown:
        return [(choice, None) for choice in sorted(request.choices.all(), key=lambda choice: choice.index)]
    return [(choice, OutputDelta.of(pieces)) for choice, pieces in whole(request)]


def compact(pks: list[int], tokens: int) -> list[int]:
    """Merges the chunks of these ended, locked requests, up to about this many tokens. Returns those it finished."""
    unmerged = Choice.objects.filter(Exists(Chunk.objects.filter(choice=OuterRef("pk"), first__gt=0)), request__in=pks)
    choices, done = [], pks
    for pk, request, count in unmerged.order_by("request").values_list("pk", "request", "pieces")[:tokens]:
        if tokens <= 0:
            done = pks[: pks.index(request)]
            break
        choices.append(pk)
        tokens -= count
    chunks = Chunk.objects.filter(choice__in=choices)
    merged: dict[int, tuple[list[Any], ...]] = {pk: ([], [], []) for pk in choices}
    for pk, data in chunks.order_by("choice", "first").values_list("choice", "data"):
        for so_far, more in zip(merged[pk], (data["ids"], data["content"], _marks(data)), strict=True):
            so_far += more
    chunks.delete()
    Chunk.objects.bulk_create(Chunk(choice_id=pk, first=0, count=len(m[0]), data=_data(*m)) for pk, m in merged.items())
    return done


def _data(ids: list[Any], texts: list[str], marks: list[Any]) -> dict[str, list[Any]]:
    return {"ids": ids, "content": texts} | ({"marks": marks} if any(marks) else {})


def _marks(data: dict[str, list[Any]]) -> list[Any]:
    return data.get("marks") or [None] * len(data["ids"])


def _chunks(choices: Sequence[Choice], offsets: Mapping[int, int]) -> Iterator[tuple[int, Any, slice]]:
    """Yields each chunk's choice and data, and the part of its lists that is wanted."""
    starts = {choice.pk: offsets.get(choice.pk, 0) for choice in choices}
    if ends := {choice.pk: choice.pieces for choice in choices if choice.pieces > starts[choice.pk]}:
        chunks = Chunk.objects.filter(choice__in=ends, first__gt=min(starts[pk] for pk in ends) - F("count"))
        for pk, first, data in chunks.order_by("choice", "first").values_list("choice", "first", "data"):
            yield pk, data, slice(max(0, starts[pk] - first), max(0, ends[pk] - first))
