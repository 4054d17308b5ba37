"""Private PostgreSQL and Redis servers on loopback, which can be stopped and started again."""

import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import psycopg
import redis

T = TypeVar("T")
TIMEOUT = 120  # seconds


def until(condition: Callable[[], T], timeout: float = TIMEOUT) -> T:
    """Polls until the condition returns something true, and returns that."""
    started = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - started) > timeout:
            raise TimeoutError("the condition never held")
        time.sleep(min(0.02 + waited / 5, 0.3))  # Polling more often would slow down what we are waiting for.
    return result


def free_port() -> int:
    """Picks a port below the ephemeral range, so that no outgoing connection takes it while its server restarts."""
    while True:
        try:
            with socket.create_server(("127.0.0.1", random.SystemRandom().randrange(10_000, 30_000))) as probe:
                return probe.getsockname()[1]
        except OSError:
            continue


def find_program(name: str) -> str | None:
    """Also looks where Debian installs PostgreSQL and nginx, which is not on an ordinary user's PATH."""
    postgresql_folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, postgresql_folders), "/usr/sbin"]))


def program(name: str) -> str:
    if found := find_program(name):
        return found
    raise SystemExit(f"{name} is not installed. On Debian: apt-get install postgresql redis-server nginx chromium")


class Service(ABC):
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="reins-service-"))
        self.port = free_port()
        self._account: dict[str, Any] = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self.folder, "nobody")
            self._account = {"user": "nobody"}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: Any) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command(), cwd=self.folder, stdout=log, stderr=log, **self._account)
        until(lambda: self.process.poll() is not None or self._answers())
        if self.process.poll() is not None:
            raise RuntimeError((self.folder / "log").read_text())

    @abstractmethod
    def stop(self) -> None:
        """Stops the server abruptly, as a crash would."""

    @abstractmethod
    def _command(self) -> list[str]: ...

    @abstractmethod
    def _answers(self) -> bool: ...


class Postgres(Service):
    def __init__(self, copy_of: Path | None = None, **parameters: str) -> None:
        """`copy_of` is the data folder of a stopped server, which is quicker to copy than a new one is to make."""
        super().__init__()
        self._numbers, self._parameters = itertools.count(), parameters
        if copy_of:
            shutil.copytree(copy_of, self.folder / "data")
            for path in self.folder.rglob("*") if self._account else ():
                os.chown(path, self.folder.stat().st_uid, -1)
        else:
            command = [program("initdb"), "--no-sync", "--auth=trust", "--username=reins", "--encoding=UTF8", "data"]
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self._account)

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://reins@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        name = f"reins{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def stop(self) -> None:
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def _command(self) -> list[str]:
        parameters = [f"--{name}={value}" for name, value in self._parameters.items()]
        return [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", *parameters]

    def _answers(self) -> bool:
        try:
            psycopg.connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True


class Redis(Service):
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}"

    def subscribers(self, *channels: str) -> list[int]:
        with redis.Redis.from_url(self.url()) as client:
            return [count for _, count in client.pubsub_numsub(*channels)]

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def _command(self) -> list[str]:
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def _answers(self) -> bool:
        try:
            with redis.Redis.from_url(self.url(), retry=None) as client:
                return bool(client.ping())
        except redis.ConnectionError:
            return False
