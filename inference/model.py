from typing import Protocol

import torch
from torch import Tensor

from inference.batch import Batch
from inference.cache import LayerCache, LayerShape
from inference.scheduler import Span


class Model(Protocol):
    description: str
    dtype: torch.dtype
    device: torch.device
    layer_shapes: list[LayerShape]

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        """Store the batch's keys and values, and return the logits of its sampled rows."""


class Runner:
    """Executes plans on a model and the KV cache that it owns."""

    def __init__(self, model: Model, cache_tokens: int) -> None:
        self.model = model
        self.cache = [LayerCache.allocate(s, cache_tokens, model.dtype, model.device) for s in model.layer_shapes]

    def run(self, plan: list[Span]) -> Tensor:
        """Returns float32 [spans that sample, vocabulary]."""
        return self.model.forward(Batch.pack(plan, self.model.device), self.cache).float()
