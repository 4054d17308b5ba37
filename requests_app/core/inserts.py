"""Inserts many rows in a fraction of the time of `bulk_create`, for a transaction that others wait behind."""

from collections.abc import Iterable
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Model

from requests_app.core.database import in_batches, placeholders

M = TypeVar("M", bound=Model)
ROWS = 500  # in one statement, as SQLite allows 32,766 parameters


def insert_all(new: Iterable[M]) -> list[M]:
    """Saves new objects of one model, and gives them their ids. Their values must be hashable, and not expressions.

    The rows of one call have most of their values in common, and such a value is converted and sent only once.
    """
    connection, objects = connections[DEFAULT_DB_ALIAS], list(new)
    for some in in_batches(objects, ROWS):
        meta: Any = some[0]._meta
        common, own = {}, {}
        for field in meta.concrete_fields:
            values = [each.__dict__[field.attname] for each in some]
            if len(set(values)) > 1:
                own[f'"{field.column}"'] = [field.get_db_prep_save(value, connection) for value in values]
            elif values[0] is not None:
                common[f'"{field.column}"'] = field.get_db_prep_save(values[0], connection)
        rows = list(zip(range(len(some)), *own.values(), strict=True))
        selected = [placeholders(common), *(f"column{number + 2}" for number in range(len(own)))]
        with connection.cursor() as cursor:
            cursor.execute(
                f"INSERT INTO {meta.db_table} ({','.join([*common, *own])}) SELECT {','.join(selected)}"
                f" FROM (VALUES {','.join([f'({placeholders(rows[0])})'] * len(rows))}) AS given"
                " ORDER BY column1 RETURNING id",
                [*common.values(), *(value for row in rows for value in row)],
            )
            ids = sorted(pk for (pk,) in cursor.fetchall())  # they are given out in the order of the rows
        for each, pk in zip(some, ids, strict=True):
            each.pk, each._state.adding, each._state.db = pk, False, connection.alias
    return objects
