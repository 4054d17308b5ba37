"""Database access that the ORM lacks: the shared clock, snapshots, bulk writes, and recovery from an outage."""

import logging
import math
import select
import shutil
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from datetime import datetime
from functools import cache, lru_cache
from itertools import product
from typing import Any, TypeVar

from django.conf import settings
from django.db import (
    DEFAULT_DB_ALIAS,
    DatabaseError,
    DataError,
    IntegrityError,
    InterfaceError,
    NotSupportedError,
    OperationalError,
    connection,
    connections,
)
from django.db.models import BigIntegerField, ExpressionWrapper, F, Model, QuerySet
from django.utils import timezone

from requests_app.core.errors import Outage, first_line

T = TypeVar("T")
RETRY_SECONDS = 0.5

# How long a frozen process may keep its locks. A process that waits this long can still send its heartbeat in time.
LOCK_SECONDS = settings.REINS_EXPIRY_SECONDS / 2
_REFUSED_STATES = ("54", "P0")  # PostgreSQL's classes for a value past one of its limits, and for a trigger's refusal

log = logging.getLogger(__name__)


@cache
def is_postgresql() -> bool:
    return connection.vendor == "postgresql"


def describe() -> str:
    return " on ".join(str(part) for name in ("NAME", "HOST") if (part := connection.settings_dict[name]))


def free_bytes() -> float:
    """How much more SQLite could store: its disk's free space, and its own free pages. PostgreSQL does not tell."""
    if is_postgresql():
        return math.inf
    with connection.cursor() as cursor:
        [reusable] = cursor.execute(
            "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        ).fetchone()
    return shutil.disk_usage(connection.settings_dict["NAME"]).free + reusable


def now() -> datetime:
    """The time by the clock that all processes share: PostgreSQL's, or with SQLite that of their one machine."""
    if not is_postgresql():
        return timezone.now()
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        return cursor.fetchone()[0]


@contextmanager
def read_snapshot() -> Iterator[None]:
    """Makes all queries in the block see the same state, so that a live request's counts and texts agree.

    `atomic` would do that too, but on SQLite it takes the write lock.
    """
    if connection.in_atomic_block:
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" if is_postgresql() else "BEGIN")
        try:
            if is_postgresql():  # A snapshot locks no row, so it may stay open while a big record is put together.
                cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield
        finally:
            cursor.execute("ROLLBACK")


def commit_interval(live_requests: int) -> float:
    """The least time between two commits of one kind, so that requests share them. A lone request never waits."""
    return min(0.01, 0.00025 * max(0, live_requests - 1))


def advisory_lock(name: str, is_shared: bool = False) -> None:
    """Takes a lock until the transaction ends. SQLite needs none, as it has one writer at a time."""
    if is_postgresql():
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT pg_advisory_xact_lock{'_shared' * is_shared}(%s)", [zlib.crc32(name.encode())])


def in_batches(items: Sequence[T], size: int = 2000) -> Iterator[Sequence[T]]:
    """Splits a list, so that no SQL statement has too many parameters and no notice is too big."""
    return (items[start : start + size] for start in range(0, len(items), size))


def write_rows(statement: str, rows: Sequence[Sequence[Any]]) -> None:
    """Runs a statement whose `{values}` is a table of the rows, with the columns `column1`, `column2` and so on.

    Unlike `statements.Insert`, it passes bytes and long texts as they are. Do not use psycopg's `executemany` for
    that: PostgreSQL never times out a client that freezes in the middle of a pipeline.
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


class CompiledQuery:
    """A `values_list` query that never changes. Building and compiling it would take longer than running it."""

    def __init__(self, rows: QuerySet[Any, Any]) -> None:
        compiler = rows.query.get_compiler(DEFAULT_DB_ALIAS)
        self._sql, self._params = compiler.as_sql()
        self._converters = compiler.get_converters([expression for expression, _, _ in compiler.select])

    def run(self) -> list[list[Any]]:
        own = connections[DEFAULT_DB_ALIAS]
        with own.cursor() as cursor:
            cursor.execute(self._sql, self._params)
            rows = [list(row) for row in cursor.fetchall()]
        for column, (converters, expression) in self._converters.items():
            for row, convert in product(rows, converters):
                row[column] = convert(row[column], expression, own)
        return rows


def unindexed(number: str) -> ExpressionWrapper:
    """An integer column as an expression that has no index. Use it to order or group a few rows of a big table.

    Given the column itself, SQLite may read the whole table in that order to save a sort, even after ANALYZE.
    """
    return ExpressionWrapper(F(number) + 0, BigIntegerField())


def indexed_by(index: str) -> str:
    """SQL to put after a table's name. SQLite cannot tell that a partial index is smaller than one of all rows."""
    return "" if is_postgresql() else f"INDEXED BY {index}"


def placeholders(values: Sized) -> str:
    return ",".join(["%s"] * len(values))


def bound_session(connection: Any, **signal: Any) -> None:
    """Makes PostgreSQL close this connection if its process freezes in a transaction, or while it is sent rows."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"SET idle_in_transaction_session_timeout = {1000 * LOCK_SECONDS:.0f}")
            cursor.execute(f"SET tcp_user_timeout = {1000 * LOCK_SECONDS:.0f}")


def refresh() -> None:
    """Closes this thread's connection if it has failed or the server has closed it. Django then opens a new one."""
    own = connections[DEFAULT_DB_ALIAS]
    if own.connection is None or own.in_atomic_block:
        return
    # A commit that was interrupted can leave it outside autocommit, and then no later transaction would commit.
    if own.errors_occurred or not own.autocommit or (is_postgresql() and _is_closed_by_server(own.connection)):
        own.close()


def _is_closed_by_server(driver_connection: Any) -> bool:
    if driver_connection.closed:
        return True
    poller = select.poll()
    poller.register(driver_connection.fileno(), select.POLLIN)  # An idle connection gets data only when it ends.
    return bool(poller.poll(0))


outage = Outage("The database")


def is_outage(error: Exception) -> bool:
    """Whether the database is at fault, and not what it was asked to store, so that the same write may work later."""
    if isinstance(error, IntegrityError | DataError | NotSupportedError):
        return False
    state = getattr(error.__cause__, "sqlstate", None) or ""
    return isinstance(error, DatabaseError | InterfaceError) and not state.startswith(_REFUSED_STATES)


@contextmanager
def tolerating(work: str) -> Iterator[list[Exception]]:
    """Lets only an outage out of the block. Any other error is logged, and put in the list that it yields."""
    errors: list[Exception] = []
    try:
        yield errors
    except Exception as error:
        if is_outage(error):
            raise
        errors.append(error)
        # Only an error's first line may be logged, and only the database's is known to quote no text there.
        cause = (
            f"{type(error).__name__}: {first_line(error)}" if isinstance(error, DatabaseError) else type(error).__name__
        )
        where = traceback.extract_tb(error.__traceback__)[-1]
        _log_once(f"{work} failed with {cause}, at {where.filename}:{where.lineno}", int(time.monotonic() // 60))


@lru_cache(maxsize=64)
def _log_once(line: str, minute: int) -> None:
    log.error("%s", line)


def retry_until_available(write: Callable[[], T]) -> T:
    """Waits out an outage. Any other error would only recur, so it is raised."""
    while True:
        try:
            refresh()
            result = write()
        except Exception as error:
            if not is_outage(error):
                raise
            outage.begin(error)
            time.sleep(RETRY_SECONDS)
        else:
            outage.end()
            return result


class CircuitBreaker:
    """Detects a database that has stopped answering, so that new calls are refused and do not pile up."""

    def __init__(self) -> None:
        self._waiting_since: float | None = None

    @contextmanager
    def testing(self) -> Iterator[None]:
        """Wraps a regular query. `require` raises while such a query has long gone without an answer."""
        started = time.monotonic()
        self._waiting_since = self._waiting_since or started
        try:
            yield
        except DatabaseError:
            if time.monotonic() - started < 1:  # A quick error is still an answer, and reads may work.
                self._waiting_since = None
            raise
        self._waiting_since = None

    def require(self) -> None:
        waiting_since = self._waiting_since
        if waiting_since and time.monotonic() - waiting_since > LOCK_SECONDS:
            raise OperationalError("it does not answer")


circuit_breaker = CircuitBreaker()
