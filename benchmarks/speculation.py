"""Times one client's chats through the whole stack, on a server that speculates and on one that does not."""

import asyncio
import secrets
import time
from argparse import ArgumentParser
from contextlib import ExitStack
from statistics import median
from typing import Any

from benchmarks.calls import ask, session
from benchmarks.deployment import temporary_deployment
from benchmarks.speed.served import Server
from inference.interface.options import DEFAULT_MODEL

CODE = """def total_by_customer(rows):
    totals = {}
    for row in rows:
        if row["status"] == "cancelled":
            continue
        amount = row["quantity"] * row["unit_price"]
        if row.get("discount"):
            amount = amount * (1 - row["discount"])
        totals[row["customer"]] = totals.get(row["customer"], 0) + amount
    return totals


def best_customers(rows, limit=10):
    totals = total_by_customer(rows)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [customer for customer, amount in ranked[:limit] if amount > 0]
"""
DOCUMENT = (
    "Members may borrow up to twelve books at a time, each for three weeks. A loan can be renewed twice, unless "
    "another member has reserved the book. Reference works, maps and newspapers stay in the reading room. A book that "
    "is returned late costs ten cents a day, up to the price of a new copy. Members who owe more than five euros "
    "cannot borrow until they have paid. Children under fourteen pay no fines, but a parent has to sign for their "
    "card. A lost card is replaced at the front desk, where you will be asked for proof of your address. The library "
    "is closed on public holidays, and loans that fall due on one of them are extended by a day."
)
EDIT = f"Rename the variable `amount` to `value` in this code. Reply with the whole code.\n\n```python\n{CODE}```"
STORY = "Write a story about a lighthouse keeper who finds a message in a bottle."
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "edit code": (EDIT, {}),
    "edit code, with `prediction`": (EDIT, {"prediction": {"type": "content", "content": CODE}}),
    "quote a document": (f"{DOCUMENT}\n\nRepeat the rules above word for word.", {}),
    "free prose, greedy": (STORY, {}),
    "free prose, sampled": (STORY, {"temperature": 0.8, "top_p": 0.95, "seed": 1}),
}


def main() -> None:
    description = f"{__doc__} Flags that it does not know go to `reins serve`."
    parser = ArgumentParser("python -m benchmarks.speculation", description=description)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    with ExitStack() as stack:
        servers = []
        for mode in ("off", "auto"):
            deployment = stack.enter_context(temporary_deployment("sqlite"))
            key, arguments = deployment.new_key("bench"), (f"--model={options.model}", f"--speculate={mode}", *flags)
            servers.append(
                Server(deployment.start("serve", "--port=0", *arguments, ready=r"curl (http://[^/]+)")[1][1], key)
            )
            asyncio.run(chat(servers[-1], "Say hello.", {"max_tokens": 4}))
        print("| task | tokens | accepted | rejected | seconds, off | seconds, auto | speed-up | same output |")
        print("| --- " * 8 + "|")
        for name, task in TASKS.items():
            rounds = [[asyncio.run(chat(server, *task)) for server in servers] for _ in range(options.rounds)]
            usage = rounds[0][1][1]["usage"]
            counts = [
                usage["completion_tokens_details"][f"{kind}_prediction_tokens"] for kind in ("accepted", "rejected")
            ]
            seconds = [f"{median(each[side][0] for each in rounds):.2f}" for side in (0, 1)]
            ratio = f"{median(off[0] / auto[0] for off, auto in rounds):.2f}"
            is_same = all(off[1]["choices"] == auto[1]["choices"] for off, auto in rounds)
            cells = name, usage["completion_tokens"], *counts, *seconds, ratio, "yes" if is_same else "no"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


async def chat(server: Server, text: str, settings: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """The seconds of a whole call, and its reply. A new salt keeps the prefix cache from helping."""
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 200}
    async with session(server.key) as http:
        started = time.perf_counter()
        reply = await ask(
            http, f"{server.url}/v1/chat/completions", body | settings | {"cache_salt": secrets.token_hex()}
        )
        return time.perf_counter() - started, reply


if __name__ == "__main__":
    main()
