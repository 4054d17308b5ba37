import numpy as np
from numpy import ndarray

from inference.kernels.cpu.simd import LANES, load, splat, store, total
from inference.kernels.cpu.target import inner


@inner
def normalize(row: ndarray, weight: ndarray, width: int, eps: float, out: ndarray) -> None:
    """The RMS norm of a row of `width` numbers. Past them, the row and the weight are padded with zeros."""
    squares = splat(0)
    for at in range(0, width, LANES):
        squares += load(row, at) * load(row, at)
    scale = splat(1 / np.sqrt(total(squares) / width + eps))
    for at in range(0, width, LANES):
        store(out, at, load(row, at) * scale * load(weight, at))
