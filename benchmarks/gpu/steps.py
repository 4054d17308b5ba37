"""The bare engine's steps: how long the GPU takes for one, and how long the host takes to plan and launch it."""

import gc
import random
import time
from collections.abc import Callable
from itertools import count
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.models import RandomWeights, Subject
from benchmarks.speed.bare import step
from inference.interface.backend import EngineRequest
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.layers.filling import quantized_bytes
from inference.layers.skeleton import build_skeleton
from inference.local.engine import Engine
from inference.local.loading import build_engine
from inference.models.hardware import choose_device, has_fp8

CONTEXT = 128  # of each sequence that decodes
PROMPT_TOKENS = 1024
WARM_UP_LAYERS = 6  # enough for each kind of layer that these models have
REPEATS = 9
LISTED_KERNELS = 16
_KEYS = count()


class StepTime(NamedTuple):
    """In milliseconds."""

    device: float
    host: float
    kernels: list[tuple[str, float]]  # those that take the most, if they were asked for


def warm_up(subject: Subject, device_name: str) -> str | None:
    """Compiles the model's kernels. Returns the reason if the machine cannot run the model."""
    try:
        device = choose_device(device_name)
    except ModelError as error:
        return str(error)
    if subject.quantize == "fp8" and not has_fp8(device):
        return "the device has no FP8"
    skeleton = build_skeleton(RandomWeights(subject.shape).config, torch.bfloat16)
    size = (
        quantized_bytes(skeleton, subject.quantize, torch.bfloat16)
        if subject.quantize
        else 2 * skeleton.num_parameters()
    )
    if device.type == "cuda" and size > 0.8 * torch.cuda.mem_get_info(device)[1]:
        return "it does not fit"
    _load(subject, device, WARM_UP_LAYERS)
    gc.collect()
    torch.cuda.empty_cache()
    return None


def measure(subject: Subject, device_name: str, batches: list[int], with_kernels: bool) -> list[StepTime]:
    engine = _load(subject, choose_device(device_name))
    times = [time_decoding(engine, batch, with_kernels) for batch in batches]
    return [*times, time_prompt(engine, PROMPT_TOKENS, with_kernels)]


def _load(subject: Subject, device: torch.device, most_layers: int | None = None) -> Engine:
    options = EngineOptions(quantize=subject.quantize, speculate="off", kv_cache_tokens=4096 if most_layers else 49152)
    return build_engine(RandomWeights(subject.shape, most_layers), device, options)


def time_decoding(engine: Engine, sequences: int, with_kernels: bool = False) -> StepTime:
    for _ in range(sequences):
        _add(engine, CONTEXT, 200)
    while len(step(engine)) < sequences:
        pass
    found = _time(engine, lambda: None, with_kernels)
    _empty(engine)
    return found


def time_prompt(engine: Engine, tokens: int, with_kernels: bool = False) -> StepTime:
    """A step that computes a whole prompt."""

    def start_afresh() -> None:
        _empty(engine)
        _add(engine, tokens, 1)

    found = _time(engine, start_afresh, with_kernels)
    _empty(engine)
    return found


def _time(engine: Engine, prepare: Callable[[], Any], with_kernels: bool) -> StepTime:
    """The GPU is first given other work, so that neither it nor the host ever waits for the other during the step."""
    on_gpu, devices, kernels = engine.model.device.type == "cuda", [], []
    hosts: list[float] = []
    for _ in range(REPEATS):
        prepare()
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda._sleep(int(3e6 * max(hosts[-1:], default=10)))  # cycles, for 1.5 times the host's last time
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record()
        started = time.perf_counter()
        step(engine)
        hosts.append(1000 * (time.perf_counter() - started))
        if on_gpu:
            after.record()
            after.synchronize()
        devices.append(before.elapsed_time(after) if on_gpu else hosts[-1])
    if with_kernels and on_gpu:
        prepare()
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            step(engine)
            torch.cuda.synchronize()
        events = sorted(recorded.key_averages(), key=lambda each: -each.self_device_time_total)[:LISTED_KERNELS]
        kernels = [(f"{each.key[:60]} x{each.count}", each.self_device_time_total / 1000) for each in events]
    return StepTime(median(devices), median(hosts), kernels)


def _add(engine: Engine, prompt_tokens: int, output_tokens: int) -> None:
    prompt = random.choices(range(engine.card.vocabulary_size), k=prompt_tokens)
    params = SamplingParams(output_tokens, temperature=0, ignore_eos=True)
    if failure := engine.add(EngineRequest(str(next(_KEYS)), [prompt], params)):
        raise RuntimeError(failure.message)


def _empty(engine: Engine) -> None:
    for key in list(engine.scheduler.requests):
        engine.abort(key)
    step(engine)
