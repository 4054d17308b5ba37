"""The database that is copied. It is only read, one row at a time, while nothing else can write to it."""

import sqlite3
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from django.core.management import CommandError
from django.db import OperationalError
from django.db.models import Field
from psycopg import Copy

from reins.copying.tables import Figures, Table, kind_of, lift_time_limits, query
from requests_app.core import database
from requests_app.models import Process
from requests_app.models.fields import AnyTextField, JsonTextField, escaped, printable, unescaped
from requests_app.models.processes import EXPIRY

WAIT_MILLISECONDS = 1000  # for another program to let go


class Source(ABC):
    """Make it, and lock it, while its database is Django's default."""

    format: str  # of the COPY that `send` feeds

    def __init__(self, connection: Any) -> None:
        self.connection, self.name = connection, database.describe()
        self.altered: Counter[str] = Counter()  # how many values of each column PostgreSQL could not take as they were

    @contextmanager
    def locked(self, tables: list[Table]) -> Iterator[None]:
        if living := [f"{each.kind} on {each.host}, pid {each.pid}" for each in Process.objects.living()]:
            raise CommandError(
                f"Reins is running on {self.name} ({'; '.join(living)}), and what it wrote from now on would be lost. "
                f"Stop it first. A process that was killed counts as running for {EXPIRY.total_seconds():g} s."
            )
        with closing(self.connection):  # which ends the transaction, and releases its locks
            if not self._lock(tables):
                raise CommandError(
                    f"Another program has {self.name} open, and what it wrote from now on would be lost. Stop it first."
                )
            yield

    def count(self, table: Table) -> int:
        return query(self.connection, f'SELECT count(*) FROM "{table.name}"')[0][0]

    def figures(self, table: Table) -> Figures:
        """What a copy of the table must add up to."""
        return table.figures(self.connection)

    def key_of_row(self, table: Table, number: int) -> Any:
        """The primary key of the row that was sent as this one, counting from 1."""
        key = f'"{table.key.column}"'
        sql = f'SELECT {key} FROM "{table.name}" ORDER BY {key} LIMIT 1 OFFSET %s'
        return query(self.connection, sql, number - 1)[0][0]

    @abstractmethod
    def last_id(self, table: Table) -> int:
        """The highest that was ever given out. Its row may have been deleted, while other rows still name it."""

    @abstractmethod
    def send(self, table: Table, copy: Copy) -> Iterator[None]:
        """Writes the rows in the order of their primary keys, and yields after each."""

    @abstractmethod
    def _lock(self, tables: list[Table]) -> bool:
        """Begins a transaction, unless another program has the database open. A frozen server has no heartbeat."""


class SqliteSource(Source):
    format = "text"  # in which PostgreSQL reads SQLite's own forms of times, booleans and UUIDs

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._growth: defaultdict[str, Counter[str]] = defaultdict(Counter)  # the bytes that escapes have added

    def figures(self, table: Table) -> Figures:
        figures = super().figures(table)
        return figures | {name: figures[name] + more for name, more in self._growth[table.name].items()}

    def last_id(self, table: Table) -> int:
        found = query(self.connection, "SELECT seq FROM sqlite_sequence WHERE name = %s", table.name)
        return found[0][0] if found else 0

    def send(self, table: Table, copy: Copy) -> Iterator[None]:
        texts = [at for at, field in enumerate(table.fields) if kind_of(field) == "text"]
        sql = f'SELECT {", ".join(map(_as_stored, table.fields))} FROM "{table.name}" ORDER BY "{table.key.column}"'
        with self.connection.cursor() as cursor, self.connection.wrap_database_errors:
            for row in map(list, cursor.cursor.execute(sql)):
                for at in texts:
                    if (data := row[at]) is not None:
                        is_plain = data.isascii() and 0 not in data
                        row[at] = data.decode() if is_plain else self._storable(data, table, table.fields[at])
                copy.write_row(row)
                yield

    def _storable(self, data: bytes, table: Table, field: Field) -> str:
        """SQLite takes any bytes as text. PostgreSQL refuses NUL, half a surrogate pair, and what is not UTF-8."""
        try:
            text, is_broken = data.decode(errors="surrogatepass"), False
        except UnicodeDecodeError:
            text, is_broken = data.decode(errors="replace"), True
        storable = escaped(unescaped(text)) if isinstance(field, AnyTextField) else printable(text) or ""
        if is_broken or storable != text:
            self._growth[table.name][f"bytes of {field.column}"] += len(storable.encode()) - len(data)
            if is_broken or not isinstance(field, AnyTextField | JsonTextField):  # These two read their escapes back.
                self.altered[f"{table.name}.{field.column}"] += 1
        return storable

    def _lock(self, tables: list[Table]) -> bool:
        """With a write-ahead log, SQLite gives an exclusive lock only to the one connection that has the file open."""
        query(self.connection, f"PRAGMA busy_timeout = {WAIT_MILLISECONDS}")
        query(self.connection, "PRAGMA locking_mode = EXCLUSIVE")
        try:
            query(self.connection, "BEGIN IMMEDIATE")
        except OperationalError as error:
            if getattr(error.__cause__, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True


class PostgresqlSource(Source):
    format = "binary"

    def last_id(self, table: Table) -> int:
        sql = "SELECT pg_sequence_last_value(pg_get_serial_sequence(quote_ident(%s), %s))"
        return query(self.connection, sql, table.name, table.key.column)[0][0] or 0

    def send(self, table: Table, copy: Copy) -> Iterator[None]:
        rows = f'SELECT {table.columns} FROM "{table.name}" ORDER BY "{table.key.column}"'
        with self.connection.cursor() as cursor, cursor.copy(f"COPY ({rows}) TO STDOUT (FORMAT binary)") as reading:
            copy.write(reading.read())  # There is one block more than there are rows.
            for block in reading:
                copy.write(block)
                yield

    def _lock(self, tables: list[Table]) -> bool:
        lift_time_limits(self.connection)
        others = """
            SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
            AND application_name IN ('reins', nullif(current_setting('application_name'), ''))
        """
        if query(self.connection, others):
            return False
        names = ", ".join(f'"{table.name}"' for table in tables)
        # The snapshot is taken by the first query, so it has all that was committed before the lock.
        query(self.connection, "BEGIN ISOLATION LEVEL REPEATABLE READ")
        query(self.connection, f"SET LOCAL lock_timeout = {10 * WAIT_MILLISECONDS}")  # autovacuum yields after a second
        try:
            query(self.connection, f"LOCK TABLE {names} IN SHARE MODE")
        except OperationalError as error:
            if getattr(error.__cause__, "sqlstate", None) != "55P03":
                raise
            return False
        return True


def _as_stored(field: Field) -> str:
    """A column as an expression, so that the driver neither parses its times nor decodes its texts."""
    column = f'"{field.column}"'
    if field.get_internal_type() == "DurationField":
        return f"{column} || ' microseconds'"
    return f"CAST({column} AS blob)" if kind_of(field) in ("text", "bytes") else f"+{column}"
