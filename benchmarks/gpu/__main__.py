"""Measures the bare engine on a GPU, in each format of weights, against the card's memory and against transformers."""

import gc
import random
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from inference.models.streaming import quantized_bytes

from benchmarks.gpu.llamas import SHAPES, invented_tokenizer, random_llama
from benchmarks.speed.bare import step
from inference.interface.backend import EngineRequest
from inference.interface.errors import ModelError
from inference.interface.options import QUANTIZATIONS, EngineOptions
from inference.interface.params import SamplingParams
from inference.local.engine import Engine
from inference.local.loading import build_engine
from inference.models.hardware import choose_device

PROMPT_TOKENS = OUTPUT_TOKENS = 128
UNQUANTIZED = "bfloat16"


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    formats = [UNQUANTIZED, *QUANTIZATIONS]
    parser.add_argument("--model", choices=SHAPES, nargs="+", default=["1B", "8B"])
    parser.add_argument("--weights", choices=formats, nargs="+", default=formats)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--rounds", type=int, default=3, help="for Reins. `generate` runs once")
    parser.add_argument("--device", default="cuda:0")
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
    except ModelError as error:
        parser.exit(1, f"{error}\n")
    if device.type == "cuda":
        print(torch.cuda.get_device_name())
    bandwidth = read_bandwidth(device)
    print(f"A sum over 1 GiB reads {bandwidth / 1e9:.0f} GB/s. Rates are in tokens a second.\n")
    decoding = ["decoding", "share of bandwidth", "sampled", "with a right prediction", "with useless guessing"]
    print_row("model", *(f"batch of {batch}" for batch in options.batch), *decoding)
    print_row(*["---"] * (1 + len(options.batch) + len(decoding)))
    for name in options.model:
        for weights in options.weights:
            try:
                compare(name, weights, device, bandwidth, options)
            except torch.OutOfMemoryError:
                print_row(f"{name} in {weights} does not fit")
            gc.collect()


def compare(name: str, weights: str, device: torch.device, bandwidth: float, options: Namespace) -> None:
    source = random_llama(name, device)
    vocabulary, quantize = source.config.vocab_size, None if weights == UNQUANTIZED else weights
    if not quantize:
        rates = [throughput(partial(generate, source), batch, vocabulary, 1) for batch in options.batch]
        print_row(f"{name}, transformers' `generate`", *rates, *[""] * 5)
    del source.model.embed_tokens  # a step reads only one of its rows
    step_bytes = quantized_bytes(source, quantize) if quantize else sum(each.nbytes for each in source.parameters())
    del source
    gc.collect()

    chosen = EngineOptions(max_model_len=2048, max_sequences=max(options.batch), quantize=quantize, speculate="off")
    engine = build_engine(partial(random_llama, name, device), invented_tokenizer(vocabulary), device, chosen)
    if "fused" not in engine.model.description:
        raise RuntimeError("The fused path failed its check.")

    def decoding_rate(**settings: Any) -> float:
        return median(decode(engine, **settings)[1] for _ in range(options.rounds))

    rates = [throughput(partial(run, engine), batch, vocabulary, options.rounds) for batch in options.batch]
    greedy, sampled = decoding_rate(temperature=0), decoding_rate(top_p=0.95)
    engine.speculates = True  # sampled output does not repeat itself, so only the prediction gives guesses
    predicted, unpredicted = (
        decoding_rate(top_p=0.95, prediction=decode(engine, top_p=0.95)[0]),
        decoding_rate(top_p=0.95),
    )
    print_row(
        f"{name}, {weights}", *rates, greedy, f"{greedy * step_bytes / bandwidth:.0%}", sampled, predicted, unpredicted
    )


def print_row(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:,.0f}" for cell in cells), "|", flush=True)


def read_bandwidth(device: torch.device) -> float:
    numbers, seconds = torch.ones(2**28, device=device), []
    for _ in range(3):
        started = time.perf_counter()
        torch.stack([numbers.sum() for _ in range(10)]).sum().item()
        seconds.append(time.perf_counter() - started)
    return 10 * numbers.nbytes / min(seconds)


def throughput(complete: Callable[[list[list[int]], int], int], batch: int, vocabulary: int, rounds: int) -> float:
    """Output tokens a second, prompts included, after a short run of the same batch size."""
    rates = []
    for length in (4, *[OUTPUT_TOKENS] * rounds):
        prompts = [random.choices(range(vocabulary), k=PROMPT_TOKENS) for _ in range(batch)]
        started = time.perf_counter()
        rates.append(complete(prompts, length) / (time.perf_counter() - started))
    return median(rates[1:])


def decode(engine: Engine, **settings: Any) -> tuple[list[Any], float]:
    """The tokens of one sequence, and their rate after those of its first step."""
    params = SamplingParams(OUTPUT_TOKENS, ignore_eos=True, **settings)
    engine.add(EngineRequest("solo", [list(range(PROMPT_TOKENS))], params))
    while not (tokens := step(engine)):
        pass
    first, started = len(tokens), time.perf_counter()
    while len(engine.scheduler):
        tokens += step(engine)
    return tokens, (len(tokens) - first) / (time.perf_counter() - started)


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
