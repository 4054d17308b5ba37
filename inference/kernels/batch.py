from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.kernels.transfers import upload
from inference.scheduler.metadata import BatchMetadata


@dataclass(frozen=True)
class Batch:
    """A layout on a torch device."""

    host: BatchMetadata
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sampled: Tensor
    pieces: Tensor
    blocks: Tensor
    singles: int  # how many pieces at the start have one token
    memo: dict[Any, Any] = field(default_factory=dict)  # what attention works out once for all layers

    @classmethod
    def upload(
        cls, layout: BatchMetadata, device: torch.device, drawn: Tensor | None, into: Tensor | None = None
    ) -> "Batch":
        """In one copy. Each part starts on 16 bytes, or Triton would compile its kernels for each alignment."""
        starts = np.cumsum([0, *(part.size + part.size % 2 for part in layout)]).tolist()
        packed = np.zeros(starts.pop(), np.int64)
        for start, part in zip(starts, layout, strict=True):
            packed[start : start + part.size] = part.ravel()
        whole = upload(packed, device, into)
        tokens, positions, slots, sampled, pieces, blocks = (
            whole[start : start + part.size].view(part.shape) for start, part in zip(starts, layout, strict=True)
        )
        if drawn is not None and layout.tokens.min() < 0:
            tokens.copy_(torch.where(tokens < 0, drawn[(-1 - tokens).clamp_(min=0)], tokens))
        singles = int((layout.pieces[:, 1] == 1).cumprod().sum())
        return cls(layout, tokens, positions, slots, sampled, pieces, blocks, singles)
