"""Starts and stops real `reins` processes that share one database."""

import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Self

from benchmarks.services import TIMEOUT, Postgres, Redis, Service, until

SETUPS = ("sqlite", "postgresql")
OWN_VARIABLES = ("REINS_", "DATABASE_URL", "REDIS_URL", "DJANGO_SETTINGS_MODULE")  # these are never inherited
WEB_READY = r"Listening on (\S+)\n"
ENGINE_READY = "Engine ready"
KEEPS_CRASHING = "starting another in 2 s"
START_TIMEOUT = 280  # An engine may have to compile its kernels, and it runs at a low priority.


class Deployment:
    """All processes write to one log.

    On PostgreSQL each process has a data folder of its own, as it would on a machine of its own.
    """

    def __init__(self, folder: Path, **variables: str) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(OWN_VARIABLES)}
        self.folder = folder
        self.environment = inherited | {"REINS_DATA_DIR": str(folder / "data")} | variables
        self.services: list[Service] = []
        self._machines = itertools.count()
        self._started: list[subprocess.Popen[bytes]] = []
        self._log = folder / "log"
        self._log.touch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        _stop(self._started)

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """Stops the processes that are started within it."""
        earlier = len(self._started)
        try:
            yield
        finally:
            _stop(self._started[earlier:])

    @property
    def log(self) -> str:
        return self._log.read_text()

    def run(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            self._started.append(self._launch(arguments, self.environment | variables, output, errors))
            status = self._started[-1].wait(TIMEOUT)
            output.seek(0)
            errors.seek(0)
            return subprocess.CompletedProcess(arguments, status, output.read(), errors.read())

    def new_key(self, name: str, *flags: str) -> str:
        made = self.run("createkey", name, *flags)
        if made.returncode:
            raise RuntimeError(made.stderr)
        return made.stdout.strip()

    def spawn(self, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        environment = self.environment | variables
        if "REDIS_URL" in environment and arguments[0] != "serve":
            environment["REINS_DATA_DIR"] = str(self.folder / f"machine-{next(self._machines)}")
        with self._log.open("a") as log:
            self._started.append(self._launch(arguments, environment, log, log))
        return self._started[-1]

    def start(self, *arguments: str, ready: str, **variables: str) -> tuple[subprocess.Popen[bytes], re.Match[str]]:
        """Waits until the log matches the pattern `ready`, and returns the process and the match."""
        before = len(self.log)
        process = self.spawn(*arguments, **variables)
        until(
            lambda: re.search(f"{ready}|{KEEPS_CRASHING}", self.log[before:]) or process.poll() is not None,
            START_TIMEOUT,
        )
        if not (found := re.search(ready, self.log[before:])):
            raise RuntimeError(self.log)
        return process, found

    def start_web(self, **variables: str) -> tuple[subprocess.Popen[bytes], str]:
        """Returns the process, and its URL."""
        process, found = self.start("web", "--port=0", ready=WEB_READY, **variables)
        return process, found[1]

    def start_engine(self, model: str, *flags: str, **variables: str) -> subprocess.Popen[bytes]:
        return self.start("engine", f"--model={model}", *flags, ready=ENGINE_READY, **variables)[0]

    def _launch(
        self, arguments: tuple[str, ...], environment: dict[str, str], output: IO[str], errors: IO[str]
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(_reins(arguments), env=environment, stdout=output, stderr=errors)


@contextmanager
def temporary_deployment(setup: str, **variables: str) -> Iterator[Deployment]:
    with ExitStack() as stack:
        services: list[Service] = []
        if setup == "postgresql":
            postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())
            services, variables = (
                [postgres, redis],
                variables | {"DATABASE_URL": postgres.url(), "REDIS_URL": redis.url()},
            )
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reins-benchmark-")))
        deployment = stack.enter_context(Deployment(folder, **variables))
        deployment.services = services
        yield deployment


def sabotage(fault: str) -> dict[str, str]:
    """The variables that plant one of sabotage/sitecustomize.py's faults in the engines."""
    return {"PYTHONPATH": str(Path(__file__).parent / "sabotage"), "SABOTAGE": fault}


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.send_signal(signal.SIGCONT)
        process.terminate()
    for process in processes:
        process.wait(TIMEOUT)


def _reins(arguments: tuple[str, ...]) -> list[str]:
    return [sys.executable, "-m", "reins", *arguments]
