"""The database that is filled. Everything, its schema too, is written in one transaction."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg
from django.contrib.contenttypes.models import ContentType
from django.core.management import CommandError, call_command
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.utils import ConnectionHandler

from reins.copying.sources import Source
from reins.copying.tables import Table, lift_time_limits, query
from requests_app.core import database
from requests_app.core.errors import first_line, quoted
from requests_app.management import base

# Migrating fills these, so their rows are no sign that the database is in use.
SEEDED = {"django_migrations", "django_content_type", "auth_permission", "auth_group", "auth_group_permissions"}
# For each constraint and index of some tables: the statement that drops it, and the one that makes it again. Foreign
# keys come last, since they need the unique indexes.
_DEFINITIONS = """
    WITH copied AS (SELECT CAST(quote_ident(name) AS regclass) AS id FROM unnest(CAST(%s AS text[])) AS name)
    SELECT format('ALTER TABLE %%s DROP CONSTRAINT %%I', id, conname),
        format('ALTER TABLE %%s ADD CONSTRAINT %%I %%s', id, conname, pg_get_constraintdef(oid)), contype = 'f' AS last
    FROM pg_constraint JOIN copied ON conrelid = id WHERE contype IN ('p', 'u', 'f')
    UNION ALL
    SELECT format('DROP INDEX %%s', CAST(indexrelid AS regclass)), pg_get_indexdef(indexrelid), false
    FROM pg_index JOIN copied ON indrelid = id WHERE indexrelid NOT IN (SELECT conindid FROM pg_constraint)
    ORDER BY last
"""


class Target:
    def __init__(self, settings: dict[str, Any]) -> None:
        # A server that is busy may take no data for longer than a process of Reins would wait.
        settings = settings | {"OPTIONS": settings["OPTIONS"] | {"tcp_user_timeout": 0}}
        self.connection: Any = ConnectionHandler({DEFAULT_DB_ALIAS: settings})[DEFAULT_DB_ALIAS]

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """Makes this the ORM's database, which is the only one that migrations write to."""
        before = connections[DEFAULT_DB_ALIAS]
        _set_default(self.connection)
        try:
            with closing(self.connection):
                yield
        finally:
            _set_default(before)

    @contextmanager
    def writing(self, tables: list[Table]) -> Iterator[None]:
        """The transaction, in which the tables exist and have no rows. Use it within `as_default`."""
        lift_time_limits(self.connection)
        with transaction.atomic():
            database.advisory_lock(base.MIGRATION_LOCK)  # so a server that starts here waits, as does another copy
            self._require_empty()
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
            base.require_migrated()
            self.run("SET CONSTRAINTS ALL IMMEDIATE")  # A table cannot be truncated while it has checks pending.
            names = ", ".join(f'"{table.name}"' for table in tables)
            self.run(f"TRUNCATE {names} RESTART IDENTITY")
            yield

    def drop_indexes(self, tables: list[Table]) -> list[str]:
        """Returns the statements that restore them. An index or a foreign key is far quicker to make for all rows."""
        definitions = query(self.connection, _DEFINITIONS, [table.name for table in tables])
        for drop, _, _ in reversed(definitions):
            self.run(drop)
        return [create for _, create, _ in definitions]

    def load(self, table: Table, source: Source) -> Generator[None, None, None]:
        """Yields after each row. FREEZE leaves the rows as a vacuum would."""
        statement = f'COPY "{table.name}" ({table.columns}) FROM STDIN (FORMAT {source.format}, FREEZE)'
        with self.connection.cursor() as cursor, self.connection.wrap_database_errors:
            try:
                with cursor.copy(statement) as copy:
                    yield from source.send(table, copy)
            except (psycopg.DataError, psycopg.IntegrityError) as error:
                raise _refusal(error, table, source) from None
        if table.has_sequence:
            last = f'nullif(greatest(%s, max("{table.key.column}")), 0)'
            sql = f'SELECT setval(pg_get_serial_sequence(quote_ident(%s), %s), {last}) FROM "{table.name}"'
            query(self.connection, sql, table.name, table.key.column, source.last_id(table))

    def run(self, statement: str) -> None:
        query(self.connection, statement)

    def _require_empty(self) -> None:
        name, [(encoding,)] = database.describe(), query(self.connection, "SHOW server_encoding")
        if encoding != "UTF8":
            raise CommandError(f"The database {name} has the encoding {encoding}. Create it with the encoding UTF8.")
        for table in sorted(set(self.connection.introspection.table_names()) - SEEDED):
            if query(self.connection, f'SELECT 1 FROM "{table}" LIMIT 1'):
                raise CommandError(f"The database {name} is not empty: {table} has rows. Copy into a new database.")


def _set_default(connection: Any) -> None:
    connections[DEFAULT_DB_ALIAS] = connection
    database.is_postgresql.cache_clear()
    ContentType.objects.clear_cache()


def _refusal(error: psycopg.Error, table: Table, source: Source) -> CommandError:
    """SQLite enforces no lengths and no types. The error's context goes on to quote the row, which is not shown."""
    found = re.match(r"COPY \S+, line (\d+)(?:, column (\w+))?", error.diag.context or "")
    row = f"the row {quoted(source.key_of_row(table, int(found[1])))}" if found else "a row"
    column = f"`{found[2]}` in " if found and found[2] else ""
    return CommandError(
        f"PostgreSQL refuses {column}{row} of {table.name}: {first_line(error)}. Mend it, and try again."
    )
