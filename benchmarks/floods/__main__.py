import asyncio
import gc
import secrets
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from statistics import median
from typing import Any

import aiohttp
import psutil

from benchmarks.calls import ask, events, eventually, session
from benchmarks.deployment import SETUPS, temporary_deployment
from benchmarks.floods.floods import FLOODS, Flooder
from benchmarks.floods.neighbours import Neighbours
from benchmarks.models import SMOL, smol_tokenizer
from benchmarks.speed.workloads import Prompts

MOST_WEB_BYTES = 10**9
PENALTY_STEPS = 24
COLUMNS = ["flood", "its replies", "longest gap", "short call: median, slowest", "console", "web memory"]


async def measure(setup: str, options: Namespace) -> list[str]:
    """Prints a table, and returns the faults that do not depend on the machine's speed."""
    prompts, password, faults = Prompts(smol_tokenizer().backend_tokenizer), secrets.token_hex(), []
    gc.freeze()  # a collection over the imported libraries would stop the clients, and look like a gap in the stream
    async with AsyncExitStack() as stack:
        deployment = stack.enter_context(temporary_deployment(setup, DJANGO_SUPERUSER_PASSWORD=password))
        server, found = deployment.start(
            "serve", "--web-processes=1", "--port=0", f"--model={options.model}", ready=r"curl (http://[^/]+)"
        )
        children = psutil.Process(server.pid).children()
        url, [web] = found[1], [child for child in children if "web" in child.cmdline()]
        flooding, streamer, caller = [
            await stack.enter_async_context(session(deployment.new_key(name), reuse=False))
            for name in ("flooder", "streamer", "caller")
        ]
        operator = await stack.enter_async_context(aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)))
        neighbours = Neighbours(url, streamer, caller, operator, prompts)
        await neighbours.sign_in(password)
        await neighbours.open_console()
        idle = median([await neighbours.call() for _ in range(15)])

        print(f"\nOn {setup}, a short call to the idle server takes {1000 * idle:.0f} ms.\n")
        print_row(COLUMNS)
        print_row(["---"] * len(COLUMNS))
        for name in ["none", *options.flood]:
            flooder = Flooder(flooding, url, prompts, options.seconds)
            seen = await neighbours.observe(web, partial(run_flood, flooder, FLOODS.get(name)))
            replies = ", ".join(f"{count} of {status}" for status, count in sorted(flooder.replies.items()))
            calls = f"{median(seen.call_seconds) / idle:.1f}, {max(seen.call_seconds) / idle:.1f} times"
            gap, console = f"{seen.longest_gap:.2f} s", f"{max(seen.console_seconds):.2f} s"
            print_row([f"`{name}`", replies, gap, calls, console, f"{seen.web_bytes / 1e6:.0f} MB"])
            if seen.web_bytes > MOST_WEB_BYTES:
                faults.append(f"The web process took {seen.web_bytes / 1e9:.1f} GB under {name}, on {setup}.")
            if "500" in flooder.replies:
                faults.append(f"{name} got a 500, on {setup}.")
            if not all(child.is_running() for child in children):
                return [*faults, f"A process ended under {name}, on {setup}:\n{deployment.log[-3000:]}"]
            await eventually(partial(is_quiet, children), 30)
        await compare_penalty(flooding, url, prompts)
    return faults


async def run_flood(flooder: Flooder, wave: Callable[[Flooder], Awaitable[None]] | None) -> None:
    """The neighbours go on while the flood is aborted, and for a second more, since cleaning up can stall them too."""
    with suppress(TimeoutError):
        async with flooder.timeout:
            flooder.restart_clock()
            while True:
                await (wave(flooder) if wave else asyncio.Future())
    await ask(flooder.http, f"{flooder.url}/v1/abort_requests", {"stop_all": True})
    await asyncio.sleep(1)


async def is_quiet(processes: list[psutil.Process]) -> bool:
    for process in processes:
        process.cpu_percent()
    await asyncio.sleep(0.5)
    return sum(process.cpu_percent() for process in processes) < 20


async def compare_penalty(http: aiohttp.ClientSession, url: str, prompts: Prompts, rounds: int = 5) -> None:
    """Times the steps of 48 sequences of 1,500 tokens, without and with a repetition penalty, in turns."""
    body = {"prompt": prompts.text(1500), "n": 48, "max_tokens": PENALTY_STEPS + 1, "ignore_eos": True, "stream": True}

    async def step_seconds(sampling: dict[str, Any]) -> float:
        async with http.post(f"{url}/v1/completions", json=body | sampling, raise_for_status=True) as response:
            times = [time.perf_counter() async for _ in events(response)]
        return (times[-1] - times[0]) / PENALTY_STEPS

    await step_seconds({})  # this puts the prompt in the cache
    pairs = [(await step_seconds({}), await step_seconds({"repetition_penalty": 1.1})) for _ in range(rounds)]
    plain, penalized = (1000 * median(each) for each in zip(*pairs, strict=True))
    ratio = median(second / first for first, second in pairs)
    print(f"\nA step takes {plain:.0f} ms, and {penalized:.0f} ms with a repetition penalty: {ratio:.2f} times.")


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.floods", description="Measures what users notice of a flood.")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--setup", choices=SETUPS, nargs="+", default=SETUPS)
    parser.add_argument("--flood", choices=FLOODS, nargs="*", default=list(FLOODS))
    parser.add_argument("--seconds", type=float, default=10, help="how long each flood lasts")
    options = parser.parse_args()
    faults = [fault for setup in options.setup for fault in asyncio.run(measure(setup, options))]
    sys.exit("\n".join(faults) or None)


main()
