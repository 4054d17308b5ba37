"""What a turn of a long conversation stores and costs. It exits with 1 if the last stores twice what turn 20 does."""

import asyncio
import sqlite3
import sys
from argparse import ArgumentParser
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks import fake
from benchmarks.calls import ask, eventually, session
from benchmarks.deployment import temporary_deployment

EARLY_TURN, TURNS_MEASURED = 20, 10
TURN = {"input": "And then?", "max_output_tokens": 2}


def stored_bytes(database: sqlite3.Connection) -> int:
    """Of every value in every table of Reins's."""
    total, tables = 0, "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'requests_app%'"
    for (table,) in database.execute(tables).fetchall():
        columns = database.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()
        sizes = " + ".join(f'total(length("{name}"))' for (name,) in columns)
        total += int(database.execute(f"SELECT {sizes} FROM {table}").fetchone()[0])
    return total


async def measure(url: str, key: str, web: psutil.Process, path: Path, last: int) -> list[float]:
    """Each figure is the mean of the turns that end with the one named."""
    sizes, done = [], 0
    async with session(key, reuse=False) as http:
        body = TURN | {"conversation": (await ask(http, f"{url}/v1/conversations", {}))["id"]}

        async def add_turns(count: int) -> tuple[int, float, int]:
            """Returns the last one's input tokens, the web process's CPU time, and the size once all are settled."""
            busy = sum(web.cpu_times()[:2])
            replies = [await ask(http, f"{url}/v1/responses", body) for _ in range(count)]
            busy = sum(web.cpu_times()[:2]) - busy
            with closing(sqlite3.connect(path)) as database:

                async def is_settled() -> bool:
                    return not database.execute("SELECT 1 FROM requests_app_request WHERE NOT settled").fetchall()

                await eventually(is_settled, 60)
                return replies[-1]["usage"]["input_tokens"], busy, stored_bytes(database)

        print("| turn | prompt tokens | stored | web process's CPU |\n" + "| --- " * 4 + "|")
        for turn in EARLY_TURN, last:
            *_, before = await add_turns(turn - TURNS_MEASURED - done)
            tokens, busy, after = await add_turns(TURNS_MEASURED)
            sizes.append((after - before) / TURNS_MEASURED)
            print(f"| {turn:,} | {tokens:,} | {sizes[-1]:,.0f} bytes | {1000 * busy / TURNS_MEASURED:.0f} ms |")
            done = turn
    return sizes


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.conversations", description=__doc__)
    parser.add_argument("--turns", type=int, default=2000)
    turns = parser.parse_args().turns
    if turns <= EARLY_TURN + TURNS_MEASURED:
        parser.error(f"--turns must be more than {EARLY_TURN + TURNS_MEASURED}")
    with temporary_deployment("sqlite", **fake.variables()) as deployment:
        key = deployment.new_key("bench")
        deployment.start_engine("fake")
        web, url = deployment.start_web()
        early, late = asyncio.run(
            measure(url, key, psutil.Process(web.pid), deployment.folder / "data/reins.sqlite3", turns)
        )
    sys.exit(late > 2 * early)


if __name__ == "__main__":
    main()
