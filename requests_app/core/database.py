"""What differs between SQLite and PostgreSQL, and how a connection gets through an outage."""

import select
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeVar

from django.conf import settings
from django.db import DatabaseError, OperationalError, connection
from django.db.models import BigIntegerField, ExpressionWrapper, F, Model
from django.utils import timezone

from requests_app.core.outages import Outage

T = TypeVar("T")
RETRY_SECONDS = 0.5

# How long a frozen process may keep its locks. Those who wait for them must still beat before they expire.
LOCK_SECONDS = settings.REINS_EXPIRY_SECONDS / 2


def is_postgresql() -> bool:
    return connection.vendor == "postgresql"


def describe() -> str:
    return " on ".join(str(part) for name in ("NAME", "HOST") if (part := connection.settings_dict[name]))


def now() -> datetime:
    """By the clock that all processes share."""
    if not is_postgresql():
        return timezone.now()
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        return cursor.fetchone()[0]


@contextmanager
def read_snapshot() -> Iterator[None]:
    """Queries inside all see the same commit, so a live record's counts and texts agree.

    `atomic` would do that too, but on SQLite it takes the write lock.
    """
    if connection.in_atomic_block:
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" if is_postgresql() else "BEGIN")
        try:
            if is_postgresql():  # it locks no row, and a big record takes long to put together
                cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield
        finally:
            cursor.execute("ROLLBACK")


def in_batches(items: Sequence[T], size: int = 2000) -> Iterator[Sequence[T]]:
    """Keeps a statement's parameters, and a notice, within their limits."""
    return (items[start : start + size] for start in range(0, len(items), size))


def write_rows(statement: str, rows: Sequence[Sequence[Any]]) -> None:
    """Run a statement whose `{values}` is a table of the rows, with the columns `column1`, `column2` and so on.

    Flushes and aborts use it, since the ORM would cost more than the commit. psycopg's `executemany` will not do:
    PostgreSQL never times out a client that freezes in the middle of its pipeline.
    """
    with connection.cursor() as cursor:
        for some in in_batches(rows):
            values = "VALUES " + ",".join([f"({placeholders(some[0])})"] * len(some))
            cursor.execute(statement.format(values=values), [value for row in some for value in row])


def add_to_rows(
    model: type[Model], keys: Sequence[str], sums: Sequence[str], rows: Mapping[tuple[Any, ...], Sequence[float]]
) -> None:
    """Adds to the `sums` columns of the row that has each tuple of `keys`, and creates the rows that are missing.

    The rows are written in sorted order, so that two processes that add at the same time cannot deadlock.
    """
    fields: list[Any] = [model._meta.get_field(name) for name in keys]
    stored = [(*(f.get_prep_value(value) for f, value in zip(fields, key, strict=True)), *rows[key]) for key in rows]
    table, quoted = model._meta.db_table, ", ".join(f'"{key}"' for key in keys)
    additions = ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in sums)
    insert = f"INSERT INTO {table} ({quoted}, {', '.join(sums)}) {{values}}"
    write_rows(f"{insert} ON CONFLICT ({quoted}) DO UPDATE SET {additions}", sorted(stored))


def unindexed(number: str) -> ExpressionWrapper:
    """A column to order or group a few rows by. Given the column itself, SQLite may walk all rows to save a sort."""
    return ExpressionWrapper(F(number) + 0, BigIntegerField())


def placeholders(values: Sized) -> str:
    return ",".join(["%s"] * len(values))


def bound_session(connection: Any, **signal: Any) -> None:
    """Has PostgreSQL drop a connection whose process froze inside a transaction, or while being sent rows."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"SET idle_in_transaction_session_timeout = {1000 * LOCK_SECONDS:.0f}")
            cursor.execute(f"SET tcp_user_timeout = {1000 * LOCK_SECONDS:.0f}")


def refresh() -> None:
    """Between uses: drop this thread's connection if it has failed, or if the server has hung up on it."""
    if connection.connection is None or connection.in_atomic_block:
        return
    if connection.errors_occurred or (is_postgresql() and _has_hung_up(connection.connection)):
        connection.close()


def _has_hung_up(link: Any) -> bool:
    if link.closed:
        return True
    poller = select.poll()
    poller.register(link.fileno(), select.POLLIN)  # an idle connection is sent nothing but its farewell
    return bool(poller.poll(0))


outage = Outage("The database")


def retry_until_available(write: Callable[[], T]) -> T:
    while True:
        try:
            refresh()
            result = write()
        except DatabaseError as error:
            outage.begin(error)
            time.sleep(RETRY_SECONDS)
        else:
            outage.end()
            return result


class CircuitBreaker:
    """Notices a database that has stopped answering, so that new calls are refused and do not pile up."""

    def __init__(self) -> None:
        self._asked_at: float | None = None

    @contextmanager
    def testing(self) -> Iterator[None]:
        started = time.monotonic()
        self._asked_at = self._asked_at or started
        try:
            yield
        except DatabaseError:
            if time.monotonic() - started < 1:  # a prompt error is an answer, and reads may still work
                self._asked_at = None
            raise
        self._asked_at = None

    def require(self) -> None:
        asked_at = self._asked_at
        if asked_at and time.monotonic() - asked_at > LOCK_SECONDS:
            raise OperationalError("it does not answer")


circuit_breaker = CircuitBreaker()
