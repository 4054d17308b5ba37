"""The layout of a quantized model's matrices on a CPU, and how they are packed into it.

A matrix is cut into strips of STRIP outputs. A strip is read once, in order, and has its own format, so the parts of a
fused layer may differ in type. It holds a record for each GROUP inputs:

- `bits` lines of codes. A line has four bytes for each output, so that each 32-bit lane of a vector sums one output.
  Call four consecutive inputs a quad. With 8 bits, line i is quad i. Otherwise, lines 0 to 3 have the low four bits of
  quads i and i + 4, and the other lines have the quads' remaining bits, in order from the lowest bit of a byte.
- The outputs' scales, and then their minimums, in float16. With super-scales they are int8 instead, and a header with
  the super-scales in float16 comes before the records of each SUPER_GROUP inputs.

The record of an unquantized matrix holds the outputs' weights for one input after another.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu.matmul import COLUMNS
from inference.kernels.cpu.memory import as_tensor, round_up, zeros
from inference.kernels.quantized import GROUP, SUPER_GROUP, Matrix, QuantizedMatrix, row_chunks

STRIP = 32
QUADS = GROUP // 4
LINE_BYTES = 4 * STRIP
SLAB_BYTES = 2**27
ADDRESS, FORMAT = range(2)  # what the table has for each strip
NO_FORMAT = -1  # of a strip that is only padding


class Format(NamedTuple):
    bits: int
    group: int = GROUP  # the inputs that share a scale
    has_minimums: bool = False
    has_supers: bool = False
    floats: torch.dtype | None = None  # the type of unquantized weights

    @property
    def factors(self) -> int:
        """The scales and minimums of one output in a record."""
        return 0 if self.floats else GROUP // self.group * (1 + self.has_minimums)

    @property
    def record_bytes(self) -> int:
        return self.bits * LINE_BYTES + self.factors * STRIP * (1 if self.has_supers else 2)

    @property
    def header_bytes(self) -> int:
        return self.has_supers * (1 + self.has_minimums) * STRIP * 2

    @property
    def records_per_header(self) -> int:
        return SUPER_GROUP // GROUP if self.has_supers else 1


FLOAT_FORMATS = (Format(16, floats=torch.bfloat16), Format(16, floats=torch.float16), Format(32, floats=torch.float32))
FORMATS = (
    Format(8),
    *(Format(bits) for bits in (4, 5)),
    *(Format(bits, has_minimums=True, has_supers=has_supers) for bits in (4, 5) for has_supers in (False, True)),
    Format(6, group=16, has_supers=True),
    *FLOAT_FORMATS,
)


class Strips(NamedTuple):
    """One linear layer from each of a quantized model's layers. Its outputs are padded to a multiple of COLUMNS."""

    table: ndarray  # [layers, strips, 2]: each strip's address, and the index of its format in FORMATS
    biases: ndarray  # [layers, outputs]
    groups: int  # of inputs
    is_gated: bool  # strips of the gate and of `up` alternate

    def count_bytes(self) -> int:
        kinds = (FORMATS[number] for number in self.table[:, :, FORMAT].flat if number != NO_FORMAT)
        return sum(
            self.groups * kind.record_bytes + self.groups // kind.records_per_header * kind.header_bytes
            for kind in kinds
        )


class _Table(bytearray):
    """The memory of a table. It keeps the strips' memory alive for as long as any thread can still read the table."""

    slabs: list[ndarray]


class Packer:
    """Packs matrices end to end in large slabs, since their types and so their sizes are not known in advance."""

    def __init__(self) -> None:
        self._slabs: list[ndarray] = []
        self._free = np.empty(0, np.uint8)

    def allocate(self, layers: int, parts: tuple[Matrix, ...], is_gated: bool) -> Strips:
        outputs = round_up(sum(round_up(part.shape[0], STRIP) for part in parts), COLUMNS)
        memory = _Table(layers * outputs // STRIP * 2 * 8)
        memory.slabs = self._slabs
        table = np.frombuffer(memory, np.int64).reshape(layers, -1, 2)
        table[:, :, FORMAT] = NO_FORMAT
        return Strips(table, zeros((layers, outputs), np.float32), -(-parts[0].shape[1] // GROUP), is_gated)

    def pack(self, strips: Strips, layer: int, parts: tuple[Matrix, ...], bias: Tensor | None) -> None:
        """STRIP must divide the outputs of each part but the last, unless they are the gate and `up`."""
        table = strips.table[layer]
        for together in [parts] if strips.is_gated else [(part,) for part in parts]:
            formats = [_format_of(part) for part in together]
            for rows in row_chunks(together[0].shape, torch.device("cpu"), STRIP):
                packed = [_pack(part[rows], each) for part, each in zip(together, formats, strict=True)]
                sizes = [each.shape[1] for each in packed]
                place = self._take(len(packed[0]) * sum(sizes)).reshape(-1, sum(sizes))
                torch.cat(packed, dim=1, out=torch.from_numpy(place))
                count = len(place) * len(together)
                table[:count, ADDRESS] = place.ctypes.data + np.cumsum([0, *sizes * len(place)])[:-1]
                table[:count, FORMAT] = [FORMATS.index(each) for each in formats] * len(place)
                table = table[count:]
        if bias is not None:
            as_tensor(strips.biases[layer, : len(bias)]).copy_(bias)

    def _take(self, size: int) -> ndarray:
        if size > len(self._free):
            self._free = zeros((max(size, SLAB_BYTES),), np.uint8)
            self._slabs.append(self._free)
        taken, self._free = self._free[:size], self._free[size:]
        return taken


def _format_of(matrix: Matrix) -> Format:
    if isinstance(matrix, QuantizedMatrix):
        return Format(matrix.bits, matrix.group, matrix.minimums is not None, matrix.super_scales is not None)
    chunks = [matrix[rows] for rows in row_chunks(matrix.shape, matrix.device)]
    return next(kind for kind in FLOAT_FORMATS if all(torch.equal(c.to(kind.floats).to(c.dtype), c) for c in chunks))


def _pack(matrix: Matrix, kind: Format) -> Tensor:
    """Returns uint8 [strips, bytes of a strip]."""
    padding = (0, 0, 0, -matrix.shape[0] % STRIP)
    if isinstance(matrix, Tensor):
        return _records(F.pad(matrix, (0, -matrix.shape[1] % GROUP, *padding[2:])).to(kind.floats), 1)[:, 0]
    if any(padding):
        matrix = matrix.map(lambda tensor: F.pad(tensor, padding))
    groups = matrix.shape[1] // GROUP
    factors = [(matrix.scales, matrix.super_scales), (matrix.minimums, matrix.super_minimums)]
    fields, header = [_records(_lines(matrix.codes, kind.bits), groups)], []
    for values, supers in factors:
        if values is not None and supers is None:
            fields.append(_records(values.half(), groups))
        elif values is not None and supers is not None:
            integers = (values.unflatten(1, (supers.shape[1], -1)) / supers[:, :, None]).nan_to_num_(0).round_()
            fields.append(_records(integers.flatten(1).to(torch.int8), groups))
            header.append(_records(supers.half(), supers.shape[1]))
    records = torch.cat(fields, dim=2).view(len(fields[0]), groups // kind.records_per_header, -1)
    return torch.cat([*header, records], dim=2).flatten(1)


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
    return strips.view(torch.uint8).view(len(strips), count, -1)
