"""A Triton kernel for quantized matrices of every type, and for their embeddings and experts.

A matrix is cut into panels of a few groups of columns. A panel is stored as *planes* of 16-bit words, each as wide as
a group. Word j of a plane holds bits from column j of several groups, so a group is unpacked by shifting and masking
whole planes, with no exchange between threads.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels.cuda.card import Card
from inference.kernels.cuda.dense import DenseProduct
from inference.kernels.cuda.routing import Router, Routes
from inference.kernels.quantized import GROUP, LEVELS, QuantizedMatrix, row_chunks

MOST_FUSED_TOKENS = 64  # for more tokens, it is quicker to dequantize the matrix and call cuBLAS
PROGRAMS_PER_MULTIPROCESSOR = 4
MAX_SPLITS = 8
ROWS = 64  # for one program
MOST_STAGES = 3  # panels that a program loads ahead
SHARED_BYTES = 90 * 1024  # for those, which every card from Ampere on has

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_IQ4_WORDS = tl.constexpr(tuple(LEVELS["iq4"].to(torch.int8).view(torch.int32).tolist()))


class Layout(NamedTuple):
    """The kernels' constants."""

    height: tl.constexpr  # the rows of all experts, with their padding
    columns: tl.constexpr
    bits: tl.constexpr
    levels: tl.constexpr
    group: tl.constexpr  # the width of a plane
    groups: tl.constexpr  # in a panel, so that their highest bits fill a plane
    scale_columns: tl.constexpr  # that share a scale


class _Planes:
    def __init__(
        self, matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype, card: Card, experts: int = 1
    ) -> None:
        self._outputs, columns = len(matrix.codes) // experts, matrix.shape[1]
        self._bias, self._dtype, self._card = bias, dtype, card
        if padding := -self._outputs % ROWS:
            matrix = matrix.map(lambda each: F.pad(each.unflatten(0, (experts, -1)), (0, 0, 0, padding)).flatten(0, 1))
        self._height, rows = self._outputs + padding, len(matrix.codes)
        group, groups = 16 if matrix.group == 16 else GROUP, 16 if matrix.bits == 5 else 8
        panels = triton.cdiv(columns, group * groups)
        scale_columns = matrix.group if matrix.group < columns else panels * group * groups
        numbers = rows, columns, matrix.bits, matrix.levels or "", group, groups, scale_columns
        self._layout = Layout(*map(tl.constexpr, numbers))
        planes = matrix.codes.new_zeros(panels, matrix.bits * groups // 16, rows, group, dtype=torch.int16)
        for chunk in row_chunks(matrix.shape, matrix.codes.device):
            planes[:, :, chunk] = _planes_of(matrix.codes[chunk], matrix.bits, group, groups)
        missing = triton.cdiv(panels * group * groups, scale_columns) - matrix.scales.shape[1]
        kind = torch.float32 if matrix.levels == "fp8" else dtype  # its scales can be too small for float16
        factors = matrix.scales, matrix.minimums
        self._tensors: tuple[Any, ...] = (
            planes,
            *(None if each is None else F.pad(each, (0, missing)).to(kind).T.contiguous() for each in factors),
        )
        self._arrivals = planes.new_zeros(self._height // ROWS, dtype=torch.int32)
        self._panel_columns, self._bits = group * groups, matrix.bits

    def _launch(self, inputs: Tensor, out: Tensor, routes: Routes | None, tokens: int, most_splits: int) -> None:
        """`tokens` is the size of a tile."""
        panels = len(self._tensors[0])
        share = triton.cdiv(panels, most_splits)
        splits = triton.cdiv(panels, share)
        partials = inputs.new_empty(splits, len(out), self._height, dtype=torch.float32) if splits > 1 else None
        tensors = inputs, *self._tensors, self._bias, out, partials, self._arrivals, *(routes or [None] * 3)
        shape = self._outputs, self._height, len(out) // len(inputs), share, splits, ROWS, tokens
        panel_bytes = self._panel_columns * (ROWS * self._bits // 8 + tokens * inputs.itemsize)
        stages = max(1, min(MOST_STAGES, SHARED_BYTES // panel_bytes))
        _multiply[self._height // ROWS, len(routes.experts) if routes else splits](
            *tensors, len(out), self._layout, *shape, num_warps=ROWS // 16, num_stages=stages
        )


class PlaneProduct(_Planes):
    def multiply(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        if len(inputs) > MOST_FUSED_TOKENS:
            return DenseProduct(self.look_up(None), self._bias).multiply(inputs, dtype)
        out = inputs.new_empty(len(inputs), self._outputs, dtype=dtype)
        splits = triton.cdiv(PROGRAMS_PER_MULTIPROCESSOR * self._card.multiprocessors, self._height // ROWS)
        self._launch(inputs, out, None, max(8, triton.next_power_of_2(len(inputs))), min(MAX_SPLITS, splits))
        return out

    def look_up(self, rows: Tensor | None) -> Tensor:
        """Dequantizes these rows, or all."""
        count, planes = self._outputs if rows is None else len(rows), self._tensors[0]
        out = planes.new_empty(count, self._layout.columns.value, dtype=self._dtype)
        _dequantize[len(planes), triton.cdiv(count, 32)](*self._tensors, rows, out, count, self._layout, 32)
        return out


class PlaneExperts(_Planes):
    def __init__(
        self, matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype, card: Card, experts: int, router: Router
    ) -> None:
        super().__init__(matrix, bias, dtype, card, experts)
        self._experts, self._router = experts, router

    def multiply(self, inputs: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        tokens = 16 if chosen.numel() <= 12 * self._experts else MOST_FUSED_TOKENS
        routes = self._router.route(chosen, self._experts, tokens, is_routed)
        out = inputs.new_empty(chosen.numel(), self._outputs)
        self._launch(inputs.flatten(0, 1), out, routes, tokens, most_splits=1)
        return out.unflatten(0, chosen.shape)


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
def _level(code: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The float32 value of an int16 code. A small float's fields are moved to those of a float16."""
    if LEVELS == "iq4":
        low, high = tl.where(code < 4, _IQ4_WORDS[0], _IQ4_WORDS[1]), tl.where(code < 12, _IQ4_WORDS[2], _IQ4_WORDS[3])
        return (tl.where(code < 8, low, high) << (24 - 8 * (code & 3)).to(tl.int32) >> 24).to(tl.float32)
    elif LEVELS == "fp4":
        return (((code & 7) << 9) | ((code & 8) << 12)).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        return (((code & 127) << 7) | ((~code & 128) << 8)).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _weights(
    matrix: tl.tuple, layout: Layout, panel: tl.tensor, rows: tl.tensor, NUMBER: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The weights of one of a panel's groups: [rows, group].

    Converting integers is slow, so each code is put into the mantissa of a float whose last place is worth 1. Triton
    keeps the result in registers only if it comes from loads and constants by elementwise operations alone.
    """
    planes, scales, minimums = matrix[0], matrix[1], matrix[2]
    BITS: tl.constexpr = layout.bits
    PLANE: tl.constexpr = layout.height * layout.group
    FLOAT: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    first = planes + tl.cast(panel, tl.int64) * (BITS * layout.groups // 16) * PLANE
    words = first + rows[:, None] * layout.group + tl.arange(0, layout.group)[None, :]
    factor = (panel * layout.groups + NUMBER) * layout.group // layout.scale_columns * layout.height + rows
    scale = tl.load(scales + factor)[:, None]
    PER_WORD: tl.constexpr = 2 if BITS == 8 else 4
    SHIFT: tl.constexpr = NUMBER % PER_WORD * (16 // PER_WORD)
    low = tl.load(words + NUMBER // PER_WORD * PLANE)
    if layout.levels != "":
        return (_level((low >> SHIFT) & (2**BITS - 1), layout.levels) * scale).to(DTYPE)
    else:
        base = tl.full(words.shape, 0x4300 if tl.bfloat16 == DTYPE else 0x6400, tl.int16)  # the bits of 128 and 1024
        if BITS == 8:  # bfloat16 has room for only seven bits, so the sign bit goes into what is subtracted
            code, zero = _insert(base, low, SHIFT, 127), _insert(base, low, SHIFT, 128).to(FLOAT, bitcast=True)
            if minimums is not None:
                zero -= 128
        else:
            code = _insert(base, low, SHIFT, 15)
            if BITS > 4:
                high = tl.load(words + layout.groups // 4 * PLANE)
                code = _insert(code, high, NUMBER * (BITS - 4) - 4, 2**BITS - 16)
            MIDDLE: tl.constexpr = 2 ** (BITS - 1) if minimums is None else 0
            zero = tl.full(words.shape, (128 if tl.bfloat16 == DTYPE else 1024) + MIDDLE, FLOAT)
        weights = (code.to(FLOAT, bitcast=True) - zero) * scale
        if minimums is not None:
            weights -= tl.load(minimums + factor)[:, None]
        return weights


@triton.jit(do_not_specialize=["count"])
def _multiply(
    inputs: tl.tensor,
    planes: tl.tensor,
    scales: tl.tensor,
    minimums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    used: tl.tensor,
    count: tl.tensor,
    layout: Layout,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    REPEATS: tl.constexpr,
    SHARE: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program multiplies ROWS rows of SHARE panels, by one block of Routes or by all tokens.

    Of the programs that share rows, the last to end adds up. REPEATS rows of `out` share an input.
    """
    output, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TOKENS)[None, :]
    if pairs is None:
        expert, first = 0, tl.program_id(1) * SHARE
    else:
        if tl.program_id(1) * TOKENS >= tl.load(used):
            return
        expert, first = tl.load(experts + tl.program_id(1)), 0
        token = tl.load(pairs + tl.program_id(1) * TOKENS + token)
    PANEL: tl.constexpr = layout.groups * layout.group
    rows, row, total = expert * HEIGHT + output, output[:, None], tl.zeros([ROWS, TOKENS], tl.float32)
    column = tl.arange(0, layout.group)[:, None]
    for panel in range(first, tl.minimum(first + SHARE, tl.cdiv(layout.columns, PANEL))):
        for number in tl.static_range(layout.groups):
            weights = _weights((planes, scales, minimums), layout, panel, rows, number, inputs.dtype.element_ty)
            at = panel * PANEL + number * layout.group + column
            inside = token < count if layout.columns % PANEL == 0 else (token < count) & (at < layout.columns)
            total = tl.dot(
                weights, tl.load(inputs + token // REPEATS * layout.columns + at, inside, 0.0), total, "ieee"
            )
    if SPLITS > 1:
        own = partials + token * HEIGHT + row
        tl.store(own + tl.program_id(1) * count * HEIGHT, total, token < count)
        tl.debug_barrier()  # every thread's sums are written before the program says so
        if tl.atomic_add(arrivals + tl.program_id(0), 1) < SPLITS - 1:
            return
        tl.store(arrivals + tl.program_id(0), 0)
        total = tl.zeros_like(total)
        for split in tl.static_range(SPLITS):
            total += tl.load(own + split * count * HEIGHT, token < count, 0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + row, row < OUTPUTS, 0.0)
    tl.store(out + token * OUTPUTS + row, total, (token < count) & (row < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    planes: tl.tensor,
    scales: tl.tensor,
    minimums: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    layout: Layout,
    ROWS: tl.constexpr,
) -> None:
    panel, target = tl.program_id(0), tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = target if chosen is None else tl.load(chosen + target, target < count, 0)
    for number in tl.static_range(layout.groups):
        weights = _weights((planes, scales, minimums), layout, panel, rows, number, out.dtype.element_ty)
        at = (panel * layout.groups + number) * layout.group + tl.arange(0, layout.group)[None, :]
        tl.store(
            out + target[:, None] * layout.columns + at, weights, (target < count)[:, None] & (at < layout.columns)
        )
