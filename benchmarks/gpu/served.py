"""The whole stack: HTTP, SQLite and the engine, as `reins serve` starts them."""

import asyncio
import gc
import os
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.deployment import temporary_deployment
from benchmarks.gpu.endings import end_streams
from benchmarks.gpu.models import RandomWeights, Subject
from benchmarks.speed.served import Server
from benchmarks.speed.workloads import WARM_UP, WORKLOADS, Prompts, Workload

GPU_WORKLOADS = {
    "solo": WORKLOADS["solo"],
    "crowd": WORKLOADS["crowd"],
    "sixty-four": Workload(64, 128, 128, 256),
    "throng": Workload(256, 512, 128, 128),
    "prefill": WORKLOADS["prefill"],
}
ENDED_STREAMS = 128


def measure(subject: Subject, device: str, rounds: int, is_thorough: bool) -> tuple[list[float], float, str]:
    """Returns each workload's rate, the seconds that starting took, and what else was seen.

    With `is_thorough`, the weights are read from files, and streams are also stalled, left and aborted.
    """
    source, hook = RandomWeights(subject.shape), str(Path(__file__).parents[1] / "sabotage")
    path = os.pathsep.join(filter(None, [hook, os.environ.get("PYTHONPATH")]))
    variables = {} if is_thorough else {"PYTHONPATH": path, "RANDOM_WEIGHTS": subject.shape}
    with temporary_deployment("sqlite", **variables) as deployment:
        folder = deployment.folder / subject.shape
        source.config.save_pretrained(folder)
        if is_thorough:
            source.save(folder, torch.device(device))
            gc.collect()
            torch.cuda.empty_cache()
        key, prompts = deployment.new_key("bench", "--operator"), Prompts(source.read_tokenizer().backend_tokenizer)
        flags = "--port=0", f"--model={folder}", f"--device={device}", "--speculate=off"
        started, quantize = time.perf_counter(), [f"--quantize={subject.quantize}"] * bool(subject.quantize)
        _, found = deployment.start(
            "serve", *flags, *quantize, ready=r"(?s)Engine ready on (.*?)\n.*curl (http://[^/]+)"
        )
        seconds, notes, server = time.perf_counter() - started, [found[1]], Server(found[2], key)

        def rate(workload: Workload) -> float:
            return asyncio.run(server.measure(workload, prompts.of(workload)))

        rate(WARM_UP)
        rates = [median(rate(workload) for _ in range(rounds)) for workload in GPU_WORKLOADS.values()]
        if is_thorough:
            notes.append(
                f"Longest stall beside a long prompt: {1000 * asyncio.run(server.longest_stall(prompts)):.0f} ms."
            )
            told, half = asyncio.run(end_streams(server, prompts, ENDED_STREAMS)), ENDED_STREAMS // 2
            notes.append(f"While {half} clients left, {half} were aborted and told in {1000 * told:.0f} ms.")
    return rates, seconds, " ".join(notes)
