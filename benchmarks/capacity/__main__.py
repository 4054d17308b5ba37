import asyncio
import re
import resource
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks import fake
from benchmarks.calls import ask, eventually, session
from benchmarks.capacity.gauges import Gauges
from benchmarks.capacity.workloads import Bench
from benchmarks.deployment import SETUPS, sabotage, temporary_deployment
from benchmarks.models import SMOL, save_tiny


@asynccontextmanager
async def serving(
    setup: str, model: str | None, *flags: str, other_webs: int = 0, **variables: str
) -> AsyncIterator[Bench]:
    """Starts a web process and an engine. The default model is a tiny random one, which uses little of the CPU."""
    with temporary_deployment(setup, REINS_DRAIN_SECONDS="0", **variables) as deployment:
        key = deployment.new_key("bench", "--operator")
        web, url = deployment.start_web()
        other_urls = [deployment.start_web()[1] for _ in range(other_webs)]
        engine = deployment.start_engine(
            model or save_tiny(deployment.folder / "tiny", max_position_embeddings=4096), *flags
        )
        async with session(key) as http:

            async def is_ready() -> bool:
                return bool((await ask(http, f"{url}/v1/models"))["data"])

            await eventually(is_ready, 60)
            await ask(http, f"{url}/v1/completions", {"prompt": "Hello"})
            try:
                yield Bench(setup, http, url, Gauges(deployment, web.pid, engine.pid), other_urls)
            finally:
                for line in re.findall(r"(?:WARNING|ERROR) .{,200}", deployment.log)[:20]:
                    print(line, file=sys.stderr)


async def streams(setup: str, options: Namespace) -> None:
    # The fake engine leaves the cores free to open the streams. Nearly all of them are queued, whatever the engine.
    async with serving(setup, "fake", "--max-sequences=2", other_webs=0, **fake.variables()) as bench:
        for count in options.streams:
            await bench.streams(count)


async def aborts(setup: str, options: Namespace) -> None:
    async with serving(setup, SMOL) as bench:
        await bench.aborts_in_a_crowd(400)


async def stalled(setup: str, options: Namespace) -> None:
    async with serving(setup, SMOL, "--max-sequences=401", other_webs=0, **sabotage("poison")) as bench:
        await bench.aborts_while_stalled(400)


async def requests(setup: str, options: Namespace) -> None:
    # A small KV cache, since the engine's memory grows until cached prefixes have filled it.
    async with serving(setup, None, "--kv-cache-tokens=8192", OMP_NUM_THREADS="1") as bench:
        await bench.many_requests(options.requests)


async def tokens(setup: str, options: Namespace) -> None:
    async with serving(setup, None, OMP_NUM_THREADS="1") as bench:
        await bench.many_tokens(streams=64, length=1000)


async def bystander(setup: str, options: Namespace) -> None:
    async with serving(setup, None, other_webs=3, OMP_NUM_THREADS="1") as bench:
        await bench.bystander(streams=63, length=250, seconds=15)


def main() -> None:
    workloads = {each.__name__: each for each in (streams, aborts, stalled, requests, tokens, bystander)}
    parser = ArgumentParser("python -m benchmarks.capacity", description="Prints a JSON line for each measurement.")
    parser.add_argument("--setup", choices=SETUPS, nargs="+", default=SETUPS)
    parser.add_argument("--workload", choices=workloads, nargs="+", default=list(workloads))
    parser.add_argument("--streams", type=int, nargs="+", default=[100, 1000, 10_000], help="how many `streams` opens")
    parser.add_argument("--requests", type=int, default=20_000, help="how many calls `requests` makes")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in options.workload:
        for setup in options.setup:
            asyncio.run(workloads[name](setup, options))


main()
