"""The engine alone, with no HTTP and no record."""

import time

from benchmarks.speed.workloads import Workload
from inference.interface.backend import EngineRequest
from inference.interface.params import SamplingParams
from inference.local.engine import Engine


def step(engine: Engine) -> list[int | str]:
    """The tokens of one step. A failure raises, so that it cannot pass for a measurement."""
    outputs, failures = engine.step()
    if failures:
        raise RuntimeError(failures[0].message)
    return [token for output in outputs for token in output.tokens]


def measure(engine: Engine, workload: Workload, texts: list[str]) -> float:
    prompts = [engine.tokenizer.encode(text).ids for text in texts]
    prompt_tokens, output_tokens, started = sum(map(len, prompts)), 0, time.perf_counter()
    while prompts or len(engine.scheduler):
        while prompts and len(engine.scheduler) < workload.clients:
            params = SamplingParams(
                workload.output_tokens,
                ignore_eos=True,
                seed=len(prompts),
                top_logprobs=workload.logprobs,
                **workload.sampling,
            )
            adapter = workload.adapter_of(len(prompts))
            if failure := engine.add(EngineRequest(str(len(prompts)), [prompts.pop()], params, adapter=adapter)):
                raise RuntimeError(failure.message)
        output_tokens += len(step(engine))
    return workload.rate(prompt_tokens, output_tokens, time.perf_counter() - started)
