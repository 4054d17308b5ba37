import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

STORAGE = {torch.float32: np.float32, torch.bfloat16: np.int16}


def zeros(shape: tuple[int, ...], dtype: Any, sparse: bool = False) -> ndarray:
    """Takes no memory until it is touched. It asks for huge pages, unless only scattered parts will be touched."""
    pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has transparent huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def as_tensor(array: ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.int16 else tensor


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
