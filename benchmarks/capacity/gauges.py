"""Reads what a deployment's processes use."""

from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from benchmarks.deployment import Deployment


class Gauges:
    def __init__(self, deployment: Deployment, web: int, engine: int) -> None:
        self._deployment = deployment
        self._database_url = deployment.environment.get("DATABASE_URL")
        self.web, self.engine = psutil.Process(web), psutil.Process(engine)

    def megabytes(self) -> dict[str, int]:
        return {"web": self.web.memory_info().rss >> 20, "engine": self.engine.memory_info().rss >> 20}

    def web_connections(self) -> int:
        """How many connections the web process has to the database."""
        if self._database_url:
            port = self._deployment.services[0].port
            return sum(bool(each.raddr) and each.raddr[1] == port for each in self.web.net_connections())
        return sum(each.path.endswith("-wal") for each in self.web.open_files())

    def cpu_seconds(self) -> dict[str, float]:
        """The engine's figure leaves out its main thread, which with one OpenMP thread is all of the model's work."""
        recording = sum(t.user_time + t.system_time for t in self.engine.threads() if t.id != self.engine.pid)
        services = {
            type(each).__name__: _cpu_seconds_with_children(each.process.pid) for each in self._deployment.services
        }
        return {"web": _cpu_seconds_with_children(self.web.pid), "engine's worker": recording} | services

    def stored_bytes(self) -> int:
        if self._database_url:
            with psycopg.connect(self._database_url) as connection:
                return connection.execute("SELECT pg_database_size(current_database())").fetchall()[0][0]
        return Path(self._deployment.environment["REINS_DATA_DIR"], "reins.sqlite3").stat().st_size


def _cpu_seconds_with_children(pid: int) -> float:
    parent, seconds = psutil.Process(pid), 0.0
    for process in [parent, *parent.children()]:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds
