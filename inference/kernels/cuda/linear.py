"""Linear layers: cuBLAS for plain weights, and Triton for quantized ones.

A quantized matrix is cut into panels of a few groups of columns. A panel is stored as *planes* of 16-bit words, each as
wide as a group. Word j of a plane holds bits from column j of several groups, so a group is unpacked by shifting and
masking whole planes, with no exchange between threads.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels.quantized import Matrix, QuantizedMatrix, row_chunks

ROW_MULTIPLE = 128  # rows are padded to a multiple of every program's
MOST_FUSED_TOKENS = 64  # for more tokens, it is quicker to dequantize the matrix and call cuBLAS
TARGET_PROGRAMS = 512
MAX_SPLITS = 8
ROWS = 64  # for one program
MOST_STAGES = 3  # panels that a program loads ahead
SHARED_BYTES = 90 * 1024  # for those, which every card from Ampere on has

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class LinearMethod(Protocol):
    def apply(self, inputs: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is that of the result, if it is not that of the inputs."""

    def look_up(self, rows: Tensor) -> Tensor:
        """These rows of the matrix, for embeddings."""


def pack(weight: Tensor | tuple[Matrix, ...], bias: Tensor | None, dtype: torch.dtype) -> LinearMethod:
    """Takes a matrix, or parts whose rows follow one another. Neighbours of one type share a launch."""
    methods: list[LinearMethod] = []
    start = 0
    for kind, same in groupby((weight,) if isinstance(weight, Tensor) else weight, _kind_of):
        parts: list[Any] = list(same)
        end = start + sum(part.shape[0] for part in parts)
        own_bias, start = None if bias is None else bias[start:end], end
        if kind:
            methods.append(QuantizedLinear(parts, own_bias, dtype))
        else:
            methods.append(DenseLinear(torch.cat(parts) if len(parts) > 1 else parts[0], own_bias))
    return methods[0] if len(methods) == 1 else JoinedLinear(methods)


def _kind_of(part: Matrix) -> tuple[int, int, bool] | None:
    return None if isinstance(part, Tensor) else (part.bits, part.group, part.minimums is None)


class JoinedLinear(NamedTuple):
    parts: list[LinearMethod]

    def apply(self, inputs: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.cat([part.apply(inputs, dtype) for part in self.parts], dim=1)

    def look_up(self, rows: Tensor) -> Tensor:
        raise TypeError("embeddings have a single type")


class DenseLinear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def apply(self, inputs: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if dtype in (None, inputs.dtype) or self.bias is not None or inputs.is_cpu:
            return F.linear(inputs, *self).to(dtype or inputs.dtype)
        return torch.mm(inputs, self.weight.T, out_dtype=dtype)

    def look_up(self, rows: Tensor) -> Tensor:
        return F.embedding(rows, self.weight)


class QuantizedLinear:
    def __init__(self, parts: Sequence[QuantizedMatrix], bias: Tensor | None, dtype: torch.dtype) -> None:
        """The parts have one type, and their rows follow one another."""
        first = parts[0]
        groups = 16 if first.bits == 5 else 8  # in a panel, so that their highest bits fill a plane
        self._rows, self._columns = sum(len(part.codes) for part in parts), first.codes.shape[1]
        self._bias, self._format = bias, (first.bits, first.group, groups)
        rows, panels = triton.cdiv(self._rows, ROW_MULTIPLE) * ROW_MULTIPLE, triton.cdiv(first.scales.shape[1], groups)
        self._planes = first.codes.new_zeros(panels, first.bits * groups // 16, rows, first.group, dtype=torch.int16)
        self._scales = first.codes.new_zeros(panels * groups, rows, dtype=dtype)
        self._minimums = None if first.minimums is None else torch.zeros_like(self._scales)
        self._arrivals = first.codes.new_zeros(rows // 16, dtype=torch.int32)
        start = 0
        for part in parts:
            own = slice(part.scales.shape[1]), slice(start, start + len(part.codes))
            self._scales[own] = part.scales.T
            if self._minimums is not None and part.minimums is not None:
                self._minimums[own] = part.minimums.T
            for chunk in row_chunks(part.shape, part.codes.device):
                self._planes[:, :, own[1]][:, :, chunk] = _planes_of(part.codes[chunk], *self._format)
            start += len(part.codes)

    def apply(self, inputs: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        tokens, (panels, _, rows, _) = len(inputs), self._planes.shape
        if tokens > MOST_FUSED_TOKENS:
            return DenseLinear(self.look_up(None), self._bias).apply(inputs, dtype)
        out = inputs.new_empty(tokens, self._rows, dtype=dtype)
        share = triton.cdiv(panels, min(MAX_SPLITS, triton.cdiv(TARGET_PROGRAMS, rows // ROWS)))
        splits, padded = triton.cdiv(panels, share), max(8, triton.next_power_of_2(tokens))
        partials = inputs.new_empty(splits, tokens, rows, dtype=torch.float32) if splits > 1 else None
        tensors = inputs, self._planes, self._scales, self._minimums, self._bias, out, partials, self._arrivals
        shape = self._rows, rows, self._columns, share, splits, ROWS, padded
        bits, group, groups = self._format
        panel_bytes = groups * group * (ROWS * bits // 8 + padded * inputs.itemsize)
        stages = max(1, min(MOST_STAGES, SHARED_BYTES // panel_bytes))
        launch = _multiply[rows // ROWS, splits]
        launch(*tensors, tokens, *shape, bits, group, groups, num_warps=ROWS // 16, num_stages=stages)
        return out

    def look_up(self, rows: Tensor | None) -> Tensor:
        """Dequantizes these rows, or all."""
        count, (panels, _, padded, _) = self._rows if rows is None else len(rows), self._planes.shape
        out = self._scales.new_empty(count, self._columns)
        tensors = self._planes, self._scales, self._minimums, rows, out
        _dequantize[panels, triton.cdiv(count, 32)](*tensors, count, padded, self._columns, 32, *self._format)
        return out


def _planes_of(codes: Tensor, bits: int, group: int, groups: int) -> Tensor:
    """Returns [panels, planes, rows, group]. A byte is kept whole, and a shorter code is split after four bits."""
    panels = F.pad(codes, (0, -codes.shape[1] % (groups * group))).unflatten(1, (-1, groups, group)).int()
    fields = [(panels ^ 128, 8)] if bits == 8 else [(panels & 15, 4), (panels >> 4, bits - 4)]
    planes = []
    for values, width in fields:
        if width:
            shifts = torch.arange(0, 16, width, dtype=torch.int32, device=codes.device)[:, None]
            planes.append((values.unflatten(2, (-1, len(shifts))) << shifts).sum(dim=3, dtype=torch.int32).short())
    return torch.cat(planes, dim=2).permute(1, 2, 0, 3)


@triton.jit
def _insert(base: tl.tensor, words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    """Shifts the words right, or left if SHIFT is negative, and sets the masked bits in `base`."""
    LEFT: tl.constexpr = -SHIFT if SHIFT < 0 else 0
    RIGHT: tl.constexpr = SHIFT + LEFT
    if _INTERPRETED:
        return base | ((words << LEFT >> RIGHT) & MASK)
    else:  # The same for two words at once, which the compiler does not find. 0xEA is the truth table of a & b | c.
        SHIFTS: tl.constexpr = f"shl.b32 t, $2, {LEFT}; shr.b32 t, t, {RIGHT};"
        PTX: tl.constexpr = f"{{.reg .b32 t; {SHIFTS} lop3.b32 $0, t, {MASK * 0x10001}, $1, 0xEA;}}"
        return tl.inline_asm_elementwise(PTX, "=r,r,r", [base, words], tl.int16, is_pure=True, pack=2)


@triton.jit
def _weights(
    planes: tl.tensor,
    scales: tl.tensor,
    minimums: tl.tensor,
    panel: tl.tensor,
    rows: tl.tensor,
    NUMBER: tl.constexpr,
    HEIGHT: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """The weights of one of a panel's groups: [rows, GROUP].

    Converting integers is slow, so each code is put into the mantissa of a float whose last place is worth 1. Triton
    keeps the result in registers only if it comes from loads and constants by elementwise operations alone.
    """
    IS_BFLOAT: tl.constexpr = scales.dtype.element_ty == tl.bfloat16
    FLOAT: tl.constexpr = tl.bfloat16 if IS_BFLOAT else tl.float16
    PLANE: tl.constexpr = HEIGHT * GROUP
    words = planes + panel * (BITS * GROUPS // 16) * PLANE + rows[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    base = tl.full(words.shape, 0x4300 if IS_BFLOAT else 0x6400, tl.int16)  # the bits of 128 and of 1024
    if BITS == 8:  # bfloat16 has room for only seven bits, so the sign bit goes into what is subtracted
        both = tl.load(words + NUMBER // 2 * PLANE)
        code = _insert(base, both, NUMBER % 2 * 8, 127)
        zero = _insert(base, both, NUMBER % 2 * 8, 128).to(FLOAT, bitcast=True)
    else:
        code = _insert(base, tl.load(words + NUMBER // 4 * PLANE), NUMBER % 4 * 4, 15)
        if BITS > 4:
            code = _insert(code, tl.load(words + GROUPS // 4 * PLANE), NUMBER * (BITS - 4) - 4, 2**BITS - 16)
        zero = tl.full(words.shape, (128 if IS_BFLOAT else 1024) + (2 ** (BITS - 1) if minimums is None else 0), FLOAT)
    factor = (panel * GROUPS + NUMBER) * HEIGHT + rows
    weights = (code.to(FLOAT, bitcast=True) - zero) * tl.load(scales + factor)[:, None]
    if minimums is not None:
        weights -= tl.load(minimums + factor)[:, None]
    return weights


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    inputs: tl.tensor,
    planes: tl.tensor,
    scales: tl.tensor,
    minimums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARE: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """A program multiplies ROWS rows of SHARE panels. Of the programs that share rows, the last to end adds up."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row, token = rows[:, None], tl.arange(0, TOKENS)[None, :]
    first, total = tl.program_id(1) * SHARE, tl.zeros([ROWS, TOKENS], tl.float32)
    for panel in range(first, tl.minimum(first + SHARE, tl.cdiv(COLUMNS, GROUPS * GROUP))):
        for number in tl.static_range(GROUPS):
            weights = _weights(planes, scales, minimums, panel, rows, number, HEIGHT, BITS, GROUP, GROUPS)
            start = (panel * GROUPS + number) * GROUP
            inside = token < (tokens if COLUMNS % (GROUPS * GROUP) == 0 else tl.where(start < COLUMNS, tokens, 0))
            values = tl.load(inputs + token * COLUMNS + start + tl.arange(0, GROUP)[:, None], inside, 0.0)
            total = tl.dot(weights, values, total, "ieee")
    if SPLITS > 1:
        own = partials + token * HEIGHT + row
        tl.store(own + tl.program_id(1) * tokens * HEIGHT, total, token < tokens)
        tl.debug_barrier()  # every thread's sums are written before the program says so
        if tl.atomic_add(arrivals + tl.program_id(0), 1) < SPLITS - 1:
            return
        tl.store(arrivals + tl.program_id(0), 0)
        total = tl.zeros_like(total)
        for split in tl.static_range(SPLITS):
            total += tl.load(own + split * tokens * HEIGHT, token < tokens, 0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + row, row < OUTPUTS, 0.0)
    tl.store(out + token * OUTPUTS + row, total, (token < tokens) & (row < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    planes: tl.tensor,
    scales: tl.tensor,
    minimums: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    panel, place = tl.program_id(0), tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = place if chosen is None else tl.load(chosen + place, place < count, 0)
    for number in tl.static_range(GROUPS):
        weights = _weights(planes, scales, minimums, panel, rows, number, HEIGHT, BITS, GROUP, GROUPS)
        start = (panel * GROUPS + number) * GROUP
        target = out + place[:, None] * COLUMNS + start + tl.arange(0, GROUP)[None, :]
        tl.store(target, weights, (place < count)[:, None] & (start < COLUMNS))
