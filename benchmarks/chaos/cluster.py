"""Two web processes and two engines that are restarted when they exit, and the faults to inject into them."""

import asyncio
import random
import signal
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp

from benchmarks.calls import ask
from benchmarks.chaos.clients import CONNECTION_ERRORS
from benchmarks.deployment import Deployment
from benchmarks.services import Service, free_port

EXPIRY_SECONDS = 4
# The KV cache is so small that the engines have to preempt.
ENGINE_FLAGS = ["--dtype=float32", "--max-sequences=16", "--kv-cache-tokens=2048"]


class Cluster:
    def __init__(self, deployment: Deployment, model: str, http: aiohttp.ClientSession, rng: random.Random) -> None:
        self._deployment, self._http, self._rng = deployment, http, rng
        ports = [free_port() for _ in range(2)]
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self._commands = [["web", f"--port={port}"] for port in ports] + [
            ["engine", f"--model={model}", *ENGINE_FLAGS]
        ] * 2
        self._processes = [self._spawn(command) for command in self._commands]

    async def keep_running(self) -> None:
        while True:
            for number, process in enumerate(self._processes):
                if process.poll() is not None:
                    self._processes[number] = self._spawn(self._commands[number])
            await asyncio.sleep(0.2)

    async def ready_engines(self) -> list[dict[str, Any]]:
        """Returns an empty list unless both web processes answer."""
        with suppress(*CONNECTION_ERRORS):
            listed = [await ask(self._http, f"{url}/api/engines/") for url in self.urls][-1]["results"]
            pids = {process.pid for process in self._processes}
            return [engine for engine in listed if engine["state"] == "ready" and engine["pid"] in pids]
        return []

    async def is_healthy(self) -> bool:
        return len(await self.ready_engines()) == 2

    def faults(self) -> dict[str, Callable[[], Awaitable[None]]]:
        signals = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
        found = {f"{s.name} {kind}": partial(self._signal, kind, s) for kind in ("engine", "web") for s in signals}
        return found | {f"restart {type(s).__name__}": partial(self._restart, s) for s in self._deployment.services}

    async def _signal(self, kind: str, number: signal.Signals) -> None:
        victim = self._rng.choice(self._processes[:2])
        if kind == "engine":
            engines = await self.ready_engines() or [{"pid": self._processes[-1].pid, "sequences": 0}]
            busiest = max(engines, key=lambda engine: engine["sequences"])
            victim = next(process for process in self._processes if process.pid == busiest["pid"])
        victim.send_signal(number)
        if number == signal.SIGSTOP:  # It stays frozen for a moment, or until its heartbeat has expired.
            await asyncio.sleep(self._rng.choice([1, 2 * EXPIRY_SECONDS, 2 * EXPIRY_SECONDS]))
            victim.send_signal(signal.SIGCONT)
        else:
            await asyncio.to_thread(victim.wait)

    async def _restart(self, service: Service) -> None:
        await asyncio.to_thread(service.stop)
        await asyncio.sleep(self._rng.choice([0, 2, EXPIRY_SECONDS + 1]))
        await asyncio.to_thread(service.start)

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        settings = {"REINS_EXPIRY_SECONDS": str(EXPIRY_SECONDS), "REINS_DRAIN_SECONDS": "0.2", "OMP_NUM_THREADS": "1"}
        return self._deployment.spawn(*command, **settings, REINS_WEBHOOK_NETWORKS="127.0.0.1/32")
