"""A choice's output is a list of pieces, usually one for each token.

The pieces are stored as a chunk for each commit while the choice runs, and as fewer, larger ones once it has ended.

A piece is a token's id and text, with marks for thinking, tool calls and logprobs. Every wire format is built from
pieces. Bodies and outputs have tables of their own, so that the request's row stays narrow.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from django.db import connection

from inference.interface.output import EngineOutput, Logprob, Ranking
from requests_app.core import database, statements
from requests_app.core.errors import ApiError
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import chunks, sql
from requests_app.lifecycle.chunks import Piece, chunk_data
from requests_app.models import Chunk, Request
from requests_app.models.fields import compact_json, escaped, unescaped

CHUNK_PIECES = 500  # about as many as are merged into one chunk, and as are read at once
ROW_BYTES = 200  # what reading a row is counted as, besides its text

_UNSENT_MARKS = ("call_text", "end_logprob", "version")
_SELECT = f"""
    SELECT "first", "count", data FROM {Chunk._meta.db_table} WHERE choice_id = %s AND "first" < %s
    AND "first" >= (SELECT max("first") FROM {Chunk._meta.db_table} WHERE choice_id = %s AND "first" <= %s)
    ORDER BY "first"
"""


class StoredChoice(NamedTuple):
    pk: int
    number: int  # its index among the request's choices
    pieces: int
    completion_tokens: int
    finish_reason: str | None
    held: str
    held_part: str


@dataclass
class OutputDelta:
    """Consecutive pieces of one choice, merged."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_text: str = ""  # the text of a tool call that is not complete
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Ranking] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    versions: list[tuple[str, int]] = field(default_factory=list)  # each piece's mark `version`
    refusal: str = ""
    extras: list[dict[str, Any]] = field(default_factory=list)  # each piece's mark `extra`

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "OutputDelta":
        output, texts, reasoning = cls(), [], []
        call_text: list[str] = []
        refusal: list[str] = []
        for text, marks in pieces:
            texts.append(text)
            if marks:
                reasoning.append(marks.get("reasoning", ""))
                output.calls += marks.get("calls", ())
                call_text = [] if "calls" in marks else call_text
                call_text.append(marks.get("call_text", ""))
                output.logprobs += marks.get("logprobs", ())
                output.prompt_logprobs += marks.get("prompt_logprobs", ())
                output.token_ids += marks.get("token_ids", ())
                refusal.append(marks.get("refusal", ""))
                if "version" in marks:
                    output.versions.append(marks["version"])
                if "extra" in marks:
                    output.extras.append(marks["extra"])
        output.text, output.reasoning, output.call_text = "".join(texts), "".join(reasoning), "".join(call_text)
        output.refusal = "".join(refusal)
        return output


def is_visible(piece: Piece) -> bool:
    """Whether a client is sent anything for the piece. A tool call is sent only once it is complete."""
    text, marks = piece
    return bool(text) or any(value for name, value in (marks or {}).items() if name not in _UNSENT_MARKS)


def write(outputs: Mapping[int, EngineOutput], serialized: Mapping[int, str]) -> dict[int, int]:
    """Stores new pieces, given by their choice's primary key, and returns the bytes of each choice's new chunk.

    The caller must have locked the requests. `serialized` has the compact JSON of the chunks that are large.
    """
    small, large, choices, sizes = [], [], [], {}
    for pk, new in outputs.items():
        count = len(new.tokens)
        if text := serialized.get(pk):
            large.append((pk, new.position, count, text))
        else:
            text = compact_json(chunk_data(new.tokens, new.texts, new.marks))
            small.append((pk, new.position, count, text))
        sizes[pk] = len(text)
        choices.append((pk, new.position + count, new.token_count, escaped(new.held), new.held_part, new.finish_reason))
    sql.ADD_CHUNKS.run(small)
    if large:
        database.write_rows(sql.ADD_LARGE_CHUNKS, large)
    sql.ADVANCE_CHOICES.run(choices)
    return sizes


def finish_open_choices(requests: Sequence[int], finish_reason: str) -> list[list[int]]:
    """The caller must have locked the requests. Returns the request, index and token count of each choice."""
    pks = statements.listed(requests)
    found = sql.OPEN_CHOICES.run(pks)
    statements.execute(sql.FINISH_CHOICES, finish_reason, pks)
    return sorted(found)


def stored_choices(requests: Sequence[int]) -> dict[int, list[StoredChoice]]:
    """The choices of each request, in order."""
    found: dict[int, list[StoredChoice]] = {pk: [] for pk in requests}
    for request, *values, held, held_part in sql.CHOICES.run(statements.listed(list(found))) if found else ():
        found[request].append(StoredChoice._make([*values, unescaped(held), held_part]))
    return found


def read_some(choice: StoredChoice, start: int, meter: Meter) -> list[Piece]:
    """The next pieces from `start`, up to the given row's count even if more is stored. None are left once blanked."""
    found: list[Piece] = []
    for first, count, text in _chunks(choice.pk, start, min(choice.pieces, start + CHUNK_PIECES)):
        skip, stop = max(0, start - first), min(count, choice.pieces - first)
        meter.count(ROW_BYTES + len(text) * (stop - skip) // count)
        found += (piece for _, piece in islice(chunks.pieces(text), skip, stop))
    return found


def each_piece(choice: StoredChoice, has_ended: bool, meter: Meter, with_marks: bool = True) -> Iterator[Piece]:
    """Yields a whole output, holding little of it at a time. A piece with very many logprobs comes in parts."""
    for wanted, text in _each_chunk(choice, meter):
        yield from (piece for position, piece in chunks.pieces(text, with_marks, split=True) if position in wanted)
    if choice.held and has_ended:
        yield held_piece(choice)


def read_tokens(choice: StoredChoice, meter: Meter) -> tuple[list[int], list[float | None]]:
    """The ids of an output's tokens, and each one's logprob if it has one. Pieces without an id are left out."""
    tokens, logprobs = [], []
    for wanted, text in _each_chunk(choice, meter):
        # A token's own logprob comes after those of an echoed prompt.
        found = {
            position: marks["logprobs"][-1][1] if marks.get("logprobs") else marks.get("end_logprob")
            for position, (_, marks) in chunks.pieces(text, split=True)
            if marks and ("logprobs" in marks or "end_logprob" in marks)
        }
        for position, token in enumerate(chunks.ids(text)):
            if position in wanted and isinstance(token, int):
                tokens.append(token)
                logprobs.append(found.get(position))
    return tokens, logprobs


def logprobs_in(pieces: Iterable[Piece], mark: str = "logprobs") -> Iterator[list[Any]]:
    """Yields the entries of one of `chunks.LONG_MARKS`, in short lists."""
    entries = (entry for _, marks in pieces if marks for entry in marks.get(mark, ()))
    return iter(lambda: list(islice(entries, chunks.LOGPROBS_AT_ONCE)), [])


def rankings_of(choice: StoredChoice, meter: Meter) -> Iterator[list[Ranking]]:
    """Yields the `prompt_logprobs` of a prompt's first choice, in short lists."""
    return logprobs_in(each_piece(choice._replace(pieces=min(1, choice.pieces)), False, meter), "prompt_logprobs")


def without_logprobs(pieces: Iterable[Piece]) -> tuple[OutputDelta, set[str]]:
    """Merges all else that the pieces have. Also returns which of `chunks.LONG_MARKS` they had."""
    found: set[str] = set()

    def strip(piece: Piece) -> Piece:
        if marks := piece[1]:
            found.update([name for name in chunks.LONG_MARKS if marks.pop(name, None)])
        return piece

    return OutputDelta.of(map(strip, pieces)), found


def held_piece(choice: StoredChoice) -> Piece:
    """Text that was still held back when its request ended counts as one more piece."""
    return (choice.held, None) if choice.held_part == "content" else ("", {choice.held_part: choice.held})


def read_choices(request: Request) -> list[tuple[StoredChoice, OutputDelta]]:
    """Each choice with its whole output. It has no bound on memory, so a reply must use `each_piece`."""
    choices = stored_choices([request.pk])[request.pk]
    return [(choice, OutputDelta.of(each_piece(choice, not request.is_live, Meter()))) for choice in choices]


def read_ended(requests: Sequence[int]) -> dict[int, list[tuple[StoredChoice, OutputDelta]]]:
    """`read_choices` for many ended requests, in two statements. Each output has its token ids, asked for or not."""
    texts = defaultdict(list)
    for choice, text in statements.execute(sql.ALL_CHUNKS, statements.listed(requests)):
        texts[choice].append(text)

    def whole(choice: StoredChoice) -> OutputDelta:
        stored = [piece for text in texts[choice.pk] for _, piece in chunks.pieces(text)]
        output = OutputDelta.of([*stored, held_piece(choice)])
        output.token_ids = [token for text in texts[choice.pk] for token in chunks.ids(text) if isinstance(token, int)]
        return output

    return {pk: [(each, whole(each)) for each in choices] for pk, choices in stored_choices(requests).items()}


def _each_chunk(choice: StoredChoice, meter: Meter) -> Iterator[tuple[range, str]]:
    """Yields each chunk's text, with the positions in it that are new. Chunks may be merged between two reads."""
    start = 0
    while start < choice.pieces:
        if not (rows := _chunks(choice.pk, start, min(choice.pieces, start + CHUNK_PIECES))):
            raise ApiError("texts_blanked", "The request's texts were removed while they were being read.")
        meter.count(sum(len(text) for _, _, text in rows))
        for first, count, text in rows:
            yield range(start - first, choice.pieces - first), text
            start = first + count


def _chunks(choice: int, start: int, end: int) -> list[tuple[int, int, str]]:
    """The first offset, the count and the text of each chunk that has any of these pieces.

    It is one statement, so it sees a choice's chunks either before they are merged or after.
    """
    if start >= end:
        return []
    with connection.cursor() as cursor:
        cursor.execute(_SELECT, [choice, end, choice, start])
        return cursor.fetchall()
