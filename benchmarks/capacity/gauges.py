"""Reads what a deployment's processes use."""

import sqlite3
import time
from array import array
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import psycopg

from benchmarks.deployment import Deployment

Figures = dict[str, Any]


class Counters(NamedTuple):
    """What `probes/sitecustomize.py` and the stand-in device have counted, in all processes together."""

    statements: int
    full_steps: int
    host_nanoseconds: int  # of the full steps


class Records:
    """Reads a deployment's database from outside."""

    def __init__(self, deployment: Deployment) -> None:
        self.url = deployment.environment.get("DATABASE_URL")
        self._file = Path(deployment.environment["REINS_DATA_DIR"], "reins.sqlite3")

    def value(self, query: str) -> Any:
        if self.url:
            return self._postgresql.execute(query).fetchall()[0][0]
        with closing(sqlite3.connect(self._file)) as connection:
            return connection.execute(query).fetchall()[0][0]

    def stored_bytes(self) -> int:
        return self.value("SELECT pg_database_size(current_database())") if self.url else self._file.stat().st_size

    @cached_property
    def _postgresql(self) -> psycopg.Connection:
        """It stays open, because starting a connection would count as PostgreSQL's CPU time."""
        return psycopg.connect(self.url or "", autocommit=True)


class Gauges:
    def __init__(self, deployment: Deployment, web: int, engine: int) -> None:
        self._deployment, self.records = deployment, Records(deployment)
        self.web, self.engine = psutil.Process(web), psutil.Process(engine)

    def processes(self) -> dict[str, psutil.Process]:
        """The web process and the engine, and each process below them, named by its order of starting."""
        found: dict[str, psutil.Process] = {}
        for name, root in (("web", self.web), ("engine", self.engine)):
            children = sorted(root.children(recursive=True), key=lambda each: each.pid)
            found |= {name: root} | {f"{name}.{number}": each for number, each in enumerate(children, 1)}
        return found

    def megabytes(self) -> dict[str, int]:
        roots = {"web": self.web, "engine": self.engine}
        return {name: sum(each.memory_info().rss for each in _tree(root)) >> 20 for name, root in roots.items()}

    def web_connections(self) -> int:
        """How many connections the web process has to the database."""
        if self.records.url:
            port = self._deployment.services[0].port
            return sum(bool(each.raddr) and each.raddr[1] == port for each in self.web.net_connections())
        return sum(each.path.endswith("-wal") for each in self.web.open_files())

    def cpu_seconds(self) -> dict[str, float]:
        """Of each of Reins's processes, of all of them as `reins`, and of the services and this client beside them."""
        own = {name: _cpu_seconds([process]) for name, process in self.processes().items()}
        services = {
            type(each).__name__.lower(): _cpu_seconds(_tree(psutil.Process(each.process.pid)))
            for each in self._deployment.services
        }
        return {"reins": sum(own.values())} | own | services | {"client": time.process_time()}

    def counters(self) -> Counters:
        files = [array("q", path.read_bytes()) for path in self._deployment.folder.glob("*.counters")]
        return Counters(*map(sum, zip(*filter(None, files), strict=True)))

    def has_unsettled_requests(self) -> bool:
        return bool(self.records.value("SELECT EXISTS (SELECT 1 FROM requests_app_request WHERE NOT settled)"))


def _tree(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    """It includes their children that have ended."""
    seconds = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds
