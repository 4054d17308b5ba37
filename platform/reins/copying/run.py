"""The steps of a copy, and what the operator is told after them."""

import sys
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from django.conf import settings
from django.core.management import CommandError
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections
from tqdm import tqdm

from reins import secret_key
from reins.copying.sources import PostgresqlSource, Source, SqliteSource
from reins.copying.tables import Table, all_tables
from reins.copying.target import Target
from reins.environment import is_generated_key
from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.core.errors import first_line
from requests_app.management import base
from requests_app.models import Request
from requests_app.operations import audit

KEPT_IN_FOLDERS = ("adapters", "weights")  # of the data folder, by `worker/copies.py`


def copy_database(target_settings: dict[str, Any], actor: Actor) -> list[str]:
    """Copies the default database, and returns the lines of a report."""
    own, tables, target = connections[DEFAULT_DB_ALIAS], all_tables(), Target(target_settings)
    if all(own.settings_dict[part] == target_settings[part] for part in ("NAME", "HOST", "PORT")):
        raise CommandError("DATABASE_URL names that same database. Unset it, or set it to the one to copy from.")
    if not own.introspection.table_names():  # To migrate it, as the next line advises, would give an empty copy.
        raise CommandError(
            f"The database {database.describe()} is empty, so there is nothing to copy. Run this as the user of the "
            "old server, with its REINS_DATA_DIR or DATABASE_URL."
        )
    base.require_migrated()
    source = PostgresqlSource(own) if database.is_postgresql() else SqliteSource(own)
    with source.locked(tables), target.as_default():
        name = database.describe()
        others = sorted({*own.introspection.table_names()} - {"django_migrations", *(each.name for each in tables)})
        print(f"Checking and migrating {name}", file=sys.stderr)
        try:
            with target.writing(tables):
                counts = _copy(source, target, tables)
                secret_key.share()
                result = {"rows": sum(counts.values()), "requests": counts[Request._meta.db_table]}
                audit.record(actor, audit.Action.DATABASE_COPY, {"from": source.name, "to": name}, result)
        except DatabaseError as error:
            raise CommandError(f"Cannot copy {source.name} to {name}: {first_line(error)}") from None
    copied = f"Copied {result['rows']:,} rows, with {result['requests']:,} requests, to {name}."
    return [f"{copied} The counts and totals of all {len(tables)} tables agree.", *_what_is_left(source, others)]


def _copy(source: Source, target: Target, tables: list[Table]) -> dict[str, int]:
    """Returns the number of rows in each table."""
    counts = {table.name: source.count(table) for table in tables}
    indexes = target.drop_indexes(tables)
    with _bar("Copying", "rows", total=sum(counts.values())) as bar:
        for table in tables:
            with closing(target.load(table, source)) as rows:  # Ctrl-C must end the COPY before the rollback.
                for _ in rows:
                    bar.update()
    for statement in _bar("Indexing", "indexes", indexes):
        target.run(statement)
    for table in _bar("Verifying", "tables", tables):
        _verify(table, source, target)
        target.run(f'ANALYZE "{table.name}"')
    return counts


def _verify(table: Table, source: Source, target: Target) -> None:
    wanted, found = source.figures(table), table.figures(target.connection)
    if wrong := [f"{name}: {found[name]}, not {wanted[name]}" for name in wanted if found[name] != wanted[name]]:
        raise CommandError(f"The copy of {table.name} differs, so nothing was kept. It has {'; '.join(wrong[:3])}.")


def _bar(step: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None) -> Any:
    interval = 0.1 if sys.stderr.isatty() else 30  # a log gets few lines
    shape = "{desc:9} {percentage:3.0f}%|{bar}| {n:,}/{total:,} {unit} [{elapsed}<{remaining}]"
    return tqdm(items, step, total, unit=unit, bar_format=shape, mininterval=interval, maxinterval=30, miniters=1)


def _what_is_left(source: Source, other_tables: list[str]) -> Iterable[str]:
    folder = settings.REINS_DATA_DIR
    for column, count in source.altered.items():
        yield f"{column} had characters that PostgreSQL refuses, in {count:,} of its rows. The copy has stand-ins."
    if other_tables:
        yield f"These tables are not Reins' own, and were left out: {', '.join(other_tables)}."
    yield "Set DATABASE_URL to the new database wherever Reins runs, and then start it."
    if is_generated_key(settings.SECRET_KEY, folder):
        yield "The secret key is in the copy, so logins stay valid on any machine."
    else:
        yield "The secret key is not in the database. Keep REINS_SECRET_KEY as it is, so that logins stay valid."
    for path in (folder / name for name in KEPT_IN_FOLDERS):
        if any(each.is_dir() for each in path.glob("*")):
            yield f"{path} is not in the database. Keep it, or copy it into the data folder of each engine."
    yield f"The old database, {source.name}, is unchanged. No erasure will reach it, so delete it when you can."
