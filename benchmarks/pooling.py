"""Compares embeddings and rerank, through the whole stack, with sentence-transformers, which you must install."""

import asyncio
import base64
import random
import time
from argparse import ArgumentParser
from importlib import import_module
from pydoc_data.topics import topics
from statistics import mean, median
from typing import Any

import numpy as np

from benchmarks.calls import ask, run_concurrently, session
from benchmarks.deployment import temporary_deployment
from benchmarks.models import E5, MINILM, RERANKER
from benchmarks.speed.quiet import wait_for_quiet
from benchmarks.speed.served import Server

CLIENTS, TEXTS_PER_CALL = 16, 32
QUERY = "How does a generator keep its local variables?"

Calls = list[list[str]]


def main() -> None:
    description = f"{__doc__} Flags that it does not know go to `reins serve`."
    parser = ArgumentParser("python -m benchmarks.pooling", description=description)
    parser.add_argument("--model", nargs="+", default=[MINILM, E5, RERANKER])
    parser.add_argument("--calls", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    texts = sorted(each for each in paragraphs if 20 < len(each) < 700)
    print(
        "| model | Reins | peer, call by call | peer, all at once | ratio to each | agreement |\n" + "| --- " * 6 + "|"
    )
    for model in options.model:
        random.seed(0)
        rounds = [[random.sample(texts, TEXTS_PER_CALL) for _ in range(options.calls)] for _ in range(options.rounds)]
        compare(model, rounds, flags)


def compare(model: str, rounds: list[Calls], flags: list[str]) -> None:
    """Given all texts at once, the peer sorts them by length, and so computes the least padding."""
    with temporary_deployment("sqlite") as deployment:
        key = deployment.new_key("bench")
        _, found = deployment.start(
            "serve", "--port=0", f"--model={model}", *flags, ready=r"curl (http://[^/]+)/v1/(\w+)"
        )
        server, reranks, library = Server(found[1], key), found[2] == "rerank", import_module("sentence_transformers")
        peer = (library.CrossEncoder if reranks else library.SentenceTransformer)(model)

        def run_peer(texts: list[str]) -> Any:
            return peer.predict([(QUERY, text) for text in texts]) if reranks else peer.encode(texts)

        runners = (
            lambda calls: asyncio.run(serve(server, calls, reranks)),
            lambda calls: np.concatenate([run_peer(texts) for texts in calls]),
            lambda calls: run_peer([text for texts in calls for text in texts]),
        )
        rates: list[list[float]] = [[] for _ in runners]
        for calls in [rounds[0][:2], *rounds]:  # the first is a warm-up
            results = []
            for runner, own in zip(runners, rates, strict=True):
                wait_for_quiet()
                started = time.perf_counter()
                results.append(runner(calls))
                own.append(len(results[-1]) / (time.perf_counter() - started))
    ours, *theirs = (own[1:] for own in rates)
    ratios = ", ".join(f"{median(np.divide(ours, each)):.2f}" for each in theirs)
    cells = model, *(f"{median(each):.0f}" for each in (ours, *theirs)), ratios, agreement(results[0], results[1])
    print(f"| {' | '.join(cells)} |", flush=True)


def agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.ndim == 2:
        cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        return f"least cosine {cosines.min():.6f}"
    orders = zip(*(each.reshape(-1, TEXTS_PER_CALL).argsort(kind="stable") for each in (ours, theirs)), strict=True)
    return f"same order in {mean(float((a == b).all()) for a, b in orders):.0%} of calls"


async def serve(server: Server, calls: Calls, reranks: bool) -> np.ndarray:
    async with session(server.key) as http:

        async def call(number: int) -> list[Any]:
            if reranks:
                body = {"query": QUERY, "documents": calls[number], "truncate": True}
                results = (await ask(http, f"{server.url}/v1/rerank", body))["results"]
                return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
            body = {"input": calls[number], "encoding_format": "base64", "truncate": True}
            data = (await ask(http, f"{server.url}/v1/embeddings", body))["data"]
            return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]

        return np.concatenate(await run_concurrently(CLIENTS, len(calls), call))


if __name__ == "__main__":
    main()
