"""Copies between the host and the device that do not wait for the work that is queued on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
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


def pack(arrays: Sequence[ndarray]) -> ndarray:
    """Joins int64 arrays for one upload. Each starts at a multiple of 16 bytes, or Triton would compile again."""
    *starts, size = starts_of(arrays)
    packed = np.zeros(size, np.int64)
    for start, part in zip(starts, arrays, strict=True):
        packed[start : start + part.size] = part.ravel()
    return packed


def unpack(packed: Tensor, arrays: Sequence[ndarray]) -> list[Tensor]:
    """Views of the arrays that `pack` joined."""
    return [packed[at : at + part.size].view(part.shape) for at, part in zip(starts_of(arrays), arrays, strict=False)]


def starts_of(arrays: Sequence[ndarray]) -> Iterator[int]:
    return accumulate((part.size + part.size % 2 for part in arrays), initial=0)


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._host, self._copied = tensor, None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> ndarray:
        """Waits for this copy only, and not for work that was queued after it."""
        if self._copied:
            self._copied.synchronize()
        return self._host.numpy()


@dataclass(frozen=True)
class Batch:
    """A step's BatchMetadata, as tensors on a device."""

    host: BatchMetadata
    decodes: int  # how many query tiles at the start have a single token
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sampled: Tensor
    query_tiles: Tensor
    blocks: Tensor
    window_slots: Tensor
    window_blocks: Tensor
    rope_positions: Tensor
    state_spans: Tensor
    saves: Tensor
    image_marks: Tensor
    # The masks and slots that attention computes once for all layers.
    memo: dict[Any, Any] = field(default_factory=dict, init=False)

    @classmethod
    def upload(cls, metadata: BatchMetadata, device: torch.device, drawn: Tensor | None) -> "Batch":
        tokens, *others = unpack(upload(pack(metadata), device), metadata)
        if drawn is not None and metadata.tokens.min() < 0:
            tokens = fill_in(tokens, drawn)
        decodes = int((metadata.query_tiles[:, 1] == 1).cumprod().sum())
        return cls(metadata, decodes, tokens, *others)


def fill_in(tokens: Tensor, drawn: Tensor) -> Tensor:
    """Replaces the placeholders of BatchMetadata with the tokens that the previous step sampled."""
    # A row that could not be sampled has NO_TOKEN, and its request is about to fail.
    return torch.where(tokens < 0, drawn[(-1 - tokens).clamp_(min=0)], tokens).clamp_(min=0)
