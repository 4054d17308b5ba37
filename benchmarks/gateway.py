"""Measures what a gateway adds to an upstream that answers at once. Start any peer in front of the same port."""

import asyncio
import json
import multiprocessing
import time
from argparse import ArgumentParser
from statistics import median

from aiohttp import web

from benchmarks.calls import events, run_concurrently, session
from benchmarks.deployment import SETUPS, temporary_deployment
from benchmarks.speed.quiet import wait_for_quiet
from benchmarks.speed.served import Server

MODEL, WORDS, CLIENTS, DIRECT = "instant", 16, 16, "no gateway"


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.gateway", description=__doc__)
    parser.add_argument("--port", type=int, default=8100, help=f"of the upstream, whose model is `{MODEL}`")
    parser.add_argument("--peer", nargs=3, action="append", default=[], metavar=("NAME", "URL", "KEY"))
    parser.add_argument("--setup", choices=SETUPS, default="sqlite")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    multiprocessing.Process(target=run_upstream, args=[options.port], daemon=True).start()
    upstream = f"http://127.0.0.1:{options.port}"
    with temporary_deployment(options.setup) as deployment:
        flags = f"--model={MODEL}", f"--upstream={upstream}", "--upstream-api=chat"
        _, found = deployment.start("serve", "--port=0", *flags, ready=r"curl (http://[^/]+)")
        servers = {DIRECT: Server(upstream), "Reins": Server(found[1], deployment.new_key("bench"))}
        servers |= {name: Server(url, key) for name, url, key in options.peer}
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in servers}
        for _ in range(1 + options.rounds):  # the first is a warm-up
            for name, server in servers.items():
                wait_for_quiet()
                results[name].append(asyncio.run(measure(server)))
    print(
        f"| gateway | ms to the first token | added | calls a second, from {CLIENTS} clients |\n" + "| --- " * 4 + "|"
    )
    medians = {name: [median(each) for each in zip(*own[1:], strict=True)] for name, own in results.items()}
    for name, (first, rate) in medians.items():
        print(f"| {name} | {1000 * first:.1f} | {1000 * (first - medians[DIRECT][0]):.1f} | {rate:.0f} |")


async def measure(server: Server) -> tuple[float, float]:
    """The median seconds to the first token for one client, and the calls a second for many."""
    async with session(server.key) as http:

        async def call(number: int) -> float:
            body = {"model": MODEL, "messages": [{"role": "user", "content": f"Hello {number}"}], "stream": True}
            started, first, text = time.perf_counter(), 0.0, ""
            async with http.post(f"{server.url}/v1/chat/completions", json=body, raise_for_status=True) as response:
                async for event in events(response):
                    text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                    first = first or (time.perf_counter() - started if text else 0)
            if text != " word" * WORDS:
                raise RuntimeError(f"{server.url} answered {text!r}")
            return first

        first_token, started = median(await run_concurrently(1, 100, call)), time.perf_counter()
        return first_token, len(await run_concurrently(CLIENTS, 400, call)) / (time.perf_counter() - started)


def run_upstream(port: int) -> None:
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    chunks = [head | {"choices": [{"index": 0, "delta": {"content": " word"}, "finish_reason": None}]}] * WORDS
    chunks.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    usage = {"prompt_tokens": 9, "completion_tokens": WORDS, "total_tokens": 9 + WORDS}
    chunks.append(head | {"choices": [], "usage": usage})
    stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"

    async def chat(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(text=stream, content_type="text/event-stream")

    application = web.Application()
    application.router.add_post("/v1/chat/completions", chat)
    web.run_app(application, host="127.0.0.1", port=port, print=None)


if __name__ == "__main__":
    main()
