"""The real engine, scheduler and sampler, on a stand-in for an H100 that runs a model of a billion parameters.

The engine takes the stand-in for a CUDA device, so it runs a GPU's code and plans ahead. The stand-in computes no
logits. It notes when a card would have finished the queued steps, and whoever waits for a result sleeps until then.

`probes/sitecustomize.py` runs this file by its path, inside the engine of the checkout that is being measured.
"""

import os
import random
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.fake.engine import load_fake
from inference.interface.backend import Loaded
from inference.interface.options import EngineOptions
from inference.kernels.penalties import Penalties
from inference.kernels.transfers import pack, upload
from inference.local.engine import Engine
from inference.scheduler.metadata import build_metadata
from inference.scheduler.plan import Plan

STEP_SECONDS, TOKEN_SECONDS = 1.2e-3, 3.1e-6  # together, 2 ms for a step of 256 sequences
LAUNCH_NANOSECONDS = 10_000  # this much of a torch call counts as the host's time, and the rest as the card's
STEP_TOKENS = 4096  # as on a GPU
NARROW = 64  # an operation on whole rows of logits is computed on this many columns
FULL_STEPS, HOST_NANOSECONDS = 0, 1  # the counters, of the steps that decode `--max-sequences` sequences
CUDA = torch.device("cuda", 0)


def load(options: EngineOptions, counters: memoryview) -> Loaded:
    loaded = load_fake(Path(os.environ["TOKENIZER_FOLDER"]), replace(options, step_tokens=STEP_TOKENS))
    fake: Any = loaded.engine  # it has built the scheduler, the tokenizer and the card
    words = [token for token in range(20_000) if re.fullmatch(" [a-z]{3,}", fake.tokenizer.decode([token]))]
    device = Device(fake.card.vocabulary_size)
    device.__enter__()  # for the life of this thread, which goes on to run the model loop
    vars(torch.cuda).update(Event=lambda **options: Event(device), synchronize=lambda *_: device.synchronize())
    runner: Any = Runner(device, words, fake.scheduler.max_sequences, counters)
    engine = Engine(runner, fake.scheduler, fake.tokenizer, fake.card, options.speculates)
    engine.weights = fake.weights
    return replace(loaded, engine=engine, device=str(CUDA), details="a stand-in for an H100")


class Device(TorchFunctionMode):
    """Makes CPU tensors pass for a CUDA device's, and keeps count of the time that their arithmetic takes.

    Memory that NumPy shares, which torch marks as not resizable, is the host's. All other tensors are the device's.
    """

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.busy_until = 0.0
        self.arithmetic_nanoseconds = 0

    def enqueue(self, seconds: float) -> None:
        self.busy_until = max(self.busy_until, time.perf_counter()) + seconds

    def synchronize(self) -> None:
        _sleep_until(self.busy_until)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options = function.__name__, options or {}
        if name == "__get__":
            value = function(*arguments)
            as_cuda = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return value if _is_on_host(arguments[0]) else as_cuda.get(function.__self__.__name__, value)
        if name in ("tolist", "item", "cpu", "numpy", "__bool__", "__int__"):
            if not _is_on_host(arguments[0]):
                self.synchronize()
            return _on_host(arguments[0].clone()) if name == "cpu" else function(*arguments, **options)
        if name == "pin_memory":
            return _on_host(arguments[0].clone())
        if name == "to" and CUDA in (*arguments[1:2], options.get("device")):
            return arguments[0].clone()
        is_pinned = options.pop("pin_memory", False)
        if "device" in options:
            options["device"] = "cpu"
        started = time.thread_time_ns()
        result = self._compute(function, arguments, options)
        self.arithmetic_nanoseconds += max(0, time.thread_time_ns() - started - LAUNCH_NANOSECONDS)
        return _on_host(result) if is_pinned else result

    def _compute(self, function: Any, arguments: Any, options: Any) -> Any:
        """Each row of logits is one number, repeated with a stride of 0. Writing to them changes nothing."""
        name = function.__name__
        if not arguments or not self._is_logits(arguments[0]) or name in ("__getitem__", "gather", "size"):
            return function(*arguments, **options)
        if name == "__setitem__" or re.fullmatch("[a-z_]+[a-z]_", name):
            return arguments[0]
        result = function(*(each[:, :NARROW] if self._is_logits(each) else each for each in arguments), **options)
        is_row_wise = isinstance(result, Tensor) and result.shape[1:] == (NARROW,)
        return result[:, :1].expand(-1, self.vocabulary) if is_row_wise else result

    def _is_logits(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[1:] == (self.vocabulary,)


class Event:
    """Stands in for `torch.cuda.Event`."""

    def __init__(self, device: Device) -> None:
        self._device, self._at = device, 0.0

    def record(self) -> None:
        self._at = self._device.busy_until

    def synchronize(self) -> None:
        _sleep_until(self._at)


class Runner:
    """Prepares and uploads a step's input as a GPU's runner does. Its tokens are random words."""

    device, dtype = CUDA, torch.bfloat16

    def __init__(self, device: Device, words: list[int], full_step: int, counters: memoryview) -> None:
        self._device, self._full_step, self._counters = device, full_step, counters
        self._words = torch.tensor(random.choices(words, k=2**16), device=CUDA)
        self._full_step_began: int | None = None
        self.sampling_kernels = self.draw, self.penalize

    def run(self, plan: Plan, drawn: Tensor | None = None) -> Tensor:
        metadata = build_metadata(plan, None)
        upload(pack(metadata), CUDA)
        self._time_step(is_full=len(metadata.tokens) == len(metadata.sampled) == self._full_step)
        self._device.enqueue(STEP_SECONDS + TOKEN_SECONDS * len(metadata.tokens))
        return torch.zeros(len(metadata.sampled), 1, device=CUDA).expand(-1, self._device.vocabulary)

    def draw(self, logits: Tensor, settings: ndarray, keys: ndarray) -> Tensor:
        upload(np.concatenate((settings.view(np.int32), keys[:, None].view(np.int32)), axis=1), CUDA)
        start = random.randrange(len(self._words) // 2)
        return self._words[start : start + len(settings)].clone()

    def penalize(self, logits: Tensor, penalties: Penalties, drawn: Tensor | None) -> None:
        upload(np.concatenate((penalties.rows, penalties.factors.view(np.int64)), axis=1), CUDA)

    def _time_step(self, is_full: bool) -> None:
        """A step's host time is all of this thread's CPU time until the next step, less the card's arithmetic."""
        now = time.thread_time_ns() - self._device.arithmetic_nanoseconds
        if is_full and self._full_step_began is not None:
            self._counters[FULL_STEPS] += 1
            self._counters[HOST_NANOSECONDS] += now - self._full_step_began
        self._full_step_began = now if is_full else None


def _is_on_host(tensor: Tensor) -> bool:
    return not tensor.untyped_storage().resizable()


def _on_host(tensor: Tensor) -> Tensor:
    tensor.numpy()
    return tensor


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.perf_counter()) > 0:
        time.sleep(seconds)
