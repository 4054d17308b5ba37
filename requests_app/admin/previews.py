"""A line of a request's prompt, for lists. Only the start of each body is read, however large the body is."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from django.db import connection

from requests_app.admin import turns
from requests_app.core import database
from requests_app.models import Body
from requests_app.models.fields import printable

READ_BYTES = 2**14
LENGTH = 160

_TEXT = r'"((?:[^"\\]|\\u[0-9a-f]{4}|\\[^u]){1,400})'
_USER_TURN = re.compile(r'"role":"user","content":(?:\[\{"type":"\w+","text":)?' + _TEXT)
_ANY_TEXT = re.compile(r'"(?:prompt|input|query|content|text|system|instructions)":\[?' + _TEXT)


def read(pks: Sequence[int]) -> dict[int, str]:
    """The user's last message or, in a body too long for that to be found, the last one in its start.

    Call it in a `read_snapshot`, so that no body is blanked between being found and being read.
    """
    found = dict.fromkeys(pks, "")
    for pk, start in _starts(pks) if pks else ():
        found[pk] = printable(" ".join(_prompt(start)[: 4 * LENGTH].split())[:LENGTH]) or ""
    return found


def _prompt(start: str) -> str:
    with suppress(ValueError, RecursionError):
        said = [turn for turn in turns.of_input(json.loads(start)) if turn.text]
        return next(
            (turn.text for turn in reversed(said) if turn.role in ("user", "query")), said[0].text if said else ""
        )
    texts = _USER_TURN.findall(start)[-1:] or _ANY_TEXT.findall(start)
    return json.loads(f'"{texts[0]}"') if texts else ""


def _starts(pks: Sequence[int]) -> Iterator[tuple[int, str]]:
    table = Body._meta.db_table
    where = f"FROM {table} WHERE request_id IN ({database.placeholders(pks)})"
    with connection.cursor() as cursor:
        if database.is_postgresql():
            select = f"SELECT request_id, substr(input, 1, {READ_BYTES}) {where} AND input IS NOT NULL"
            yield from cursor.execute(select, list(pks)).fetchall()
            return
        # SQLite's `substr` loads the whole text. `typeof` and a blob handle do not.
        select = f"SELECT request_id, rowid {where} AND typeof(input) = 'text'"
        for pk, row in cursor.execute(select, list(pks)).fetchall():
            with connection.connection.blobopen(table, "input", row, readonly=True) as stored:
                yield pk, stored.read(READ_BYTES).decode(errors="replace")
