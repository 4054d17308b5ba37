from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from inference.kernels.attention import LayerShape
from inference.scheduler.scheduler import Span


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
        """Makes a new, empty cache."""

    def run(self, plan: list[Span], drawn: Tensor | None = None) -> Tensor:
        """Returns float32 [the layout's sampled rows, vocabulary], which the next run may overwrite.

        `drawn` has the tokens of the step before, if that has not landed yet.
        """
