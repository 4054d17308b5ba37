"""Writes CSV that a spreadsheet can open safely. A cell of any size can be written from its parts."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from requests_app.models.fields import printable

AT_ONCE = 2**15  # characters in one call of a regular expression, which holds the GIL

_SIGN = "[-=+@\uff0d\uff1d\uff0b\uff20]"
_FORMULA_AT_START = re.compile(rf'[\t\r\n]|[\s"]*+{_SIGN}')
# In many locales a spreadsheet splits at semicolons and tabs even in quotes. The second branch skips a run of tabs
# that leads to no formula, which would otherwise be scanned once for each of them.
_FORMULA_INSIDE = re.compile(rf'([;\t][\s"]*+)(?={_SIGN})|\t[\s"]*+')
_BLANKS = re.compile(r'[\s"]*+;?')
_NEEDS_QUOTES = re.compile('[,"\r\n]')

# JSON always escapes the first 32 characters. A surrogate pair is two of these escapes.
_UNNEEDED_ESCAPES = re.compile(r"(?:\\u(?!00[01])[0-9a-f]{4})+")
_CUT_ESCAPE = re.compile(r"(?:\\ud[89ab]..)?(?:\\(?:u.{0,3})?)?\Z")


def row(values: Iterable[Any]) -> str:
    """These cells, with no line break after them."""
    text = io.StringIO()
    csv.writer(text).writerow(map(_cell, values))
    return text.getvalue().removesuffix("\r\n")


def long_cell(parts: Iterable[str]) -> Iterator[str]:
    """What `row` would write for the text that these parts make."""
    safe = _without_formulas(printable(part) or "" for part in _short(parts))
    plain = []
    for part in safe:
        plain.append(part)
        if _NEEDS_QUOTES.search(part):
            yield '"'
            yield from (each.replace('"', '""') for each in itertools.chain(plain, safe))
            yield '"'
            return
    yield from plain


def readable_json(stored: Iterable[str]) -> Iterator[str]:
    """Turns slices of compact ASCII JSON into what `json.dumps(…, ensure_ascii=False)` gives, without parsing it."""
    cut, in_string = "", False
    for part in _short(stored):
        # The text has no control characters, so three of them can stand for other things.
        text = (cut + part).replace("\\\\", "\0").replace('\\"', "\1")
        end = next(_CUT_ESCAPE.finditer(text, max(0, len(text) - 12))).start()
        runs, cut = text[:end].split('"'), text[end:]
        if outside := runs[in_string::2]:
            runs[in_string::2] = "\2".join(outside).replace(",", ", ").replace(":", ": ").split("\2")
        in_string ^= len(runs) % 2 == 0
        text = _UNNEEDED_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), '"'.join(runs))
        yield text.replace("\0", "\\\\").replace("\1", '\\"')


def _cell(value: Any) -> Any:
    if isinstance(value, (dict, list, bool)):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str) or (value[:1].isalnum() and value.isprintable() and ";" not in value):
        return value  # Most cells are like this, and an export may have millions.
    return _defuse(printable(value) or "", is_start=True)


def _defuse(text: str, is_start: bool) -> str:
    """Puts an apostrophe wherever a spreadsheet could see the start of a formula."""
    inside = _FORMULA_INSIDE.sub(lambda run: run[0].replace(";", ";'").replace("\t", "\t'") if run[1] else run[0], text)
    return f"'{inside}" if is_start and _FORMULA_AT_START.match(text) else inside


def _without_formulas(parts: Iterable[str]) -> Iterator[str]:
    """Holds back the blanks at the end of a part, until it is known whether a formula's sign follows them."""
    held: list[str] = []
    is_start = True
    for part in parts:
        blanks = next(_BLANKS.finditer(part[::-1]))[0]
        end = len(part) - len(blanks)
        if end or blanks.endswith(";"):
            yield _defuse("".join([*held, part[:end]]), is_start)
            held, is_start = [], False
        held.append(part[end:])
    yield _defuse("".join(held), is_start)


def _short(parts: Iterable[str]) -> Iterator[str]:
    return (part[start : start + AT_ONCE] for part in parts for start in range(0, len(part), AT_ONCE))
