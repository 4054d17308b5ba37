"""Chooses the kernel for each matrix on a GPU.

- 16 or 32 bits: cuBLAS, and a Triton kernel for experts.
- FP8 with a scale for each row or tensor, on Ada or later: cuBLAS in FP8, with each token's activations rounded to FP8
  under a scale of their own. Experts go to Humming.
- Other FP8, MXFP4, and 4-bit or 8-bit integers in groups of 32, 64, 128 or a row: Humming, which is the extra `cuda`.
- Other types, small matrices, a head that is also the embeddings, and all of Humming's share without it or in float32:
  `planes`. Beyond 64 tokens, a linear layer is dequantized for the moment, which is slower than 16-bit weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from inference.kernels.cuda.card import Card
from inference.kernels.cuda.dense import DenseExperts, DenseProduct, Fp8Product
from inference.kernels.cuda.planes import PlaneExperts, PlaneProduct
from inference.kernels.cuda.routing import Router
from inference.kernels.interface import GroupedProduct, Product
from inference.kernels.quantized import Matrix, Parts, QuantizedMatrix

SMALL_MATRIX = 2**20  # weights. Compiling Humming's kernels takes seconds for each shape, and gains these nothing


class CudaKernels:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.activations = device, dtype, dtype
        self.card = Card.of(device)
        self.router = Router()
        self._has_humming = device.type == "cuda" and dtype.itemsize == 2 and bool(find_spec("humming"))
        self._names = {"Triton"}

    @property
    def description(self) -> str:
        return f"fused path, {' and '.join(sorted(self._names))} kernels"

    def pack(self, parts: Parts, bias: Tensor | None, is_table: bool = False) -> Product:
        runs = list(_join_alike(parts, bias, 1))
        products = [self._pack(matrix, own_bias, is_table, is_whole=len(runs) == 1) for matrix, own_bias in runs]
        return products[0] if len(products) == 1 else Joined(products)

    def pack_experts(self, parts: Parts, bias: Tensor | None, experts: int) -> GroupedProduct:
        products = [self._pack_experts(*run, experts) for run in _join_alike(parts, bias, experts)]
        return products[0] if len(products) == 1 else Joined(products)

    def _pack(self, matrix: Matrix, bias: Tensor | None, is_table: bool, is_whole: bool) -> Product:
        if isinstance(matrix, Tensor):
            return DenseProduct(matrix, bias)
        is_scaled_by_row = matrix.levels == "fp8" and matrix.scales.shape[1] == 1
        is_aligned = not any(size % 16 for size in matrix.shape)
        if is_scaled_by_row and is_aligned and is_whole and self.card.has_fp8 and not is_table:
            return Fp8Product(matrix)
        if not is_table and (config := self._humming_config(matrix)):
            from inference.kernels.cuda.humming import HummingProduct

            return HummingProduct(matrix, config, bias, self.dtype)
        return PlaneProduct(matrix, bias, self.dtype, self.card)

    def _pack_experts(self, matrix: Matrix, bias: Tensor | None, experts: int) -> GroupedProduct:
        if isinstance(matrix, Tensor):
            return DenseExperts(matrix, bias, experts, self.router, self.card)
        if config := self._humming_config(matrix, experts):
            from inference.kernels.cuda.humming import HummingExperts

            return HummingExperts(matrix, config, bias, self.dtype, experts, self.router)
        return PlaneExperts(matrix, bias, self.dtype, self.card, experts, self.router)

    def _humming_config(self, matrix: QuantizedMatrix, experts: int = 1) -> dict[str, Any] | None:
        if not self._has_humming or matrix.codes.numel() < SMALL_MATRIX:
            return None
        from inference.kernels.cuda.humming import weight_config  # it is an extra, and takes a while to import

        if config := weight_config(matrix, experts):
            self._names.add("Humming")
        return config


class Joined:
    """Products whose outputs follow one another."""

    def __init__(self, products: list[Any]) -> None:
        self._products = products

    def multiply(self, *arguments: Any) -> Tensor:
        return torch.cat([product.multiply(*arguments) for product in self._products], dim=-1)

    def look_up(self, rows: Tensor) -> Tensor:
        raise TypeError("embeddings have a single type")


def _join_alike(parts: Parts, bias: Tensor | None, experts: int) -> Iterator[tuple[Matrix, Tensor | None]]:
    """Makes one matrix of the neighbours that have one type, so that they share a launch."""

    def join(tensors: list[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0].contiguous()
        return torch.cat([each.unflatten(0, (experts, -1)) for each in tensors], dim=1).flatten(0, 1)

    start = 0
    for kind, alike in groupby(parts, lambda part: getattr(part, "kind", None)):
        own: list[Any] = list(alike)
        if kind:
            names = own[0].tensors.keys() & {"codes", "scales", "minimums"}
            joined = {name: join([part.tensors[name] for part in own]) for name in names}
            matrix = replace(own[0], super_scales=None, super_minimums=None, **joined)
        else:
            matrix = join(own)
        end = start + matrix.shape[0] // experts
        yield matrix, None if bias is None else bias[..., start:end].contiguous()
        start = end
