import asyncio
import json
import resource
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any

from benchmarks import fake
from benchmarks.calls import session
from benchmarks.capacity import costs
from benchmarks.capacity.crash import crash
from benchmarks.capacity.gauges import Figures
from benchmarks.capacity.profiling import profiling
from benchmarks.capacity.serving import STAND_IN_FLAGS, Checkout, Server, serving, stand_in_variables
from benchmarks.capacity.workloads import Bench
from benchmarks.deployment import SETUPS, sabotage
from benchmarks.models import SMOL, save_tiny

ON_THE_STAND_IN = ("first_token", "chats", "tokens", "steps")  # they share one deployment
DEFAULT_WORKLOADS = (*ON_THE_STAND_IN, "abort_all", "crash")
OTHER_WORKLOADS = ("aborts", "stalled", "requests", "bystander")


class Run:
    """Measures one checkout on one kind of database. A workload that needs a deployment of its own is a method."""

    def __init__(self, setup: str, options: Namespace) -> None:
        self._setup, self._options, self._scale = setup, options, options.scale
        self._checkout = Checkout(options.checkout.resolve(), options.stand_in.resolve())

    async def measure(self, workloads: list[str]) -> None:
        if shared := [name for name in workloads if name in ON_THE_STAND_IN]:
            variables: dict[str, Any] = stand_in_variables(self._checkout)
            async with serving(self._setup, self._checkout, "stand-in", *STAND_IN_FLAGS, **variables) as server:
                await costs.warm_up(server)
                for name in shared:
                    self._report(name, await self._cost(name, server))
        for name in workloads:
            if name not in shared:
                self._report(name, await getattr(self, name)())

    async def abort_all(self) -> Figures:
        # The fake engine leaves the cores free to open the streams.
        variables: dict[str, Any] = fake.variables() | {"PYTHONPATH": f"{self._checkout.root}/benchmarks/sabotage"}
        async with serving(self._setup, self._checkout, "fake", "--max-sequences=2", **variables) as server:
            return await self._cost("abort_all", server)

    async def crash(self) -> Figures:
        return await crash(self._setup, self._checkout, kills=max(1, round(self._scale)))

    async def aborts(self) -> Figures:
        async with self._bench(SMOL) as bench:
            return await bench.aborts_in_a_crowd(round(400 * self._scale))

    async def stalled(self) -> Figures:
        count = round(400 * self._scale)
        async with self._bench(SMOL, f"--max-sequences={count + 1}", **sabotage("poison")) as bench:
            return await bench.aborts_while_stalled(count)

    async def requests(self) -> Figures:
        # A small KV cache, since the engine's memory grows until cached prefixes have filled it.
        async with self._bench(None, "--kv-cache-tokens=8192", OMP_NUM_THREADS="1") as bench:
            return await bench.many_requests(round(20_000 * self._scale))

    async def bystander(self) -> Figures:
        async with self._bench(None, other_webs=3, OMP_NUM_THREADS="1") as bench:
            return await bench.bystander(streams=63, length=250, seconds=15 * self._scale)

    @asynccontextmanager
    async def _bench(self, model: str | None, *flags: str, **others: Any) -> AsyncIterator[Bench]:
        """The default model is a tiny random one, which uses little of the CPU."""
        with tempfile.TemporaryDirectory() as folder:
            model = model or save_tiny(Path(folder, "tiny"), max_position_embeddings=4096)
            async with (
                serving(self._setup, self._checkout, model, *flags, **others) as server,
                session(server.operator_key) as http,
            ):
                yield Bench(http, server.url, server.gauges, server.other_urls)

    async def _cost(self, workload: str, server: Server) -> Figures:
        folder = self._options.profile
        with profiling(server.gauges, folder / f"{self._setup}-{workload}") if folder else nullcontext():
            return await getattr(costs, workload)(server, self._scale)

    def _report(self, workload: str, figures: Figures) -> None:
        line = {"checkout": self._checkout.root.name, "setup": self._setup, "workload": workload} | figures
        print(json.dumps(_rounded(line)), flush=True)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(each) for name, each in value.items()}
    return round(value, 2) if isinstance(value, float) else value


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.capacity", description="Prints a JSON line for each measurement.")
    parser.add_argument("--setup", choices=SETUPS, nargs="+", default=SETUPS)
    parser.add_argument("--workload", choices=DEFAULT_WORKLOADS + OTHER_WORKLOADS, nargs="+", default=DEFAULT_WORKLOADS)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of calls, tokens or steps")
    parser.add_argument("--checkout", type=Path, default=Checkout.root, help="the source that the servers run")
    parser.add_argument("--stand-in", type=Path, default=Checkout.stand_in, help="a stand_in.py that fits its engine")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="where py-spy writes each process's stacks")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for setup in options.setup:
        asyncio.run(Run(setup, options).measure(options.workload))


main()
