import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

STORAGE = {torch.float32: np.float32, torch.bfloat16: np.int16}
SLAB_BYTES = 2**27
LINE_BYTES = 64  # of the processor's caches


def zeros(shape: tuple[int, ...], dtype: Any, sparse: bool = False) -> ndarray:
    """Takes no memory until it is touched. It asks for huge pages, unless only scattered parts will be touched."""
    # The extra lines are there because a kernel reads whole vectors, also at the end of a row.
    pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize + 2 * LINE_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has transparent huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, math.prod(shape)).reshape(shape)


class Slabs:
    """Lays arrays end to end in large mappings, so that small ones get huge pages too, and are prefetched in turn."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size >= SLAB_BYTES // 8:
            return zeros(shape, dtype)
        if size > len(self._free):
            self._free = zeros((SLAB_BYTES,), np.uint8)
        taken, self._free = self._free[:size], self._free[round_up(size, LINE_BYTES) :]
        return taken.view(dtype).reshape(shape)


def as_tensor(array: ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.int16 else tensor


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
