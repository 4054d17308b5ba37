"""Quantized matrices in the one form that every device packs its own layout from."""

from dataclasses import dataclass

import torch
from torch import Tensor

GROUP = 32  # the columns that share a scale, when a matrix is quantized as it loads


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is `scale * code - minimum`, or `scale * (code - 2 ** (bits - 1))` if there are no minimums.

    It takes a byte for each weight, so a matrix is in this form only while it is being packed.
    """

    bits: int  # 4, 5, 6 or 8
    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]. A group is 16 or 32 consecutive columns
    minimums: Tensor | None = None  # like `scales`

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def dequantize(self) -> Tensor:
        codes, scales = self.codes.unflatten(1, (-1, self.group)).float(), self.scales[:, :, None]
        if self.minimums is None:
            return ((codes - 2 ** (self.bits - 1)) * scales).flatten(1)
        return (codes * scales - self.minimums[:, :, None]).flatten(1)


def quantize(weight: Tensor, bits: int) -> QuantizedMatrix:
    """Gives each group's weight of the largest magnitude the code 0. The scales are exact in float16."""
    groups, zero = weight.float().unflatten(1, (-1, GROUP)), 2 ** (bits - 1)
    scales = (groups.gather(2, groups.abs().argmax(dim=2, keepdim=True)) / -zero).half().float()
    codes = (groups / scales).nan_to_num_(0, 0, 0).round_().add_(zero).clamp_(0, 2 * zero - 1)
    return QuantizedMatrix(bits, codes.to(torch.uint8).flatten(1), scales[:, :, 0])
