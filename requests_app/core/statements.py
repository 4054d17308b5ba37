"""SQL statements that read or write a whole batch of rows, with a text that is built only once.

The rows go in as one JSON parameter, and come out as one JSON value. So the driver does nothing for each value, and
SQLite compiles each statement once. It also matters that SQLite's driver gives up the GIL for every row that it returns
or is given: behind a busy event loop, that would keep the write lock for a switch interval each time.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any, Generic, TypeVar

from django.db import DEFAULT_DB_ALIAS, connection, connections, models
from django.db.models.base import ModelState

from requests_app.core.database import is_postgresql

M = TypeVar("M", bound=models.Model)
Converters = list[tuple[int, Callable[[Any], Any]]]  # each with the position of its column

NOW = "clock_timestamp()" if is_postgresql() else "NULL"  # `time_of` reads it
LOCKED = "FOR NO KEY UPDATE OF request" if is_postgresql() else ""  # for a statement that calls its table `request`
UNLESS_LOCKED = f"{LOCKED} SKIP LOCKED" if is_postgresql() else ""
BYTES = "octet_length" if is_postgresql() else "length"  # of ASCII text

listed = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def among(column: str, kind: str = "bigint") -> str:
    """A condition whose one parameter is `listed(values)`."""
    if is_postgresql():  # The planner takes such an array to be short, and so looks its items up in an index.
        return f"{column} = ANY(ARRAY(SELECT CAST(json_array_elements_text(CAST(%s AS json)) AS {kind})))"
    return f"{column} IN (SELECT value FROM json_each(%s))"


def given(kinds: Mapping[str, str]) -> str:
    """A table called `given`, with columns of these names and SQL types. Its one parameter is `listed(rows)`."""
    if is_postgresql():
        columns = (f'CAST(value->>{at} AS {kind}) AS "{name}"' for at, (name, kind) in enumerate(kinds.items()))
        return f"(SELECT {', '.join(columns)} FROM jsonb_array_elements(CAST(%s AS jsonb))) AS given"
    columns = (f"json_extract(value, '$[{at}]') AS \"{name}\"" for at, name in enumerate(kinds))
    # The offset keeps the inner query apart. Otherwise SQLite would write out a row's JSON again for each column.
    return f"(SELECT {', '.join(columns)} FROM (SELECT value FROM json_each(%s) LIMIT -1 OFFSET 0)) AS given"


def stored_time(at: datetime) -> str:
    """As Django stores it in SQLite. Its sessions with PostgreSQL are in UTC, so they read it too."""
    return str(at.astimezone(UTC).replace(tzinfo=None))


def time_of(stored: str | None) -> datetime:
    """Reads a stored time, or NOW."""
    if stored is None:
        return datetime.now(UTC)
    return datetime.fromisoformat(stored if is_postgresql() else f"{stored}Z")


def execute(sql: str, *params: Any) -> list[Any]:
    with connections[DEFAULT_DB_ALIAS].cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchall() if cursor.description else []


def instance(model: type[M], values: dict[str, Any]) -> M:
    """A saved object, made ten times as fast as by its class. It loads the fields that `values` lacks on demand."""
    state, made = ModelState(), object.__new__(model)
    state.adding, state.db = False, DEFAULT_DB_ALIAS
    values["_state"], made.__dict__ = state, values
    return made


class Select:
    """`source` is all that follows the columns. Each of `once` is one more value, which has no parameters."""

    def __init__(self, columns: Sequence[str], source: str, once: Sequence[str] = ()) -> None:
        names = [f"c{at}" for at in range(len(columns))]
        inner = ", ".join(f"{column} AS {name}" for column, name in zip(columns, names, strict=True))
        rows = "json_agg(json_build_array({}))" if is_postgresql() else "json_group_array(json_array({}))"
        values = [f"CAST({rows.format(', '.join(names))} AS text)", *(f"CAST({each} AS text)" for each in once)]
        self._sql = f"SELECT {', '.join(values)} FROM (SELECT {inner} {source}) AS found"

    def run(self, *params: Any) -> list[list[Any]]:
        """The values are as they are stored: a time is text, and on SQLite a boolean is a number."""
        return self.fetch(*params)[0]

    def fetch(self, *params: Any) -> tuple[list[list[Any]], list[str | None]]:
        """Returns the rows, and the values of `once` as text."""
        [(rows, *once)] = execute(self._sql, *params)
        return json.loads(rows or "[]"), once


class SelectObjects(Generic[M]):
    """Reads objects with only these fields, from the table that `source` calls `alias`. `extra` adds attributes."""

    def __init__(
        self, model: type[M], alias: str, names: Sequence[str], source: str, extra: Mapping[str, str] | None = None
    ) -> None:
        fields = _fields(model, names)
        self._model, self._names = model, [*names, *(extra or ())]
        self._select = Select([*(f'{alias}."{field.column}"' for field in fields), *(extra or {}).values()], source)
        self._converters = [(at, read) for at, field in enumerate(fields) if (read := _reader(field))]

    def run(self, *params: Any) -> Iterator[M]:
        """It reads all of the rows at once, and makes each object when it is asked for."""
        rows = _converted(self._select.run(*params), self._converters)
        return (instance(self._model, dict(zip(self._names, row, strict=True))) for row in rows)


class Insert(Generic[M]):
    """Inserts rows that have only these fields. By default, they have all but the primary key."""

    def __init__(self, model: type[M], names: Sequence[str] = ()) -> None:
        names = names or [field.attname for field in model._meta.concrete_fields if not field.primary_key]
        fields = _fields(model, names)
        columns = ", ".join(f'"{field.column}"' for field in fields)
        self._sql = f"INSERT INTO {model._meta.db_table} ({columns}) SELECT * FROM {given(_kinds(fields))}"
        self._values_of = itemgetter(*names)
        self._converters = [(at, write) for at, field in enumerate(fields) if (write := _writer(field))]

    def run(self, rows: Sequence[Sequence[Any]]) -> None:
        """The values must be as they are stored."""
        if rows:
            execute(self._sql, listed(rows))

    def save(self, new: Iterable[M]) -> None:
        """Inserts objects, and gives them their ids."""
        if not (objects := list(new)):
            return
        rows = listed(list(_converted((list(self._values_of(vars(each))) for each in objects), self._converters)))
        if is_postgresql():
            ids: Sequence[int] = sorted(pk for (pk,) in execute(f"{self._sql} RETURNING id", rows))
        else:
            with connections[DEFAULT_DB_ALIAS].cursor() as cursor:
                last = cursor.execute(self._sql, [rows]).lastrowid
            ids = range(last - len(objects) + 1, last + 1)
        for each, pk in zip(objects, ids, strict=True):  # Ids are given out in the order of the rows.
            vars(each)["id"] = pk


class Update:
    """Sets these fields of each row to its own values. `also` has assignments that are the same for all rows."""

    def __init__(self, model: type[models.Model], names: Sequence[str], also: Sequence[str] = ()) -> None:
        fields = _fields(model, names)
        changes = ", ".join([*(f'"{field.column}" = given."{field.column}"' for field in fields), *also])
        rows = given({"pk": "bigint"} | _kinds(fields))
        self._sql = f"UPDATE {model._meta.db_table} SET {changes} FROM {rows} WHERE id = given.pk"
        if is_postgresql():  # It takes any JSON for a hundred rows, and would scan a small table for so many.
            self._sql += f" AND {among('id')}"

    def run(self, rows: Sequence[Sequence[Any]], *params: Any) -> None:
        """A row is a primary key and then stored values. `params` are those of `also`."""
        if rows:
            execute(self._sql, *params, listed(rows), *([listed([row[0] for row in rows])] * is_postgresql()))


def _fields(model: type[models.Model], names: Sequence[str]) -> list[Any]:
    return [model._meta.get_field(name) for name in names]


def _kinds(fields: Sequence[Any]) -> dict[str, str]:
    """A cast to `varchar` would cut a value that is too long, where the column refuses it."""
    return {f.column: "text" if isinstance(f, models.CharField) else f.cast_db_type(connection) for f in fields}


def _reader(field: Any) -> Callable[[Any], Any] | None:
    if isinstance(field, models.DateTimeField):
        return time_of
    return bool if isinstance(field, models.BooleanField) else getattr(field, "from_db_value", None)


def _writer(field: Any) -> Callable[[Any], Any] | None:
    if isinstance(field, models.DateTimeField):
        return stored_time
    if isinstance(field, models.UUIDField):
        return lambda value: value.hex
    return field.get_prep_value if hasattr(field, "from_db_value") else None


def _converted(rows: Iterable[list[Any]], converters: Converters) -> Iterator[list[Any]]:
    for row in rows:
        for at, convert in converters:
            if row[at] is not None:
                row[at] = convert(row[at])
        yield row
