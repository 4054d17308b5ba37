"""Measures the whole stack on a GPU: HTTP, SQLite and the engine. Flags that it does not know go to `reins serve`."""

import asyncio
import gc
import time
from argparse import ArgumentParser
from statistics import median

import torch

from benchmarks.deployment import temporary_deployment
from benchmarks.gpu.endings import end_streams
from benchmarks.gpu.llamas import SHAPES, invented_tokenizer, random_llama
from benchmarks.speed.served import Server
from benchmarks.speed.workloads import WARM_UP, WORKLOADS, Prompts, Workload
from inference.models.hardware import choose_device

GPU_WORKLOADS = WORKLOADS | {"throng": Workload(256, 512, 128, 128)}


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.gpu.served", description=__doc__)
    parser.add_argument("--model", choices=SHAPES, nargs="+", default=["1B", "8B"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda:0")
    options, flags = parser.parse_known_args()
    for name in options.model:
        measure(name, choose_device(options.device), options.rounds, flags)


def measure(name: str, device: torch.device, rounds: int, flags: list[str]) -> None:
    with temporary_deployment("sqlite") as deployment:
        source, folder = random_llama(name, device), deployment.folder / name
        tokenizer = invented_tokenizer(source.config.vocab_size)
        source.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        del source
        gc.collect()
        torch.cuda.empty_cache()

        key, prompts = deployment.new_key("bench", "--operator"), Prompts(tokenizer.backend_tokenizer)
        started = time.perf_counter()
        arguments = "--port=0", f"--model={folder}", f"--device={device}", "--speculate=off", *flags
        _, found = deployment.start("serve", *arguments, ready=r"(?s)Engine ready on (.*?)\n.*curl (http://[^/]+)")
        print(f"\n{name} was ready in {time.perf_counter() - started:.0f} s, on {found[1]}.", flush=True)
        server = Server(found[2], key)
        asyncio.run(server.measure(WARM_UP, prompts.of(WARM_UP)))
        for label, workload in GPU_WORKLOADS.items():
            rates = [asyncio.run(server.measure(workload, prompts.of(workload))) for _ in range(rounds)]
            print(f"{label}: {median(rates):,.0f} tokens a second ({min(rates):,.0f} to {max(rates):,.0f})", flush=True)
        print(f"Longest stall beside a long prompt: {1000 * asyncio.run(server.longest_stall(prompts)):.0f} ms.")
        seconds = asyncio.run(end_streams(server, prompts, 128))
        print(f"While 64 clients left, 64 others were aborted and told in {1000 * seconds:.0f} ms. All records agree.")


if __name__ == "__main__":
    main()
