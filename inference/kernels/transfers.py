"""Copies between the host and the device that do not wait for the work that is queued on the device."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.scheduler.metadata import BatchMetadata


def upload(array: ndarray, device: torch.device, into: Tensor | None = None) -> Tensor:
    """If `into` is given, copies to the start of that tensor and returns that part of it."""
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
        """Waits for this copy only, and not for work that was queued after it."""
        if self._copied:
            self._copied.synchronize()
        return self._host.tolist()


@dataclass(frozen=True)
class Batch:
    """A step's BatchMetadata, as tensors on a device."""

    host: BatchMetadata
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sampled: Tensor
    query_tiles: Tensor
    blocks: Tensor
    decodes: int  # how many query tiles at the start have a single token
    memo: dict[Any, Any] = field(default_factory=dict)  # masks and slots that attention computes once for all layers

    @classmethod
    def upload(
        cls, metadata: BatchMetadata, device: torch.device, drawn: Tensor | None, into: Tensor | None = None
    ) -> "Batch":
        """Makes one copy, with each array aligned to 16 bytes because Triton recompiles for each new alignment."""
        starts = np.cumsum([0, *(part.size + part.size % 2 for part in metadata)]).tolist()
        packed = np.zeros(starts.pop(), np.int64)
        for start, part in zip(starts, metadata, strict=True):
            packed[start : start + part.size] = part.ravel()
        whole = upload(packed, device, into)
        tokens, positions, slots, sampled, query_tiles, blocks = (
            whole[start : start + part.size].view(part.shape) for start, part in zip(starts, metadata, strict=True)
        )
        if drawn is not None and metadata.tokens.min() < 0:  # fill in the tokens that the previous step sampled
            tokens.copy_(torch.where(tokens < 0, drawn[(-1 - tokens).clamp_(min=0)], tokens))
            tokens.clamp_(min=0)  # a row that could not be sampled has NO_TOKEN, and its request is about to fail
        decodes = int((metadata.query_tiles[:, 1] == 1).cumprod().sum())
        return cls(metadata, tokens, positions, slots, sampled, query_tiles, blocks, decodes)
