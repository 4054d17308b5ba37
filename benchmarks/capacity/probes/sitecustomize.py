"""Python imports this file when it starts, in every process that has this folder on its PYTHONPATH.

It counts the process's SQL statements, in a file in the folder PROBES_FOLDER. If STAND_IN names a file like
`../stand_in.py`, that file's engine replaces the local one. It imports nothing of Reins, so it fits any checkout.
"""

import mmap
import os
import runpy
import sqlite3
import sys
import tempfile
from functools import wraps
from types import ModuleType
from typing import Any

COUNTERS = 3  # of 64 bits: statements, and then the stand-in's two
STATEMENTS = 0


def open_counters() -> None:
    global counters
    with tempfile.NamedTemporaryFile(dir=os.environ["PROBES_FOLDER"], suffix=".counters", delete=False) as file:
        file.truncate(8 * COUNTERS)
        counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def count_calls(owner: type, *names: str) -> None:
    def counted(method: Any) -> Any:
        @wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            counters[STATEMENTS] += 1
            return method(*arguments, **options)

        return call

    for name in names:
        setattr(owner, name, counted(getattr(owner, name)))


def count_on_sqlite() -> None:
    """The driver's classes cannot be changed, so subclasses take their names before Django imports them."""
    cursor: Any = type("Cursor", (sqlite3.Cursor,), {})
    connection: Any = type("Connection", (sqlite3.Connection,), {})
    count_calls(cursor, "execute", "executemany")
    count_calls(connection, "execute", "executemany", "commit", "rollback")
    connection.cursor = lambda self, factory=cursor: super(connection, self).cursor(factory)

    def connect(*arguments: Any, original: Any = sqlite3.connect, **options: Any) -> Any:
        return original(*arguments, factory=connection, **options)

    for module in (sqlite3, sqlite3.dbapi2):
        vars(module).update(Cursor=cursor, connect=connect)


def count_on_postgresql() -> None:
    """psycopg sends an `executemany` in one round trip, and BEGIN, COMMIT and savepoints through `_exec_command`."""
    import psycopg

    count_calls(psycopg.Cursor, "execute", "executemany", "copy")
    count_calls(psycopg.Connection, "_exec_command")


def use_stand_in(path: str) -> None:
    """Replaces the module that loads a local model. Only the process that calls it imports torch."""
    loading = sys.modules["inference.local.loading"] = ModuleType("inference.local.loading")
    vars(loading)["load_local"] = lambda options: runpy.run_path(path)["load"](options, counters[1:])


counters: memoryview
open_counters()
os.register_at_fork(after_in_child=open_counters)
(count_on_postgresql if "DATABASE_URL" in os.environ else count_on_sqlite)()
if stand_in := os.environ.get("STAND_IN"):
    use_stand_in(stand_in)
