"""LoRA adapters for the GPU's runner. Steps that have any replay other graphs of the same compiled layers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.adapters import LowRank, Segment, band_rows
from inference.kernels.cuda import adapters
from inference.kernels.cuda.inputs import Inputs
from inference.kernels.plain import adapters as plain
from inference.kernels.transfers import upload
from inference.layers import ops
from inference.layers.model import Model
from inference.runners import checks
from inference.runners.graphs import StepGraphs
from inference.scheduler.metadata import adapters_of
from inference.scheduler.plan import Plan
from inference.scheduler.sequence import Adapter

Forward = Callable[[Inputs], Tensor]


class _Packed(NamedTuple):
    table: ndarray
    weights: Tensor
    first: Segment  # for the check


class CudaAdapters:
    def __init__(self, model: Model, forward: Forward) -> None:
        self._sites, self._device, self._dtype = model.sites, model.kernels.device, model.kernels.dtype
        self.shapes, self._plain_forward = model.sites.shapes, forward
        self._steps: StepGraphs | None = None

    def allocate(self, tokens: int, capture: Callable[[Forward], StepGraphs]) -> None:
        """The runner has a new cache, for which `capture` makes graphs."""
        self._tokens, self._capture = tokens, capture
        if self._steps:
            self._steps = None
            self._build()

    def pack(self, pairs: Mapping[str, LowRank]) -> _Packed:
        segments = self._sites.place(pairs)
        return _Packed(*adapters.pack(segments, len(self._sites.runs), self._dtype), segments[0])

    @torch.inference_mode()
    def add(self, packed: _Packed) -> Adapter:
        table, weights = adapters.to_device(packed.table, packed.weights, self._device)
        if not self._steps:
            self._check(table, packed.first)
            self._build()
        return Adapter(table.data_ptr(), (table, weights))

    def graphs_for(self, plan: Plan) -> StepGraphs | None:
        """None if no token of the plan has an adapter."""
        if not (self._steps and (addresses := adapters_of(plan)).any()):
            return None
        upload(band_rows(addresses, adapters.BAND_ROWS), self._device, self._bands)
        return self._steps

    def _build(self) -> None:
        self._bands = torch.zeros(1 + self._tokens, 1 + adapters.BAND_ROWS, dtype=torch.int64, device=self._device)
        self._steps = self._capture(self._forward)

    def _forward(self, step: Inputs) -> Tensor:
        def adapt(handle: int, inputs: Tensor, out: Tensor) -> None:
            run, segments, widest = self._sites.at(handle, inputs, len(step.tokens))
            adapters.adapt(inputs, out, self._bands, segments, widest, self._dtype, run.row_scales)

        with ops.adapting(adapt):
            return self._plain_forward(step)

    def _check(self, table: Tensor, segment: Segment) -> None:
        (number, outputs, (down, up)), device = segment, self._device
        inputs = torch.randn(checks.CHECK_TOKENS, down.shape[1], generator=torch.Generator().manual_seed(0))
        expected, found = torch.zeros(len(inputs), outputs.stop), torch.zeros(len(inputs), outputs.stop, device=device)
        rounded = LowRank(down.to(self._dtype), up.to(self._dtype))
        plain.adapt(inputs, expected, torch.arange(len(inputs)), [segment._replace(pair=rounded)])
        bands = upload(band_rows(np.full(len(inputs), table.data_ptr()), adapters.BAND_ROWS), device)
        adapters.adapt(
            inputs.to(device, self._dtype), found, bands, range(number, number + 1), len(outputs), self._dtype
        )
        distance = (found.cpu() - expected).norm() / expected.norm().clamp(min=1e-12)
        checks.require_agreement("the product with an adapter", distance.item(), checks.PRODUCT_TOLERANCE)
