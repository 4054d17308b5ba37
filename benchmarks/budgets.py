"""What a budget costs in speed, and how exactly a cluster keeps it."""

import asyncio
import sys
from argparse import ArgumentParser
from decimal import Decimal
from statistics import median
from typing import Any

import aiohttp
from tokenizers import Tokenizer

from benchmarks import fake
from benchmarks.calls import ask, events, eventually, session
from benchmarks.deployment import Deployment, temporary_deployment
from benchmarks.models import SMOL
from benchmarks.speed.served import Server
from benchmarks.speed.workloads import WARM_UP, WORKLOADS, Prompts

PRICE = {"input": "0.15", "output": "0.6", "cached_input": "0.075"}
STREAMS = 64
BUDGET = Decimal("0.03")  # about 50,000 tokens


async def team_key(http: aiohttp.ClientSession, url: str, name: str, budget: Decimal, **limits: Any) -> str:
    await ask(http, f"{url}/api/teams/", {"name": name, "budget_per_month": str(budget)} | limits)
    return (await ask(http, f"{url}/api/keys/", {"user": name, "team": name} | limits))["key"]


async def measure_speed(deployment: Deployment, model: str, rounds: int) -> None:
    """The limited key has a budget and a daily quota, and so does its team. The order alternates between rounds."""
    operator, crowd = deployment.new_key("bench", "--operator"), WORKLOADS["crowd"]
    deployment.start_engine(model, "--speculate=off")
    url = deployment.start_web()[1]
    prompts, ratios = Prompts(Tokenizer.from_file(str(fake.tokenizer_folder() / "tokenizer.json"))), []
    async with session(operator) as http:
        limited = await team_key(http, url, "team", Decimal(1000), tokens_per_day=10**9, budget_per_month="1000")
        await Server(url, operator).measure(WARM_UP, prompts.of(WARM_UP))
        for number in range(rounds):
            rates = {}
            for key in [operator, limited][:: 1 if number % 2 else -1]:
                if key == limited:
                    await ask(http, f"{url}/api/prices/", PRICE | {"model": model})
                rates[key] = await Server(url, key).measure(crowd, prompts.of(crowd))
                (await http.delete(f"{url}/api/prices/{model}/")).release()
            ratios.append(rates[limited] / rates[operator])
            print(f"`crowd` {rates[operator]:.0f} tokens/s, and {rates[limited]:.0f} with a price and budgets")
    print(f"It keeps {median(ratios):.1%} of its speed.")


async def spend(deployment: Deployment, kills: bool) -> tuple[Decimal, int]:
    """Returns the share of the budget that endless streams spend, and how many of them outlived an engine."""
    operator = deployment.new_key("bench", "--operator")
    engines = [deployment.start_engine("fake", f"--max-sequences={STREAMS // 2}") for _ in range(2)]
    urls = [deployment.start_web()[1] for _ in range(2)]
    async with session(operator) as http:
        await ask(http, f"{urls[0]}/api/prices/", PRICE | {"model": "fake"})
        key = await team_key(http, urls[0], "team", BUDGET)

        async def spent() -> Decimal:
            return Decimal((await ask(http, f"{urls[0]}/api/usage/?team=team"))["results"][0]["cost"])

        async def has_spent_a_third() -> bool:
            return await spent() > BUDGET / 3

        async with session(key) as member, asyncio.TaskGroup() as group:
            streams = [group.create_task(_stream(member, urls[number % 2])) for number in range(STREAMS)]
            if kills and await eventually(has_spent_a_third, 120):
                engines[0].kill()
                await asyncio.to_thread(deployment.start_engine, "fake", f"--max-sequences={STREAMS // 2}")
        records = [await ask(http, f"{urls[0]}/api/requests/{stream.result()[0]}/") for stream in streams]
        for record, stream in zip(records, streams, strict=True):
            if (record["abort_reason"], record["choices"][0]["text"]) != ("budget", stream.result()[1]):
                raise RuntimeError(f"{record['id']} did not end at the budget with the text that its client got")
        if sum(Decimal(record["cost"]) for record in records) != await spent():
            raise RuntimeError("The records' costs do not add up to the usage")
        return await spent() / BUDGET, sum(record["attempts"] > 1 for record in records)


async def _stream(http: aiohttp.ClientSession, url: str) -> tuple[str, str]:
    body = {"prompt": "Once upon a time", "max_tokens": -1, "ignore_eos": True, "stream": True}
    async with http.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
        texts = [choice["text"] async for event in events(reply) for choice in event.get("choices", ())]
        return reply.headers["X-Request-Id"], "".join(texts)


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.budgets", description="Measures budgets.")
    parser.add_argument("what", choices=["speed", "exactness"], help="`exactness` exits with 1 if it misses")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.what == "speed":
        with temporary_deployment("sqlite") as deployment:
            asyncio.run(measure_speed(deployment, options.model, options.rounds))
        return
    for kills in (False, True):
        with temporary_deployment("postgresql", **fake.variables(), REINS_EXPIRY_SECONDS="3") as deployment:
            share, resumed = asyncio.run(spend(deployment, kills))
        print(f"{'With' if kills else 'Without'} a kill: {share:.4%} of the budget, and {resumed} streams resumed.")
        if not Decimal("0.95") <= share <= 1:
            sys.exit(1)


if __name__ == "__main__":
    main()
