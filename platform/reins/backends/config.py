"""Chooses the database and the channel layer from DATABASE_URL and REDIS_URL.

A URL may contain a password, so no error here repeats a URL or a library's message about one.
"""

import fcntl
import os
import re
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from reins.environment import data_folder_errors, private_file

# libpq's defaults would wait minutes for a server that has vanished. The URL's own parameters override these.
_POSTGRESQL_OPTIONS = {
    "application_name": "reins",
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 4000,
}
# Given a bare `@` or `/` in a password, libpq would take the rest for the host or the name, which errors show.
_POSTGRESQL_URL = re.compile(r"postgres(ql)?://([^@/]*@)?[^@?]*(\?|$)")
_SQLITE = "reins.backends.sqlite"
_SQLITE_OPTIONS = {
    # Clients see a token once it is committed, so each commit must survive a power cut. Removed texts are overwritten.
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON",
    "transaction_mode": "IMMEDIATE",
    "timeout": 20,
}


def database(folder: Path) -> dict[str, Any]:
    if url := os.environ.get("DATABASE_URL"):
        return postgresql(url, "DATABASE_URL", " Unset it to use SQLite.")
    if sqlite3.sqlite_version_info < (3, 35):  # the first version with RETURNING
        raise ImproperlyConfigured(
            f"Reins needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. Use a Python that brings "
            "its own SQLite, such as conda-forge's or uv's, or set DATABASE_URL to use PostgreSQL."
        )
    path = private_file(folder / "reins.sqlite3")
    # Without locks, SQLite would report only an I/O error. A lock that another process has proves that they work.
    with data_folder_errors(f"lock {path}"), suppress(BlockingIOError), Path(f"{path}.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return {"ENGINE": _SQLITE, "NAME": path, "OPTIONS": dict(_SQLITE_OPTIONS)}


def complete_database(databases: dict[str, Any]) -> None:
    """Adds what Reins relies on to the database of a custom settings module. The module's own options stay."""
    default = databases.get("default", {})
    engine, options = default.get("ENGINE", ""), default.get("OPTIONS", {})
    if engine in (_SQLITE, "django.db.backends.sqlite3"):
        if not default.get("NAME") or ":memory:" in str(default["NAME"]):
            raise ImproperlyConfigured("DATABASES must name a file, since several processes share the database.")
        default |= {"ENGINE": _SQLITE, "OPTIONS": _SQLITE_OPTIONS | options}
        private_file(Path(default["NAME"]))
    elif "postg" in engine:
        default["OPTIONS"] = _POSTGRESQL_OPTIONS | options
    else:
        raise ImproperlyConfigured(f"The default of DATABASES must be SQLite or PostgreSQL, not {engine!r}.")
    if default.get("ATOMIC_REQUESTS") or not default.get("AUTOCOMMIT", True) or options.get("pool"):
        raise ImproperlyConfigured(
            "Reins manages its own connections and transactions, so DATABASES may not set ATOMIC_REQUESTS, AUTOCOMMIT "
            "or a pool."
        )


def channel_layer(folder: Path) -> dict[str, Any]:
    if url := os.environ.get("REDIS_URL"):
        return _redis(url)
    return {"BACKEND": "reins.backends.local_layer.LocalChannelLayer", "CONFIG": {"folder": folder / "sockets"}}


def postgresql(url: str, subject: str, advice: str = "") -> dict[str, Any]:
    """An entry of DATABASES. `subject` is what an error calls the URL."""
    import psycopg

    try:
        given = psycopg.conninfo.conninfo_to_dict(url) if _POSTGRESQL_URL.match(url) else {}
    except (psycopg.Error, UnicodeError):
        given = {}
    if not given.get("dbname"):
        raise ImproperlyConfigured(
            f"{subject} must be like postgresql://USER:PASSWORD@HOST:5432/NAME, with special characters "
            f"percent-encoded, and only libpq's parameters after a `?`.{advice}"
        )
    names = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}
    address = {name: given.pop(parameter, "") for name, parameter in names.items()}
    return {"ENGINE": "django.db.backends.postgresql", **address, "OPTIONS": _POSTGRESQL_OPTIONS | given}


def _redis(url: str) -> dict[str, Any]:
    from redis.asyncio import ConnectionPool

    try:
        pool = ConnectionPool.from_url(url)
        pool.make_connection()  # it connects to nothing, but checks the parameters
    except (ValueError, TypeError):
        raise ImproperlyConfigured(
            "REDIS_URL must be like redis://:PASSWORD@HOST:6379/0, or start with rediss:// or unix://."
        ) from None
    # Redis publishes across all of its numbered databases, so only a prefix keeps their users apart.
    prefix = f"reins{pool.connection_kwargs.get('db', 0)}"
    return {"BACKEND": "reins.backends.redis_layer.RedisChannelLayer", "CONFIG": {"url": url, "prefix": prefix}}
