"""Runs a whole step of a traced model as one compiled call."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inference.kernels.cpu import attention, recurrent
from inference.kernels.cpu.kernels import CpuKernels
from inference.kernels.cpu.memory import STORAGE, zeros
from inference.kernels.cpu.program import Op
from inference.kernels.cpu.thread_pool import shared_pool
from inference.kernels.interface import NO_WINDOW
from inference.layers.model import Model
from inference.runners.checks import require_agreement, require_finite_logits
from inference.runners.cpu.adapters import CpuAdapters
from inference.runners.cpu.constants import Derivations
from inference.runners.cpu.graph import UntraceableError
from inference.runners.cpu.lowering import Schedule
from inference.runners.cpu.translations import trace
from inference.runners.eager import EagerRunner
from inference.runners.runner import ModelRunner, Sizes
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.media import MARKS
from inference.scheduler.metadata import build_metadata
from inference.scheduler.plan import Plan

log = logging.getLogger(__name__)

# How far the logits may be from the modules', as a share of their standard deviation. Unrelated ones are 1.4 apart.
EXACT_TOLERANCE = 0.01
ROUNDED_TOLERANCE = 0.2  # if the inputs of products are rounded, to bfloat16 or to 8 bits
NO_ROWS = np.empty((0, 0), np.float32)


def choose_runner(model: Model, kernels: CpuKernels) -> ModelRunner:
    try:
        return CpuRunner(model, kernels)
    except UntraceableError as error:
        log.info("The model's modules run one by one, because the fused path lacks %s", error)
    runner = EagerRunner(model)
    runner.description = kernels.description.replace("fused path", "general path")
    return runner


class CpuRunner:
    device = torch.device("cpu")

    def __init__(self, model: Model, kernels: CpuKernels) -> None:
        self.model, self.cache_specs, self._kernels = model, model.cache_specs, kernels
        self.dtype, self.description, self._pool = kernels.dtype, kernels.description, shared_pool()
        self.state_specs = model.state_specs
        self.adapters = CpuAdapters(model)
        self._trace()

    def refresh(self) -> None:
        if not self._derivations.replay():
            self._trace()
        self._lower()

    def _trace(self) -> None:
        self._derivations = Derivations(tensor for _, tensor in self.model.filled.tensors)
        self._schedule = Schedule(*trace(self.model, self._derivations))

    def count_step_bytes(self) -> int:
        """The size of the matrices that a step of one token reads."""
        return self._schedule.count_weight_bytes()

    @torch.inference_mode()
    def check(self, plans: list[Plan], sizes: Sizes) -> None:
        is_exact = self.dtype == torch.float32 and not self._kernels.is_quantized
        reference, tolerance = EagerRunner(self.model), EXACT_TOLERANCE if is_exact else ROUNDED_TOLERANCE
        reference.allocate(sizes)
        self.allocate(sizes)
        for plan in plans:
            found = self.run(plan)
            with _SameChoices(iter(self._lowered.choices), build_metadata(plan, None).sampled, tolerance):
                expected = reference.run(plan)
            require_finite_logits(expected, self.dtype)
            found, expected = (each.masked_fill(expected == -torch.inf, 0) for each in (found, expected))
            distances = (found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-6)
            require_agreement("a row of the logits", distances.max().item(), tolerance)

    def allocate(self, sizes: Sizes) -> None:
        specs, stored, threads = self.model.attention, STORAGE[self.dtype], self._pool.threads
        blocks = [
            (sizes.window_tokens if each.window else sizes.cache_tokens) // BLOCK_SIZE for each in self.cache_specs
        ]
        shapes = [
            (each.heads, count, attention.count_block_elements(each))
            for each, count in zip(self.cache_specs, blocks, strict=True)
        ]
        ends = np.cumsum(np.prod(shapes, axis=1))
        self.cache = zeros((int(ends[-1]),), stored, sparse=True)
        own = (part.reshape(shape) for part, shape in zip(np.split(self.cache, ends[:-1]), shapes, strict=True))
        caches: list[ndarray] = []
        for spec in specs:
            caches.append(next(own) if spec.shares is None else caches[spec.shares])
        scratches = {
            shape: attention.allocate_scratch(threads, sizes.step_tokens, *shape, stored, self._kernels.input_dtype)
            for shape in {(spec.heads, spec.cache) for spec in specs}
        }

        def attention_ops(layer: int, inputs: list[ndarray], out: ndarray) -> list[Op]:
            spec, cache = specs[layer], caches[layer]
            shape, scratch, (queries, keys, values, *_) = (
                spec.cache,
                scratches[spec.heads, spec.cache],
                inputs + [NO_ROWS] * 2,
            )
            has_window, sinks = int(bool(shape.window)), NO_ROWS.ravel() if spec.sinks is None else spec.sinks.numpy()
            store = attention.Store(queries, keys, values, shape.key_size, shape.value_size, has_window, cache, scratch)
            scores = shape.window or NO_WINDOW, float(spec.scale), float(spec.softcap or 0), sinks
            attend = attention.Attend(has_window, int(spec.looks_ahead), *scores, cache, out, scratch)
            return [Op(attention.store_heads, store), Op(attention.attend, attend)]

        self.states = states = zeros((sizes.state_slots, sum(spec.elements for spec in self.state_specs)), np.float32)

        def state_op(detail: tuple[Any, ...], inputs: list[ndarray], out: ndarray) -> Op:
            kind, *settings = detail
            function = recurrent.scan if kind is recurrent.Scan else recurrent.convolve
            return Op(function, kind(states, *settings, *inputs, out))

        self._tokens, self._cache_ops = sizes.step_tokens, (attention_ops, state_op)
        self._lower()

    def _lower(self) -> None:
        lower = partial(self._schedule.lower, self._pool.threads, self._tokens, *self._cache_ops)
        self._lowered = lower()
        self.adapters.allocate(self._tokens, lower)

    def run(self, plan: Plan, drawn: Tensor | None = None) -> Tensor:
        batch, logits = build_metadata(plan, BLOCK_SIZE, bool(self.state_specs)), self._lowered.logits
        tokens, sampled = batch.tokens, len(batch.sampled)
        if max(len(tokens), sampled) > len(logits) or tokens.min() < 0 or tokens.max() >= self.model.config.vocab_size:
            raise ValueError("the step has too many tokens, or one outside the vocabulary")  # kernels check no index
        for saved, own in plan.restores:
            self.states[own] = self.states[saved]
        lowered = self.adapters.program_for(plan, batch.sampled) or self._lowered
        if images := self.model.images:
            marks, embeddings = lowered.given["marks"], lowered.given["images"]
            batch = images.add_to(batch, plan, torch.from_numpy(embeddings))
            marks[: len(tokens), :MARKS] = batch.image_marks if len(batch.image_marks) else 0
        lowered.program.run(self._pool, len(tokens), sampled, batch)
        return torch.from_numpy(lowered.logits[:sampled])


class _SameChoices(TorchFunctionMode):
    """Makes the model's routers choose the experts that the program chose, wherever their scores are nearly as good.

    Rounding can tip a near tie either way, and another expert would change the logits by more than any tolerance.
    """

    def __init__(self, choices: Iterator[tuple[ndarray, bool]], sampled: ndarray, tolerance: float) -> None:
        super().__init__()
        self._choices, self._sampled, self._tolerance = choices, torch.from_numpy(sampled), tolerance

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        (rows, is_sampled), scores, (best, indexes) = next(self._choices), args[0], result
        if scores.shape[:-1] != indexes.shape[:-1]:
            return result
        theirs = indexes.clone(memory_format=torch.contiguous_format).view(-1, rows.shape[1])
        tokens = self._sampled if is_sampled else torch.arange(len(theirs))
        theirs[tokens] = torch.from_numpy(rows[: len(tokens)]).long()
        theirs = theirs.view(indexes.shape)
        loss = (best.sort().values - scores.gather(-1, theirs).sort().values).amax(dim=-1, keepdim=True)
        spread = best.amax(dim=-1, keepdim=True) - scores.nan_to_num(neginf=torch.inf).amin(dim=-1, keepdim=True)
        chosen = torch.where(loss <= self._tolerance * spread, theirs, indexes)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))
