"""Reads stored weights in the form that a device's kernels pack, and records where in a model each has gone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inference.interface.errors import ModelError
from inference.kernels.interface import Kernels
from inference.kernels.quantized import Matrix, Parts, as_float32, join_rows, quantize, quantize_to_fp8, row_chunks
from inference.weights.checks import require_finite
from inference.weights.source import Tensors

BITS = {"int8": 8, "int4": 4, "fp8": 8}


class StoredMatrix(NamedTuple):
    name: str
    method: str | None  # a key of BITS, if it is quantized as it is read
    is_transposed: bool
    forms: list[tuple[Any, ...]]  # as `forms_of` gives them


class PackedLayer(NamedTuple):
    layer: Any  # a Linear or a GroupedLinear
    matrices: list[StoredMatrix]  # in the order of their outputs
    biases: Sequence[Tensor] = ()  # theirs. Each is among `Filled.tensors`
    experts: int = 0  # 0 for a Linear
    is_table: bool = False


@dataclass
class Filled:
    """All that a model has of its stored weights, so that others can be written over them."""

    names: set[str]  # of the stored tensors
    tensors: list[tuple[str, Tensor]] = field(default_factory=list)  # those that are not packed, by their stored names
    layers: list[PackedLayer] = field(default_factory=list)
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each with the one of `tensors` that it follows


def forms_of(parts: Parts, method: str | None) -> list[tuple[Any, ...]]:
    """The shape of each part, and the type in which it was stored."""
    return [(part.shape, None if method else getattr(part, "kind", None)) for part in parts]


def stored_parts(stored: Tensor | Parts, is_transposed: bool) -> Parts:
    return ((stored.mT if is_transposed else stored).flatten(0, -2),) if isinstance(stored, Tensor) else stored


class WeightReader:
    def __init__(self, tensors: Tensors, kernels: Kernels, is_checked: bool = False) -> None:
        """`is_checked` says that the values are already known to be finite."""
        self._tensors, self._kernels, self._is_checked = tensors, kernels, is_checked

    def plain(self, name: str, dtype: torch.dtype) -> Tensor:
        stored = self._tensors[name].read(self._kernels.device)
        value = (stored if isinstance(stored, Tensor) else torch.cat(list(map(_dequantized, stored)))).to(dtype)
        self._require_finite(name, value)
        return value.contiguous()

    def parts(self, name: str, method: str | None, is_transposed: bool) -> Parts:
        stored = stored_parts(self._tensors[name].read(self._kernels.device), is_transposed)
        return tuple(self._prepared(name, part, method) for part in stored)

    def _prepared(self, name: str, matrix: Matrix, method: str | None) -> Matrix:
        if not isinstance(matrix, Tensor):
            for tensor in matrix.tensors.values():
                self._require_finite(name, tensor)
            return matrix
        matrix = matrix if method else matrix.to(self._kernels.dtype).contiguous()
        self._require_finite(name, matrix)
        if not method:
            return matrix
        chunks = (matrix[rows] for rows in row_chunks(matrix.shape, matrix.device))
        rounded = map(quantize_to_fp8, chunks) if method == "fp8" else (quantize(c, BITS[method]) for c in chunks)
        quantized = join_rows(rounded, len(matrix))
        if not quantized.scales.isfinite().all():
            raise ModelError(f"{name} has values that are too large to quantize; leave out --quantize")
        return quantized

    def _require_finite(self, name: str, tensor: Tensor) -> None:
        if tensor.is_floating_point() and not self._is_checked:
            require_finite(name, tensor)


def _dequantized(matrix: Matrix) -> Tensor:
    order = getattr(matrix, "order", None)
    return as_float32(matrix) if order is None else as_float32(matrix)[:, order[0].argsort()]
