"""The engine alone, with no HTTP and no record."""

import time

from benchmarks.speed.workloads import Workload
from inference.interface.params import SamplingParams
from inference.local.engine import Engine


def measure(engine: Engine, workload: Workload, texts: list[str]) -> float:
    prompts = [engine.tokenizer.encode(text).ids for text in texts]
    prompt_tokens, output_tokens, started = sum(map(len, prompts)), 0, time.perf_counter()
    while prompts or len(engine.scheduler):
        while prompts and len(engine.scheduler) < workload.clients:
            params = SamplingParams(workload.output_tokens, ignore_eos=True, seed=len(prompts), **workload.sampling)
            engine.add(len(prompts), prompts.pop(), params)
        output_tokens += len(engine.step())
    return workload.rate(prompt_tokens, output_tokens, time.perf_counter() - started)
