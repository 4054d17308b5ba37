import asyncio
import random
import tempfile
import time
from argparse import ArgumentParser
from statistics import median, quantiles

import aiohttp
import psutil
from tokenizers import Tokenizer

from benchmarks import fake
from benchmarks.batches import client, waiting
from benchmarks.calls import ask, events, eventually, session
from benchmarks.deployment import SETUPS, temporary_deployment
from benchmarks.models import SMOL
from benchmarks.speed.served import Server
from benchmarks.speed.workloads import WARM_UP, WORKLOADS, Prompts

CROWD = WORKLOADS["crowd"]
LINE_WORDS = 560  # so that 50,000 lines come to about 200 MB
BATCH_LINES = 192  # In a shorter batch, the end at which few lines are left would weigh too much.
FIRST_TOKENS = 30


async def measure_size(url: str, key: str, web: psutil.Process, prompts: Prompts, count: int) -> str:
    texts, most = [prompts.text(LINE_WORDS) for _ in range(100)], 0

    async def watch_memory() -> None:
        nonlocal most
        while True:
            most = max(most, web.memory_info().rss)
            await asyncio.sleep(0.02)

    async with session(key) as http:
        with tempfile.TemporaryFile() as file:
            client.write_lines(file, ({"prompt": texts[number % 100], "max_tokens": 16} for number in range(count)))
            size = file.seek(0, 2)
            file.seek(0)
            watching, started = asyncio.create_task(watch_memory()), time.perf_counter()
            batch_id = await client.start(http, url, file)
        accepted = time.perf_counter() - started
        await asyncio.sleep(3)
        started = time.perf_counter()
        await ask(http, f"{url}/v1/batches/{batch_id}/cancel", {})
        stopped = time.perf_counter() - started
        batch = await client.ended(http, url, batch_id, interval=0.05)
        cancelled = time.perf_counter() - started
        names = [line["custom_id"] for line in await client.results(http, url, batch)]
        async with http.get(f"{url}/v1/files/{batch['input_file_id']}/content") as reply:
            downloaded = sum([len(data) async for data in reply.content.iter_any()])
        watching.cancel()
    if (batch["status"], sorted(map(int, names)), downloaded) != ("cancelled", list(range(count)), size):
        raise RuntimeError(f"Lines or bytes were lost: {batch}")
    times = f"{accepted:.1f} s | {stopped:.2f} s | {cancelled:.2f} s"
    return f"| {count:,} | {size / 1e6:.0f} MB | {times} | {most / 1e6:.0f} MB |"


def bodies(prompts: Prompts, count: int) -> list[dict]:
    body = {"max_tokens": CROWD.output_tokens, "ignore_eos": True} | CROWD.sampling
    return [body | {"prompt": prompts.text(CROWD.prompt_tokens)} for _ in range(count)]


async def first_tokens(http: aiohttp.ClientSession, url: str, prompts: Prompts, tokens: int) -> list[float]:
    times = []
    for _ in range(FIRST_TOKENS):
        await asyncio.sleep(random.uniform(0.2, 0.5))
        body, started = {"prompt": prompts.text(tokens), "max_tokens": 1, "stream": True}, time.perf_counter()
        async with http.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
            times.append(min([time.perf_counter() - started async for _ in events(reply)]))
    return times


async def measure_speed(url: str, key: str, prompts: Prompts, rounds: int) -> None:
    server, count, ratios = Server(url, key), BATCH_LINES, []
    await server.measure(WARM_UP, prompts.of(WARM_UP))
    async with session(key) as http:
        for _ in range(rounds):
            live, started = await server.measure(CROWD, prompts.of(CROWD)), time.perf_counter()
            batch = await client.ended(http, url, await client.start(http, url, bodies(prompts, count)))
            rate = batch["usage"]["output_tokens"] / (time.perf_counter() - started)
            ratios.append(rate / live)
            print(f"`crowd` {live:.0f} tokens/s, a batch {rate:.0f} tokens/s")
        print(f"A batch runs at {median(ratios):.0%} of `crowd`.\n")

        idle = {tokens: await first_tokens(http, url, prompts, tokens) for tokens in (32, 128)}
        batch_id = await client.start(http, url, bodies(prompts, 2000))

        async def is_under_way() -> bool:
            return (await ask(http, f"{url}/v1/batches/{batch_id}"))["request_counts"]["completed"] > 0

        await eventually(is_under_way, 300)
        print("| prompt | idle | beside a batch | ratio | ratio at the 90th percentile |\n" + "| --- " * 5 + "|")
        for tokens, alone in idle.items():
            busy = await first_tokens(http, url, prompts, tokens)
            slow = quantiles(busy, n=10)[-1] / quantiles(alone, n=10)[-1]
            times = f"{1000 * median(alone):.0f} ms | {1000 * median(busy):.0f} ms"
            print(f"| {tokens} tokens | {times} | {median(busy) / median(alone):.2f} | {slow:.2f} |")


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.batches", description="Measures batches.")
    parser.add_argument("what", choices=["size", "speed", "waiting"], help="only `speed` uses a real model")
    parser.add_argument("--setup", choices=SETUPS, default="sqlite")
    parser.add_argument("--lines", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.what == "waiting":
        with temporary_deployment(options.setup, **fake.variables()) as deployment:
            key, engine = deployment.new_key("bench", "--operator"), deployment.start_engine("fake")
            web, url = deployment.start_web()
            asyncio.run(waiting.measure(url, key, "fake", [psutil.Process(each.pid) for each in (web, engine)]))
        return
    prompts = Prompts(Tokenizer.from_file(str(fake.tokenizer_folder() / "tokenizer.json")))
    if options.what == "size":
        print("| lines | file | accepted | stopped | files ready | web process |\n" + "| --- " * 6 + "|")
    for count in options.lines if options.what == "size" else [0]:
        with temporary_deployment(options.setup, **fake.variables() if count else {}) as deployment:
            key = deployment.new_key("bench")
            deployment.start_engine(options.model, "--speculate=off")
            web, url = deployment.start_web()
            if count:
                print(asyncio.run(measure_size(url, key, psutil.Process(web.pid), prompts, count)))
            else:
                asyncio.run(measure_speed(url, key, prompts, options.rounds))


main()
