"""Runs a model on a GPU: its layers are compiled, attention is a Triton kernel, and a step is one CUDA graph."""

import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inference.kernels.cuda import draws, penalties
from inference.kernels.cuda.attention import Attention
from inference.kernels.cuda.inputs import Inputs
from inference.kernels.cuda.kernels import CudaKernels
from inference.kernels.cuda.recurrent import CudaRecurrence
from inference.kernels.plain.attention import allocate_caches
from inference.kernels.plain.recurrent import States
from inference.layers import ops
from inference.layers.model import Model
from inference.runners import checks
from inference.runners.compiling import TRACED_TOKENS, compile_layers, decoder_layers, hooked
from inference.runners.cuda_adapters import CudaAdapters, Forward
from inference.runners.eager import EagerRunner
from inference.runners.graphs import StepGraphs
from inference.runners.runner import Sizes
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.metadata import build_metadata
from inference.scheduler.plan import Plan

# How far a layer's output may be from that of its own modules, as a share of what the layer adds to its input.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.2, torch.bfloat16: 0.2}
ROUNDING_SHARE = 0.05  # of the output counts as added too, since a small change is mostly lost in its rounding


class CudaRunner:
    sampling_kernels = draws.draw, penalties.penalize, draws.score

    @torch.inference_mode()
    def __init__(self, model: Model) -> None:
        kernels = model.kernels
        assert isinstance(kernels, CudaKernels)
        self.model, self._kernels, self.cache_specs = model, kernels, model.cache_specs
        self.dtype, self.device, self.state_specs = kernels.dtype, kernels.device, model.state_specs
        self._attention = [Attention(spec, self.dtype, kernels.card) for spec in model.attention]
        self._tilings = list(dict.fromkeys(each.tiling for each in self._attention))
        self._schedule_numbers = [self._tilings.index(each.tiling) for each in self._attention]
        self._layers, self.adapters = decoder_layers(model), CudaAdapters(model, self._forward)
        self._allocate(Sizes(1, 1, TRACED_TOKENS, 0, 0))
        self._can_capture = not self._waits_for_the_device()
        self.description = kernels.description + ("" if self._can_capture else ", without graphs")
        if self._can_capture:
            compile_layers(self._layers, self._steps.run_blank)

    @torch.inference_mode()
    def check(self, plans: list[Plan], sizes: Sizes) -> None:
        """Gives each layer the same input both ways, since over many layers rounding alone can change the logits."""
        recorded: list[tuple[Tensor, Tensor]] = []  # each layer's input and output, step after step
        distances: list[Tensor] = []

        def record(layer: Any, arguments: Any, options: Any, output: Any) -> None:
            recorded.append((arguments[0], _states(output)))

        def replace_input(layer: Any, arguments: Any, options: Any) -> Any:
            states, own = arguments[0].clone(), recorded[len(distances)][0]
            states[:, : own.shape[1]] = own
            return (states, *arguments[1:]), options

        def compare(layer: Any, arguments: Any, options: Any, output: Any) -> None:
            before, expected = (each[0].float() for each in recorded[len(distances)])
            size = (expected - before).norm(dim=1) + ROUNDING_SHARE * expected.norm(dim=1)
            distances.append((_states(output)[0, : len(expected)] - expected).norm(dim=1) / size.clamp(min=1e-12))

        with torch.compiler.set_stance("force_eager"), hooked(self._layers, after=record):
            checks.logits_of(EagerRunner(self.model), plans, sizes)
        self._allocate(sizes)
        with hooked(self._layers, replace_input, compare):
            for plan in plans:
                self.run(plan)
        # A near tie may send a token to other experts, so the medians count: of each layer, and of each step.
        count = len(self._layers)
        steps = [torch.stack(distances[at : at + count]) for at in range(0, len(distances), count or 1)]
        for index, distance in enumerate(torch.cat(steps, dim=1).quantile(0.5, dim=1).tolist() if steps else ()):
            checks.require_agreement(f"the compiled layer {index}", distance, TOLERANCE[self.dtype])
        for step in steps:
            checks.require_agreement(f"a step of {step.shape[1]} tokens", step.median().item(), TOLERANCE[self.dtype])

    @torch.inference_mode()
    def allocate(self, sizes: Sizes) -> None:
        self._allocate(sizes)
        if self._can_capture:
            self._steps.capture()
        self.adapters.allocate(sizes.step_tokens, partial(self._more_graphs, sizes))
        if self.device.type == "cuda":  # these are in no graph, and compiling them later would stop every stream
            hidden = self._steps.run_blank(max(TRACED_TOKENS, sizes.step_tokens))
            for count in range(sizes.max_sequences.bit_length() + 1):
                self.model.logits(hidden[: 2**count])

    @torch.inference_mode()
    def run(self, plan: Plan, drawn: Tensor | None = None) -> Tensor:
        self.states.restore(plan.restores)
        step = build_metadata(plan, None, bool(self.state_specs))
        if self.model.images:
            step = self.model.images.add_to(step, plan, self._embeddings)
        return self.model.logits((self.adapters.graphs_for(plan) or self._steps).run(step, drawn))

    def refresh(self) -> None:
        """Its compiled layers and its graphs read the weights where they are."""

    def _more_graphs(self, sizes: Sizes, forward: Forward) -> StepGraphs:
        steps = self._step_graphs(sizes, forward)
        if self._can_capture:
            steps.capture()
        if self.device.type == "cuda":  # a step that is too large for any graph has kernels of its own
            steps.run_blank(max(TRACED_TOKENS, sizes.step_tokens))
        return steps

    def _allocate(self, sizes: Sizes) -> None:
        slots = sizes.cache_tokens + BLOCK_SIZE, sizes.window_tokens + BLOCK_SIZE  # padding writes to the last block
        self.cache = allocate_caches(self.model.attention, *slots, self.dtype, self.device)
        self.states = States(self.state_specs, sizes.state_slots, self.device)
        if images := self.model.images:  # Every graph reads this one buffer, which has a row for each token.
            rows = max(TRACED_TOKENS, sizes.step_tokens, sizes.max_sequences)
            self._embeddings = torch.zeros(rows, images.width, dtype=self._kernels.activations, device=self.device)
        self._steps = self._step_graphs(sizes, self._forward)

    def _step_graphs(self, sizes: Sizes, forward: Forward) -> StepGraphs:
        return StepGraphs(forward, self._tilings, sizes, self.device, bool(self.state_specs), bool(self.model.images))

    def _forward(self, inputs: Inputs) -> Tensor:
        """CUDA graphs replay this, so it may depend on the sizes of the inputs, but not on their values."""
        layers = zip(self._attention, self.cache, self._schedule_numbers, strict=True)

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            attention, cache, number = next(layers)
            return attention(queries, keys, values, cache, inputs, inputs.schedules[number])

        self._kernels.router.length = inputs.length
        images, tokens = self.model.images, len(inputs.tokens)
        try:
            with (
                ops.recurring(CudaRecurrence(self.states, inputs)),
                images.given(inputs.image_marks, self._embeddings[:tokens]) if images else nullcontext(),
            ):
                return self.model.hidden_states(inputs.tokens, inputs.rope_positions, attend)[inputs.sampled]
        finally:
            self._kernels.router.length = None

    def _waits_for_the_device(self) -> bool:
        """Whether the model's own code reads a tensor's values on the host, which no graph can hold."""
        if self.device.type != "cuda":
            return False
        self._steps.run_blank(TRACED_TOKENS)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._steps.run_blank(TRACED_TOKENS)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return any("called a synchronizing CUDA operation" in str(each.message) for each in caught)


def _states(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
