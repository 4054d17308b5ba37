"""Copies to and from the device that do not make the host wait for the work that is queued there."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.scheduler.metadata import BatchMetadata


def upload(array: ndarray, device: torch.device, into: Tensor | None = None) -> Tensor:
    """With `into`, the result is the start of that tensor."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True) if into is None else into[: len(host)].copy_(host, non_blocking=True)


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._host, self._copied = tensor, None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> list[int]:
        """Waits for the copy, and not for what has been queued since."""
        if self._copied:
            self._copied.synchronize()
        return self._host.tolist()


@dataclass(frozen=True)
class Batch:
    """A layout on a torch device."""

    host: BatchMetadata
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sampled: Tensor
    query_tiles: Tensor
    blocks: Tensor
    decodes: int  # how many pieces at the start have one token
    memo: dict[Any, Any] = field(default_factory=dict)  # what attention works out once for all layers

    @classmethod
    def upload(
        cls, metadata: BatchMetadata, device: torch.device, drawn: Tensor | None, into: Tensor | None = None
    ) -> "Batch":
        """In one copy. Each part starts on 16 bytes, or Triton would compile its kernels for each alignment."""
        starts = np.cumsum([0, *(part.size + part.size % 2 for part in metadata)]).tolist()
        packed = np.zeros(starts.pop(), np.int64)
        for start, part in zip(starts, metadata, strict=True):
            packed[start : start + part.size] = part.ravel()
        whole = upload(packed, device, into)
        tokens, positions, slots, sampled, query_tiles, blocks = (
            whole[start : start + part.size].view(part.shape) for start, part in zip(starts, metadata, strict=True)
        )
        if drawn is not None and metadata.tokens.min() < 0:
            tokens.copy_(torch.where(tokens < 0, drawn[(-1 - tokens).clamp_(min=0)], tokens))
        decodes = int((metadata.query_tiles[:, 1] == 1).cumprod().sum())
        return cls(metadata, tokens, positions, slots, sampled, query_tiles, blocks, decodes)
