"""LoRA adapters for the eager runner, in plain torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.kernels.adapters import LowRank, Segment
from inference.kernels.plain import adapters as plain
from inference.layers import ops
from inference.layers.model import Model
from inference.scheduler.metadata import adapters_of
from inference.scheduler.plan import Plan
from inference.scheduler.sequence import Adapter


class EagerAdapters:
    def __init__(self, model: Model) -> None:
        self._sites, self._device, self._dtype = model.sites, model.kernels.device, model.kernels.dtype
        self.shapes, self._is_used = model.sites.shapes, False

    def pack(self, pairs: Mapping[str, LowRank]) -> list[Segment]:
        return self._sites.place({path: _moved(pair, self._dtype) for path, pair in pairs.items()})

    def add(self, packed: list[Segment]) -> Adapter:
        segments = {each.number: each._replace(pair=_moved(each.pair, self._device)) for each in packed}
        self._is_used = True
        return Adapter(id(segments), segments)

    @contextmanager
    def applied(self, plan: Plan) -> Iterator[None]:
        """Within it, the model's linear layers add the adapters of the plan's tokens."""
        if not (self._is_used and (addresses := adapters_of(plan)).any()):
            yield
            return
        adapters = {span.sequence.adapter for span in plan if span.sequence.adapter.address}
        rows = {each: torch.from_numpy(np.flatnonzero(addresses == each.address)).to(self._device) for each in adapters}

        def adapt(handle: int, inputs: Tensor, out: Tensor) -> None:
            numbers = self._sites.at(handle, inputs, len(addresses)).segments
            for adapter, own in rows.items():
                if segments := [adapter.weights[number] for number in numbers if number in adapter.weights]:
                    plain.adapt(inputs, out, own, segments)

        with ops.adapting(adapt):
            yield


def _moved(pair: LowRank, to: Any) -> LowRank:
    return LowRank(pair.down.to(to), pair.up.to(to))
