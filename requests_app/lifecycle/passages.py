"""Stores, reads and removes passages, through which a response that continues another stores only what is new."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from django.db import connection

from requests_app.core import database, json_text
from requests_app.models import Body, Passage

_LOCK = "reins passages"
_TABLE = Passage._meta.db_table
_WITH_ANCESTORS = f"""
    WITH RECURSIVE chain (id, parent_id) AS (
        SELECT id, parent_id FROM {_TABLE} WHERE id IN ({{ids}})
        UNION SELECT own.id, own.parent_id FROM {_TABLE} AS own JOIN chain ON own.id = chain.parent_id
    )
"""
_READ = f"""{_WITH_ANCESTORS}
    SELECT id, length, history, messages FROM {_TABLE} WHERE id IN (SELECT id FROM chain) ORDER BY id
"""
_USES = f"""{_WITH_ANCESTORS}
    SELECT id, parent_id, EXISTS (SELECT 1 FROM {Body._meta.db_table} WHERE passage_id = chain.id) OR EXISTS (
        SELECT 1 FROM {_TABLE} AS child WHERE child.parent_id = chain.id AND child.id NOT IN (SELECT id FROM chain)
    ) FROM chain ORDER BY id DESC
"""


class StoredPassage(NamedTuple):
    pk: int
    length: int
    history: str | None
    text: str  # its messages, as a JSON list


class NewPassage(NamedTuple):
    parent: int | None
    text: str  # the messages that its parent lacks
    messages: list[dict[str, Any]]  # all of them
    history: str | None


def read(last: int) -> list[StoredPassage]:
    """The passage's ancestors, oldest first, and then itself."""
    with connection.cursor() as cursor:
        return list(map(StoredPassage._make, cursor.execute(_READ.format(ids="%s"), [last]).fetchall()))


def store(new: NewPassage) -> int:
    """Call it in the transaction that stores its body."""
    database.advisory_lock(_LOCK, is_shared=True)
    parent, text = new.parent, new.text
    if parent and not Passage.objects.filter(pk=parent).exists():  # it has been removed since it was read
        parent, text = None, json_text.dumps(new.messages)
    with connection.cursor() as cursor:
        insert = f"INSERT INTO {_TABLE} (parent_id, messages, length, history) VALUES (%s, %s, %s, %s) RETURNING id"
        return cursor.execute(insert, [parent, text, len(new.messages), new.history]).fetchone()[0]


def detach(requests: Collection[int]) -> None:
    """Takes these locked requests' passages from their bodies, and deletes those that nothing else has."""
    bodies = Body.objects.filter(request__in=requests, passage__isnull=False)
    if own := list(bodies.values_list("passage", flat=True)):
        database.advisory_lock(_LOCK)
        bodies.update(passage=None)
        for some in database.in_batches(_unused(own)):
            Passage.objects.filter(pk__in=some).delete()


def _unused(pks: Sequence[int]) -> list[int]:
    needed, unused = set(), []
    with connection.cursor() as cursor:
        for pk, parent, is_used in cursor.execute(_USES.format(ids=database.placeholders(pks)), pks).fetchall():
            if is_used or pk in needed:  # A child has a higher id, so it has been seen already.
                needed.add(parent)
            else:
                unused.append(pk)
    return unused
