"""Migrated databases for tests to copy, since migrating takes seconds. They are kept until the schema changes."""

import fcntl
import hashlib
import shutil
import signal
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from benchmarks.deployment import Deployment
from benchmarks.services import Postgres, program

CHECKOUT = Path(__file__).parents[2]
CACHE = CHECKOUT / ".pytest_cache/databases"
MIGRATED = "migrated"  # the template in every server that `postgres` makes
# Besides the migrations, the models' permissions and the groups that have them end up in a new database.
SOURCES = "migrations/*.py", "models/*.py", "auth/callers.py", "auth/roles.py", "apps.py"
# No test cuts the power, and a killed server loses nothing that it has given to the kernel.
QUICK = {"fsync": "off", "full_page_writes": "off", "jit": "off", "max_connections": "300"}


def postgres():
    """A new server, not yet started."""
    return Postgres(_cached(f"postgresql-{Path(program('postgres')).stat().st_mtime_ns}", _make_postgresql), **QUICK)


def migrated_sqlite():
    return _cached("sqlite", _make_sqlite)


def fill_if_empty(environment):
    """Replaces the database that these variables name with a migrated one, if nothing has been stored in it."""
    if url := environment.get("DATABASE_URL"):
        with psycopg.connect(url) as own:
            if own.execute("SELECT to_regclass('django_migrations')").fetchone()[0]:
                return
        address = urlsplit(url)
        with psycopg.connect(address._replace(path="/postgres").geturl(), autocommit=True) as server:
            server.execute(f"DROP DATABASE {address.path[1:]} WITH (FORCE)")
            server.execute(f"CREATE DATABASE {address.path[1:]} TEMPLATE {MIGRATED}")
    elif not (path := Path(environment["REINS_DATA_DIR"], "reins.sqlite3")).exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        shutil.copy(migrated_sqlite(), path)


@cache
def _cached(kind, make):
    sources = sorted(path for pattern in SOURCES for path in (CHECKOUT / "requests_app").glob(pattern))
    digest = hashlib.sha256(version("django").encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()
    (folder := CACHE / kind).mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{kind}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all ask at once
        if not (folder / digest).exists():
            shutil.rmtree(folder)
            folder.mkdir()
            make(folder / "new")
            (folder / "new").rename(folder / digest)
    return folder / digest


def _make_sqlite(target):
    with tempfile.TemporaryDirectory() as folder:
        _migrate(folder)
        shutil.copy(Path(folder, "data/reins.sqlite3"), target)


def _make_postgresql(target):
    with tempfile.TemporaryDirectory() as folder, Postgres(**QUICK) as server:
        with psycopg.connect(server.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {MIGRATED}")
        _migrate(folder, DATABASE_URL=server.url(MIGRATED))
        server.process.send_signal(signal.SIGINT)  # an orderly stop, so that the copies have nothing to recover
        server.process.wait()
        shutil.copytree(server.folder / "data", target)


def _migrate(folder, **variables):
    migrated = Deployment(Path(folder), **variables).run("migrate")
    assert migrated.returncode == 0, migrated.stderr
