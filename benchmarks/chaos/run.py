import asyncio
import random
from collections import Counter
from contextlib import suppress
from typing import Any

from benchmarks.batches import client as batches
from benchmarks.calls import ask, eventually, run_concurrently, session
from benchmarks.chaos import clients
from benchmarks.chaos.audit import Evidence, expected_events
from benchmarks.chaos.clients import Client
from benchmarks.chaos.cluster import Cluster
from benchmarks.deployment import Deployment
from benchmarks.receiver import Receiver

CONCURRENCY = 16
BODIES = 16
RECOVERY_SECONDS = 120
LINES = 12  # of the batch that starts before each fault
EVENTS = ["batch.*", "request.*"]


class Run:
    """The seed fixes the requests and the faults. When exactly a fault strikes depends on timing."""

    def __init__(self, deployment: Deployment, model: str, seed: int) -> None:
        self._deployment, self._model = deployment, model
        self._rng = random.Random(seed)
        self._bodies = clients.bodies(BODIES, self._rng)
        self._calls: dict[str, asyncio.Task[None]] = {}
        self.injected: Counter[str] = Counter()

    async def go(self, requests: int, faults: int) -> Evidence:
        everyone = [self._new_client(number) for number in range(requests)]
        # The receiver refuses a fifth of the attempts, so that retries are under way when faults strike.
        with Receiver(lambda event: random.choice([200] * 4 + [500])) as receiver:
            return await self._go(everyone, faults, receiver)

    async def _go(self, everyone: list[Client], faults: int, receiver: Receiver) -> Evidence:
        async with session(self._deployment.new_key("chaos", "--operator")) as self._http:
            self._cluster = Cluster(self._deployment, self._model, self._http, random.Random(self._rng.random()))
            restarter = asyncio.create_task(self._cluster.keep_running())
            try:
                if not await eventually(self._cluster.is_healthy, RECOVERY_SECONDS):
                    raise RuntimeError(self._deployment.log)
                undisturbed = await self._undisturbed()
                await ask(self._http, f"{self._cluster.urls[0]}/api/webhooks/", {"url": receiver.url, "events": EVENTS})
                await self._traffic(everyone, faults)
                stuck = await self._wait_until_idle()
                engines = await self._cluster.ready_engines()
                found = everyone, stuck, await self._records(), engines, undisturbed, self._deployment.log
                evidence = Evidence(*found, await self._batches(), LINES, set())

                async def has_heard_all() -> bool:
                    evidence.heard = receiver.heard()
                    return expected_events(evidence) <= evidence.heard

                await eventually(has_heard_all, RECOVERY_SECONDS)
                return evidence
            finally:
                restarter.cancel()

    def _new_client(self, number: int) -> Client:
        transport, behaviour = self._rng.choice(clients.TRANSPORTS), self._rng.choice(clients.BEHAVIOURS)
        return Client(
            f"client-{number}", self._rng.randrange(BODIES), transport, behaviour, self._rng.uniform(0.01, 1.5)
        )

    async def _undisturbed(self) -> list[list[str]]:
        replies = [await ask(self._http, f"{self._cluster.urls[0]}/v1/completions", body) for body in self._bodies]
        return [[choice["text"] for choice in reply["choices"]] for reply in replies]

    async def _traffic(self, everyone: list[Client], count: int) -> None:
        """Injects each fault halfway through its share of the requests, even if the last is not yet repaired."""
        faults = self._cluster.faults() | {"all clients leave": self._disconnect_all}
        names: list[str] = []
        while len(names) < count:
            names += self._rng.sample(list(faults), len(faults))
        for number, name in enumerate(names[:count]):
            share = everyone[number * len(everyone) // count : (number + 1) * len(everyone) // count]
            await eventually(self._cluster.ready_engines, RECOVERY_SECONDS)
            await self._start_batch()
            await self._start(share[: len(share) // 2])
            await eventually(self._is_generating, 5)
            await asyncio.gather(faults[name](), self._start(share[len(share) // 2 :]))
            self.injected[name] += 1

    async def _start(self, share: list[Client]) -> None:
        for client in share:
            if len(waiting := self._waiting()) >= CONCURRENCY:
                await asyncio.wait(waiting.values(), timeout=RECOVERY_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            call = client.run(self._http, lambda: random.choice(self._cluster.urls), self._bodies[client.body_number])
            self._calls[client.label] = asyncio.create_task(call)
            await asyncio.sleep(0.02)

    async def _start_batch(self) -> None:
        """If a reply is lost there may be two batches. The audit reads all that there are."""
        with suppress(*clients.CONNECTION_ERRORS):
            await batches.start(self._http, random.choice(self._cluster.urls), self._bodies[:LINES])

    async def _list_batches(self) -> list[dict[str, Any]]:
        return (await ask(self._http, f"{self._cluster.urls[0]}/v1/batches?limit=1000"))["data"]

    async def _batches(self) -> list[dict[str, Any]]:
        url = self._cluster.urls[0]
        return [
            batch | {"lines": await batches.results(self._http, url, batch)} for batch in await self._list_batches()
        ]

    async def _disconnect_all(self) -> None:
        for call in self._waiting().values():
            call.cancel()

    async def _wait_until_idle(self) -> list[str]:
        async def is_idle() -> bool:
            if self._waiting() or not await self._cluster.is_healthy():
                return False
            if any(batch["status"] not in batches.ENDINGS for batch in await self._list_batches()):
                return False
            return not await self._rows("status=queued") and not await self._rows("status=running")

        async def is_empty() -> bool:
            return not any(e["sequences"] or e["kv_tokens_used"] for e in await self._cluster.ready_engines())

        await eventually(is_idle, RECOVERY_SECONDS)
        await eventually(is_empty, RECOVERY_SECONDS / 4)
        for call in self._calls.values():
            if call.done() and not call.cancelled():
                call.result()
        return list(self._waiting())

    def _waiting(self) -> dict[str, asyncio.Task[None]]:
        return {label: call for label, call in self._calls.items() if not call.done()}

    async def _is_generating(self) -> bool:
        return any(engine["sequences"] for engine in await self._cluster.ready_engines())

    async def _rows(self, query: str = "") -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        url = f"{self._cluster.urls[0]}/api/requests/?page_size=1000&{query}"
        while url:
            page = await ask(self._http, url)
            rows, url = rows + page["results"], page["next"]
        return rows

    async def _records(self) -> dict[str, dict[str, Any]]:
        ids = [row["id"] for row in await self._rows() if row["label"] or row["batch"]]
        found = await run_concurrently(
            4, len(ids), lambda n: ask(self._http, f"{self._cluster.urls[0]}/api/requests/{ids[n]}/")
        )
        return dict(zip(ids, found, strict=True))
