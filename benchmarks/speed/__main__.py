import asyncio
import sys
import time
import timeit
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks import random_adapters
from benchmarks.deployment import temporary_deployment
from benchmarks.models import SMOL
from benchmarks.speed import bare, chart
from benchmarks.speed.quiet import wait_for_quiet
from benchmarks.speed.served import Server
from benchmarks.speed.workloads import KINDS_OF_CROWD, WARM_UP, WORKLOADS, Prompts
from inference.interface.options import QUANTIZATIONS, EngineOptions
from inference.local.engine import Engine
from inference.local.loading import load_engine, open_source
from inference.runners.cpu.runner import CpuRunner

OURS, BARE = "Reins", "bare engine"

Rates = dict[str, dict[str, list[float]]]  # by workload, then by server, for each round


def main() -> None:
    options = parse_arguments()
    # First, so that the server's start finds compiled kernels. The workloads' outputs loop, so speculation is off.
    engine, _ = load_engine(EngineOptions(options.model, quantize=options.quantize, speculate="off"))
    flags = [
        f"--model={options.model}",
        "--speculate=off",
        *[f"--quantize={options.quantize}"] * bool(options.quantize),
    ]
    prompts = Prompts(engine.tokenizer)
    with temporary_deployment("sqlite") as deployment:
        if "adapters" in options.workload:
            config, count = open_source(EngineOptions(options.model)).config, WORKLOADS["adapters"].adapters
            for name, folder in random_adapters.save(deployment.folder / "random", config, count).items():
                engine.add_adapter(name, engine.read_adapter(folder))
                flags.append(f"--lora={name}={folder}")
        key, started = deployment.new_key("bench"), time.perf_counter()
        process, found = deployment.start("serve", "--port=0", *flags, ready=r"curl (http://[^/]+)")
        start_seconds, ours = time.perf_counter() - started, Server(found[1], key)
        alone = [] if options.rates_only else [(BARE, engine)]
        rates = take_turns(dict([(OURS, ours), *alone, *options.peer]), prompts, options)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        memory = sum(each.memory_info().rss for each in family)
        stalls = [] if options.rates_only else [asyncio.run(ours.longest_stall(prompts)) for _ in range(options.rounds)]
        turn = options.second_turn and asyncio.run(ours.second_turn(prompts))

    print_table(rates)
    print(f"\n{engine.model.description}. Ready in {start_seconds:.1f} s. All processes hold {memory / 1e9:.2f} GB.")
    for name in (name for name in KINDS_OF_CROWD if {"crowd", name} <= rates.keys()):
        pairs = zip(rates[name][OURS], rates["crowd"][OURS], strict=True)
        print(f"`{name}` keeps {median(own / plain for own, plain in pairs):.0%} of `crowd`.")
    if turn:
        print(f"An agent's second turn computes {turn[0]:,} of its prompt's {turn[1]:,} tokens.")
    if stalls:
        print(f"Longest stall beside a long prompt: {1000 * max(stalls):.0f} ms.")
    if "solo" in rates and isinstance(engine.model, CpuRunner):
        read, most = median(rates["solo"][OURS]) * engine.model.count_step_bytes(), read_bandwidth()
        print(
            f"`solo` reads weights at {read / 1e9:.1f} GB/s, which is {read / most:.0%} of what a sum over 1 GiB reads."
        )
    if options.chart:
        medians = {name: {s: median(each) for s, each in row.items() if s != BARE} for name, row in rates.items()}
        machine = f"{psutil.cpu_count()} CPU cores" if engine.model.device.type == "cpu" else "one GPU"
        caption = f"Tokens per second through each server's HTTP API. {Path(options.model).name} on {machine}."
        options.chart.write_text(chart.draw(medians, caption))


def take_turns(servers: dict[str, Server | Engine], prompts: Prompts, options: Namespace) -> Rates:
    rates: Rates = defaultdict(lambda: defaultdict(list))
    for name in [None, *options.workload * options.rounds]:
        workload = WORKLOADS[name] if name else WARM_UP
        texts = prompts.of(workload)
        for label, server in servers.items():
            wait_for_quiet()
            if isinstance(server, Engine):
                rate = bare.measure(server, workload, texts)
            else:
                rate = asyncio.run(server.measure(workload, texts))
            if name:
                rates[name][label].append(rate)
                print(f"{name}, {label}: {rate:.1f}", file=sys.stderr)
    return rates


def read_bandwidth() -> float:
    """In bytes a second, on as many threads as the engine has."""
    numbers = torch.ones(2**28)
    wait_for_quiet()
    return numbers.nbytes / min(timeit.repeat(numbers.sum, number=1, repeat=10))


def print_table(rates: Rates) -> None:
    """Each rate and each ratio is the median of the rounds'."""
    servers = list(next(iter(rates.values())))
    peers = [server for server in servers if server not in (OURS, BARE)]
    rows = [["workload", *servers, *["share of bare"] * (BARE in servers), *["ratio to the best peer"] * bool(peers)]]
    rows.append(["---"] * len(rows[0]))
    for name, row in rates.items():
        rounds = [dict(zip(row, each, strict=True)) for each in zip(*row.values(), strict=True)]
        rows.append([f"`{name}`", *(f"{median(each):,.0f}" for each in row.values())])
        if BARE in servers:
            rows[-1].append(f"{median(each[OURS] / each[BARE] for each in rounds):.0%}")
        if peers:
            rows[-1].append(f"{median(each[OURS] / max(each[peer] for peer in peers) for each in rounds):.2f}")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def parse_arguments() -> Namespace:
    def peer(text: str) -> tuple[str, Server]:
        name, _, url = text.partition("=")
        if not url.startswith(("http://", "https://")) or name in ("", OURS, BARE):
            raise ArgumentTypeError(f"must be like vLLM=http://127.0.0.1:8001, not {text!r}")
        return name, Server(url.rstrip("/").removesuffix("/v1"))

    usual = [name for name in WORKLOADS if name not in KINDS_OF_CROWD]
    parser = ArgumentParser("python -m benchmarks.speed", description="Measures the servers in turn, in rounds.")
    parser.add_argument("--model", default=SMOL, help="a checkpoint or a GGUF file")
    parser.add_argument("--quantize", choices=QUANTIZATIONS)
    parser.add_argument("--peer", type=peer, nargs="+", default=[], metavar="NAME=URL", help="running on that model")
    parser.add_argument("--workload", choices=WORKLOADS, nargs="+", default=usual)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--rates-only", action="store_true", help="leave out the bare engine and the stall")
    parser.add_argument("--second-turn", action="store_true", help="count what a chat's second turn computes")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    if options.peer and "adapters" in options.workload:
        parser.error("the workload `adapters` cannot be used with --peer, which lacks its adapters")
    if options.chart and not chart.TITLES.keys() & set(options.workload):
        parser.error(f"--chart needs one of the workloads {', '.join(chart.TITLES)}")
    return options


main()
