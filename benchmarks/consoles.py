"""What open consoles cost the clients of a busy server. It opens their feeds, as browsers on other machines would."""

import asyncio
import time
from argparse import ArgumentParser
from statistics import median

import psutil
from tokenizers import Tokenizer

from benchmarks import fake
from benchmarks.calls import ask, session
from benchmarks.deployment import SETUPS, Deployment, temporary_deployment
from benchmarks.models import SMOL
from benchmarks.speed.served import Server
from benchmarks.speed.workloads import WARM_UP, WORKLOADS, Prompts

LIVE_REQUESTS = 1000
PAGES = [*["page=dashboard"] * 3, "page=requests", "page=requests&list=stage%3Dlive"]
WAITING_MODEL = "waiting"


async def watch(url: str, key: str, page: str, frames: list[float]) -> None:
    async with session(key) as http, http.ws_connect(f"{url}/ws/dashboard?{page}") as feed:
        async for message in feed:
            if "parts" not in message.json():
                raise RuntimeError(message.data)
            frames.append(time.perf_counter())


async def measure(deployment: Deployment, model: str, rounds: int) -> None:
    """The live requests are queued for a second model, whose engine is paused, so that they take no part of `crowd`."""
    keys = [deployment.new_key(f"operator-{number}", "--operator") for number in range(len(PAGES))]
    deployment.start_engine(model, "--speculate=off")
    deployment.start_engine(WAITING_MODEL, **fake.variables())
    web, url = deployment.start_web()
    async with session(keys[0]) as http:
        engines = (await ask(http, f"{url}/api/engines/"))["results"]
        await ask(http, f"{url}/api/pause/", {"engine": next(e["id"] for e in engines if e["model"] == WAITING_MODEL)})
        await ask(http, f"{url}/api/requests/", [{"model": WAITING_MODEL, "prompt": "Wait."}] * LIVE_REQUESTS)
        server = Server(url, (await ask(http, f"{url}/api/keys/", {"user": "crowd", "models": [model]}))["key"])
    prompts, crowd = Prompts(Tokenizer.from_file(str(fake.tokenizer_folder() / "tokenizer.json"))), WORKLOADS["crowd"]
    await server.measure(WARM_UP, prompts.of(WARM_UP))

    async def run(pages: list[str]) -> tuple[float, float, float]:
        """Returns the rate, the web process's share of a core, and the frames of each console in a second."""
        frames: list[float] = []
        async with asyncio.TaskGroup() as group:
            feeds = [group.create_task(watch(url, key, page, frames)) for key, page in zip(keys, pages, strict=False)]
            await asyncio.sleep(2)
            (process := psutil.Process(web.pid)).cpu_percent()
            started, before = time.perf_counter(), len(frames)
            rate = await server.measure(crowd, prompts.of(crowd))
            figures = rate, process.cpu_percent(), (len(frames) - before) / len(PAGES) / (time.perf_counter() - started)
            for feed in feeds:
                feed.cancel()
        return figures

    ratios = []
    for number in range(rounds):
        found = {bool(pages): await run(pages) for pages in ([], PAGES)[:: 1 if number % 2 else -1]}
        (alone, quiet, _), (watched, busy, frames) = found[False], found[True]
        ratios.append(watched / alone)
        print(
            f"`crowd` {alone:.0f} tokens/s, and {watched:.0f} when watched. The web process takes {quiet:.1f}% and"
            f" {busy:.1f}% of a core. Each console gets {frames:.2f} frames a second."
        )
    print(f"It keeps {median(ratios):.1%} of its speed.")


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.consoles", description="Measures `crowd` under five open consoles.")
    parser.add_argument("--setup", choices=SETUPS, default="sqlite")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    with temporary_deployment(options.setup) as deployment:
        asyncio.run(measure(deployment, options.model, options.rounds))


main()
