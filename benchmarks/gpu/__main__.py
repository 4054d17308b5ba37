"""Decoding on a GPU, with randomly initialised Llamas, against the card's memory and against transformers."""

import gc
import random
import time
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.llamas import SHAPES, invented_tokenizer, random_llama
from benchmarks.speed.bare import step
from inference.interface.backend import EngineRequest
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.engine import Engine
from inference.local.loading import build_engine
from inference.models.hardware import choose_device

PROMPT_TOKENS = OUTPUT_TOKENS = 128


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", choices=SHAPES, nargs="+", default=["1B", "8B"])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    parser.add_argument("--device", default="cuda:0")
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
    except ModelError as error:
        parser.exit(1, f"{error}\n")
    if device.type == "cuda":
        print(torch.cuda.get_device_name())
    bandwidth = read_bandwidth(device)
    print(f"A sum over 1 GiB reads {bandwidth / 1e9:.0f} GB/s.")
    for name in options.model:
        try:
            compare(name, options.batch, device, bandwidth)
        except torch.OutOfMemoryError:
            print(f"The {name} model does not fit.")
        gc.collect()


def compare(name: str, batches: list[int], device: torch.device, bandwidth: float) -> None:
    source = random_llama(name, device)
    vocabulary = source.config.vocab_size
    weight_bytes = sum(each.nbytes for each in [*source.model.layers.parameters(), source.lm_head.weight])
    theirs = {batch: throughput(partial(generate, source), batch, vocabulary) for batch in batches}
    del source
    gc.collect()

    options = EngineOptions(max_model_len=2048, max_sequences=max(batches))
    engine = build_engine(partial(random_llama, name, device), invented_tokenizer(vocabulary), device, options)
    rate = decoding_rate(engine)
    print(f"\n{name}, {engine.model.description}: one sequence decodes {rate:.0f} tokens a second,", end=" ")
    print(f"and reads the weights at {rate * weight_bytes / bandwidth:.0%} of that bandwidth.\n")
    print("| batch | Reins | `generate` | ratio |\n| --- | --- | --- | --- |")
    for batch, their_rate in theirs.items():
        ours = throughput(partial(run, engine), batch, vocabulary)
        print(f"| {batch} | {ours:,.0f} | {their_rate:,.0f} | {ours / their_rate:.1f} |", flush=True)


def read_bandwidth(device: torch.device) -> float:
    numbers, seconds = torch.ones(2**28, device=device), []
    for _ in range(3):
        started = time.perf_counter()
        torch.stack([numbers.sum() for _ in range(10)]).sum().item()
        seconds.append(time.perf_counter() - started)
    return 10 * numbers.nbytes / min(seconds)


def throughput(complete: Callable[[list[list[int]], int], int], batch: int, vocabulary: int) -> float:
    """Output tokens a second, prompts included, after a short run of the same batch size."""
    for length in (4, OUTPUT_TOKENS):
        prompts = [random.choices(range(vocabulary), k=PROMPT_TOKENS) for _ in range(batch)]
        started = time.perf_counter()
        tokens = complete(prompts, length)
    return tokens / (time.perf_counter() - started)


def decoding_rate(engine: Engine) -> float:
    params = SamplingParams(OUTPUT_TOKENS, temperature=0, ignore_eos=True)
    engine.add(EngineRequest("solo", [[0] * PROMPT_TOKENS], params))
    times = []
    while len(engine.scheduler):
        times += [time.perf_counter() for _ in step(engine)]
    return (len(times) - 1) / (times[-1] - times[0])


def run(engine: Engine, prompts: list[list[int]], length: int) -> int:
    for number, prompt in enumerate(prompts):
        engine.add(EngineRequest(str(number), [prompt], SamplingParams(length, temperature=0, ignore_eos=True)))
    tokens = 0
    while len(engine.scheduler):
        tokens += len(step(engine))
    return tokens


def generate(source: Any, prompts: list[list[int]], length: int) -> int:
    tokens = torch.tensor(prompts, device=source.device)
    output = source.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=length, do_sample=False)
    return output.cpu().numel() - tokens.numel()


if __name__ == "__main__":
    main()
