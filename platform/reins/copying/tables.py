"""The tables to copy, and the counts and totals by which a copy is verified.

Each database adds up its own rows, in its own SQL, so the figures do not depend on the code that moved those rows.
"""

from dataclasses import dataclass
from typing import Any

from django.apps import apps
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Field

Figures = dict[str, Any]  # by a name, such as "total of cost"

_KINDS = {"CharField": "text", "SlugField": "text", "TextField": "text", "BinaryField": "bytes"}
_KINDS |= {"DateTimeField": "time", "DateField": "day", "BooleanField": "boolean", "FloatField": "float"}
# For each kind of column: the name of a figure, and its SQL on SQLite and on PostgreSQL.
_FIGURES: dict[str | None, list[tuple[str, str, str]]] = {
    # SQLite's sum fails past 64 bits, so the halves of an integer are added apart.
    "integer": [
        ("high total", "sum({0} >> 32)", "sum(CAST({0} AS bigint) >> 32)"),
        ("total", "sum({0} & 4294967295)", "sum({0} & 4294967295)"),
    ],
    "boolean": [("total", "sum({0})", "sum(CAST({0} AS integer))")],
    "text": [("bytes", "sum(length(CAST({0} AS blob)))", "sum(octet_length({0}))")],
    "bytes": [("bytes", "sum(length(CAST({0} AS blob)))", "sum(octet_length({0}))")],
    "time": [
        ("seconds", "sum(strftime('%s', substr({0}, 1, 19)))", "sum(floor(extract(epoch FROM {0})))"),
        (
            "microseconds",
            "sum(CAST(substr({0} || '000000', 21, 6) AS integer))",
            "sum(CAST(date_part('microseconds', {0}) AS bigint) % 1000000)",
        ),
    ],
    "day": [("seconds", "sum(strftime('%s', {0}))", "sum(extract(epoch FROM {0}))")],
    # A sum of floats depends on their order.
    "float": [("least", "min({0})", "min({0})"), ("most", "max({0})", "max({0})")],
}


@dataclass(frozen=True)
class Table:
    name: str
    fields: list[Field]
    key: Field  # the primary key

    @property
    def columns(self) -> str:
        return ", ".join(f'"{field.column}"' for field in self.fields)

    @property
    def has_sequence(self) -> bool:
        return self.key.get_internal_type().endswith("AutoField")

    def figures(self, database: BaseDatabaseWrapper) -> Figures:
        wanted = {"rows": "count(*)"}
        for field in self.fields:
            wanted[f"values in {field.column}"] = f'count("{field.column}")'
            for name, on_sqlite, on_postgresql in _FIGURES.get(kind_of(field), ()):
                sql = on_sqlite if database.vendor == "sqlite" else on_postgresql
                wanted[f"{name} of {field.column}"] = sql.format(f'"{field.column}"')
        [values] = query(database, f'SELECT {", ".join(wanted.values())} FROM "{self.name}"')
        return dict(zip(wanted, values, strict=True))


def all_tables() -> list[Table]:
    """Those of Django's own apps and of any that custom settings add, and those of many-to-many fields too."""
    models = [model._meta for model in apps.get_models(include_auto_created=True)]
    return [
        Table(each.db_table, [field for field in each.local_fields if not field.generated], each.pk)
        for each in models
        if each.managed and not each.proxy
    ]


def kind_of(field: Any) -> str | None:
    """None for a column that is only counted."""
    if field.is_relation:
        return kind_of(field.target_field)
    internal = field.get_internal_type()
    return "integer" if internal.endswith(("IntegerField", "AutoField")) else _KINDS.get(internal)


def query(database: BaseDatabaseWrapper, sql: str, *params: Any) -> list[Any]:
    with database.cursor() as cursor:
        cursor.execute(sql, params or None)
        return cursor.fetchall() if cursor.description else []


def lift_time_limits(database: BaseDatabaseWrapper) -> None:
    """PostgreSQL would end a session that waits long for the other database, or that builds a large index."""
    names = ["statement_timeout", "transaction_timeout", "idle_in_transaction_session_timeout", "tcp_user_timeout"]
    query(database, "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = ANY(%s)", names)
