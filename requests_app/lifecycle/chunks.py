"""The stored text of a chunk: `{"ids":[…],"content":[…]}`, with `"marks":[…]` last if any piece has some.

A quotation mark inside a JSON string is escaped, so a search for a key finds only the key. That lets chunks be merged
without being parsed, and a large one be parsed a little at a time.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from inference.interface.output import Marks

Piece = tuple[str, Marks | None]  # its content, and whatever else it has

PARSED_WHOLE = 2**17  # characters; one call parses these in a few milliseconds, and holds the GIL meanwhile
LOGPROBS_AT_ONCE = 128
LONG_MARKS = ("logprobs", "prompt_logprobs")  # lists that can have an entry for each token of a prompt

_IDS, _CONTENT, _MARKS, _END = '{"ids":[', '],"content":[', '],"marks":[', "]}"
_parse_at = json.JSONDecoder().raw_decode


def chunk_data(ids: list[Any], texts: list[str], marks: list[Any]) -> dict[str, list[Any]]:
    return {"ids": ids, "content": texts} | ({"marks": marks} if any(marks) else {})


def merge(chunks: Sequence[tuple[int, str]]) -> str:
    """Joins consecutive chunks, each given as its number of pieces and its text."""
    ids, content, marks = [], [], []
    for count, text in chunks:
        before, _, own_marks = text[len(_IDS) : -len(_END)].partition(_MARKS)
        own_ids, _, own_content = before.partition(_CONTENT)
        ids.append(own_ids)
        content.append(own_content)
        marks.append((count, own_marks))
    last = ""
    if any(own for _, own in marks):
        last = _MARKS + ",".join(own or ",".join(["null"] * count) for count, own in marks)
    return f"{_IDS}{','.join(ids)}{_CONTENT}{','.join(content)}{last}{_END}"


def ids(text: str) -> list[int | str]:
    return _parse_at(text, len(_IDS) - 1)[0]


def pieces(text: str, with_marks: bool = True, split: bool = False) -> Iterator[tuple[int, Piece]]:
    """Yields each piece with its position in the chunk.

    A piece that echoes a prompt has a logprob for each of its tokens. With `split`, most of those come before it, in
    pieces that have the same position and no content.
    """
    content, at = _parse_at(text, text.index(_CONTENT) + len(_CONTENT) - 1)
    if not (with_marks and text.startswith(_MARKS, at - 1)):
        return enumerate(zip(content, repeat(None)))
    at += len(_MARKS) - 1
    if len(text) <= PARSED_WHOLE:
        return enumerate(zip(content, _parse_at(text, at - 1)[0], strict=True))
    return _parse_marks(text, at, content, split)


def _parse_marks(text: str, at: int, content: list[str], split: bool) -> Iterator[tuple[int, Piece]]:
    for position, own_content in enumerate(content):
        if text.startswith("null", at):
            at += len("null,")
            yield position, (own_content, None)
            continue
        marks: Marks = {}
        at += len("{")
        while text[at] != "}":
            name, at = _parse_at(text, at)
            if name in LONG_MARKS:
                marks[name], at = [], at + len(":[")
                while text[at] != "]":
                    if split and len(marks[name]) == LOGPROBS_AT_ONCE:
                        yield position, ("", {name: marks[name]})
                        marks[name] = []
                    entry, at = _parse_at(text, at)
                    marks[name].append(entry)
                    at += text[at] == ","
                at += len("]")
            else:
                marks[name], at = _parse_at(text, at + len(":"))
            at += text[at] == ","
        at += len("},")
        yield position, (own_content, marks)
