"""LoRA adapters in plain torch, with two products for each adapter of a step."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor

from inference.kernels.adapters import Segment


def adapt(inputs: Tensor, out: Tensor, rows: Tensor, segments: Iterable[Segment]) -> None:
    """Adds one adapter to these rows of a product's result. It computes in float32, as peft does."""
    x = inputs[rows].float()
    for _, outputs, (down, up) in segments:
        own = out[:, outputs.start : outputs.stop]
        own[rows] = (own[rows] + F.linear(F.linear(x, down.float()), up.float())).to(out.dtype)
