"""The layout of quantized matrices on a CPU, and how they are packed into it.

A matrix is cut into strips of STRIP outputs. A strip is read once, in order, and has its own format, so the parts of a
fused layer may differ in type. It holds a record for each GROUP inputs:

- `bits` lines of codes. A line has four bytes for each output, so that each 32-bit lane of a vector sums one output.
  Call four consecutive inputs a quad. With 8 bits, line i is quad i. Otherwise, lines 0 to 3 have the low four bits of
  quads i and i + 4, and the other lines have the quads' remaining bits, in order from the lowest bit of a byte.
  Unquantized and FP8 weights are multiplied as floats, and are stored for one input after another instead.
- The outputs' factors, which are their scales and then their minimums. See FACTOR_BYTES.

In some formats a header comes before each `period` records, with the factors that those records share.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.kernels.quantized import GROUP, SUPER_GROUP, Matrix, row_chunks

STRIP = 32
QUADS = GROUP // 4
LINE_BYTES = 4 * STRIP
# The ways to store a factor, with the bytes that it takes in each record.
FACTOR_BYTES = {
    "half": 2,  # float16
    "exponent": 1,  # a power of two, as the exponent of a float32
    "super": 1,  # an int8 multiple of a float16 in the header
    "float": 0,  # a float32 in the header
}


class Format(NamedTuple):
    bits: int
    group: int = GROUP  # the inputs of a record that share a scale
    has_minimums: bool = False
    storage: str | None = None  # of the factors: a key of FACTOR_BYTES. Unquantized weights have none
    levels: str | None = None  # as in QuantizedMatrix, or the name of the dtype of unquantized weights

    @property
    def takes_floats(self) -> bool:
        """Whether it multiplies the inputs as they are, and not rounded to 8 bits."""
        return self.storage is None or self.levels == "fp8"

    @property
    def factors(self) -> int:
        """How many each output has for a record."""
        return GROUP // self.group * (1 + self.has_minimums) if self.storage else 0

    @property
    def record_bytes(self) -> int:
        return self.bits * LINE_BYTES + (self.factors * STRIP * FACTOR_BYTES[self.storage] if self.storage else 0)

    @property
    def header_bytes(self) -> int:
        return STRIP * {"super": 2 * (1 + self.has_minimums), "float": 4 * self.factors}.get(self.storage or "", 0)

    def count_bytes(self, groups: int, period: int) -> int:
        """Of a strip."""
        return groups * self.record_bytes + groups // period * self.header_bytes


def choose_format(matrix: Matrix) -> tuple[Format, int]:
    """The smallest format that holds the matrix exactly, and its period."""
    if isinstance(matrix, Tensor):
        name = next(name for name in ("bfloat16", "float16", "float32") if is_exact(matrix, getattr(torch, name)))
        return Format(8 * getattr(torch, name).itemsize, levels=name), 1
    period, factors = -(-matrix.group // GROUP), [each for each in (matrix.scales, matrix.minimums) if each is not None]
    if matrix.super_scales is not None:
        storage, period = "super", SUPER_GROUP // GROUP
    elif period == 1 and matrix.levels == "fp4":
        storage = "exponent"
    else:
        storage = "half" if period == 1 and all(is_exact(each, torch.float16) for each in factors) else "float"
    group = matrix.group if matrix.group == GROUP // 2 else GROUP
    return Format(matrix.bits, group, matrix.minimums is not None, storage, matrix.levels), period


def is_exact(values: Tensor, dtype: torch.dtype) -> bool:
    chunks = (values[rows] for rows in row_chunks(values.shape, values.device))
    return values.dtype == dtype or all(torch.equal(chunk.to(dtype).to(chunk.dtype), chunk) for chunk in chunks)


def pack(matrix: Matrix, kind: Format, period: int) -> Tensor:
    """Returns uint8 [strips, bytes of a strip]."""
    rows, groups = -matrix.shape[0] % STRIP, -(-matrix.shape[1] // GROUP)

    def padded(tensor: Tensor, columns: int) -> Tensor:
        return F.pad(tensor, (0, columns - tensor.shape[1], 0, rows)) if rows or columns > tensor.shape[1] else tensor

    if isinstance(matrix, Tensor):
        return _records(padded(matrix, groups * GROUP).to(getattr(torch, str(kind.levels))), 1)[:, 0]
    codes, periods = padded(matrix.codes, groups * GROUP), groups // period
    fields, header = [_records(codes if kind.takes_floats else _lines(codes, kind.bits), groups)], []
    for stored, supers in (matrix.scales, matrix.super_scales), (matrix.minimums, matrix.super_minimums):
        if stored is None:
            continue
        values = padded(stored, (periods if kind.storage == "float" else groups) * GROUP // kind.group)
        if supers is not None:
            supers = padded(supers, periods)
            integers = (values.unflatten(1, (periods, -1)) / supers[:, :, None]).nan_to_num_(0).round_()
            fields.append(_records(integers.flatten(1).to(torch.int8), groups))
            header.append(_records(supers.half(), periods))
        elif kind.storage == "float":
            header.append(_records(values, periods))
        elif kind.storage == "exponent":
            fields.append(_records((values.view(torch.int32) >> 23).to(torch.uint8), groups))
        else:
            fields.append(_records(values.half(), groups))
    records = torch.cat(fields, dim=2).view(len(fields[0]), periods, -1)
    return (torch.cat([*header, records], dim=2) if header else records).flatten(1)


def _lines(codes: Tensor, bits: int) -> Tensor:
    """Returns int32 [rows, groups * bits]: each output's four bytes of each line."""
    quads = codes.contiguous().view(torch.int32).unflatten(1, (-1, QUADS)).permute(2, 0, 1)
    if bits < 8:
        low, width = quads & 0x0F0F0F0F, bits - 4
        lines = list(low[:4] | (low[4:] << 4))
        for high in ((quads >> 4) & 0x0F0F0F0F).chunk(width) if width else ():
            lines.append(sum((quad << (at * width) for at, quad in enumerate(high[1:], 1)), high[0]))
        quads = torch.stack(lines)
    return quads.permute(1, 2, 0).flatten(1)


def _records(values: Tensor, count: int) -> Tensor:
    """Takes [rows, columns], and returns uint8 [strips, count, bytes], with the values of a column side by side."""
    strips = values.unflatten(0, (-1, STRIP)).transpose(1, 2).contiguous()
    return strips.flatten().view(torch.uint8).view(len(strips), count, -1)
