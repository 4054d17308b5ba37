"""Linear layers and experts. A quantized matrix keeps a byte for each weight, and is dequantized for each product."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.kernels.quantized import Matrix, Parts, as_float32, row_chunks


@dataclass(frozen=True)
class PlainKernels:
    device: torch.device
    dtype: torch.dtype
    description: str = "general path"

    @property
    def activations(self) -> torch.dtype:
        return self.dtype

    def pack(self, parts: Parts, bias: Tensor | None, is_table: bool = False) -> "PlainProduct":
        return PlainProduct(self._converted(parts), bias, self.dtype)

    def pack_experts(self, parts: Parts, bias: Tensor | None, experts: int) -> "PlainGroupedProduct":
        return PlainGroupedProduct(self._converted(parts), bias, experts)

    def _converted(self, parts: Parts) -> Parts:
        return tuple(part.to(self.dtype) if isinstance(part, Tensor) else part for part in parts)


@dataclass(frozen=True)
class PlainProduct:
    parts: Parts
    bias: Tensor | None
    dtype: torch.dtype

    def multiply(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        products = [product for part in self.parts for product in _products(inputs, part)]
        out = torch.cat(products, dim=1) if len(products) > 1 else products[0]
        return (out if self.bias is None else out + self.bias).to(dtype)

    def look_up(self, rows: Tensor) -> Tensor:
        return as_float32(self.parts[0][rows]).to(self.dtype)


@dataclass(frozen=True)
class PlainGroupedProduct:
    parts: Parts
    bias: Tensor | None
    experts: int

    def multiply(self, inputs: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        inputs, sizes = inputs.expand(*chosen.shape, -1), [part.shape[0] // self.experts for part in self.parts]
        out = inputs.new_empty(*chosen.shape, sum(sizes))
        for expert in chosen.unique().tolist():
            parts = tuple(part[expert * n : (expert + 1) * n] for part, n in zip(self.parts, sizes, strict=True))
            product = PlainProduct(parts, None if self.bias is None else self.bias[expert], inputs.dtype)
            out[chosen == expert] = product.multiply(inputs[chosen == expert], inputs.dtype)
        return out


def _products(inputs: Tensor, matrix: Matrix) -> list[Tensor]:
    if isinstance(matrix, Tensor) and matrix.dtype == inputs.dtype:
        return [F.linear(inputs, matrix)]
    return [F.linear(inputs.float(), as_float32(matrix[rows])) for rows in row_chunks(matrix.shape, inputs.device)]
