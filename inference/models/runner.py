from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from inference.kernels.attention import LayerShape
from inference.scheduler.plan import Span


@dataclass(frozen=True)
class Sizes:
    max_length: int
    max_sequences: int
    step_tokens: int
    cache_tokens: int
    idle_tokens: int | None = None  # how much of the cache may hold prefixes that no sequence is using


class ModelRunner(Protocol):
    """Executes plans, on a KV cache that it owns."""

    description: str
    dtype: torch.dtype
    device: torch.device
    layer_shapes: list[LayerShape]

    def allocate(self, sizes: Sizes) -> None:
        """Allocates a new, empty KV cache, and any buffers that a step needs."""

    def run(self, plan: list[Span], drawn: Tensor | None = None) -> Tensor:
        """Returns float32 logits for the plan's sampled rows (see BatchMetadata). The next run may overwrite them.

        `drawn` holds the previous step's tokens on the device, if this plan was made before they reached the host.
        """
