"""Packs a layer's weights for a CPU, and makes the ops that multiply by them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu import linear, staging, strips, target
from inference.kernels.cpu.integers import RECORD_BYTES
from inference.kernels.cpu.linear import Panels, Strips
from inference.kernels.cpu.matmul import COLUMNS, PANELS
from inference.kernels.cpu.memory import Slabs, as_tensor, round_up
from inference.kernels.cpu.program import Op, Program
from inference.kernels.cpu.simd import LANES
from inference.kernels.cpu.staging import BAND_ROWS, Routing, Staged
from inference.kernels.cpu.strip_matmul import compile_product, compile_reader
from inference.kernels.cpu.strips import STRIP
from inference.kernels.cpu.thread_pool import shared_pool
from inference.kernels.quantized import GROUP, Matrix, Parts, row_chunks

Allocate = Callable[[tuple[int, ...], Any], ndarray]


class CpuKernels:
    device = torch.device("cpu")
    activations = torch.float32

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.is_quantized, self._slabs = dtype, False, Slabs()
        self.description = f"fused path, {target.NAME} kernels"
        # The type of the left side of an unquantized product.
        self.input_dtype = np.int16 if dtype == torch.bfloat16 and target.HAS_BFLOAT16 else np.float32

    def pack(self, parts: Parts, bias: Tensor | None, is_table: bool = False) -> "CpuProduct":
        return CpuProduct(self._pack(parts, bias, 1, is_table))

    def pack_experts(self, parts: Parts, bias: Tensor | None, experts: int) -> "CpuGroupedProduct":
        return CpuGroupedProduct(self._pack(parts, bias, experts, False))

    def repack(self, packed: "Packed", parts: Parts, bias: Tensor | None, is_table: bool = False) -> None:
        """Overwrites its weights, in the same memory unless the new ones need a wider type. Ops must be made again."""
        vars(packed).update(vars(self._pack(parts, bias, packed.experts, is_table, packed)))

    def _pack(
        self, parts: Parts, bias: Tensor | None, experts: int, is_table: bool, old: "Packed | None" = None
    ) -> "Packed":
        sizes, inputs = [part.shape[0] // experts for part in parts], parts[0].shape[1]
        starts = list(accumulate((round_up(size, STRIP) for size in sizes), initial=0))
        columns = np.concatenate([start + np.arange(size) for start, size in zip(starts, sizes, strict=False)])
        biases = self._reuse(old and old.biases, (experts, round_up(starts[-1], COLUMNS)), np.float32)
        data = old and old.weights.data
        if bias is not None:
            biases[:, columns] = bias.detach().float().numpy()
        if len(floats := [part.to(self.dtype) for part in parts if isinstance(part, Tensor)]) == len(parts):
            form = "halves" if self.input_dtype == np.int16 else "floats"
            return Packed(self._pack_panels(floats, starts, biases.shape, data), biases, columns, inputs, {form})
        self.is_quantized, self.description = True, f"fused path, {target.INTEGER_NAME} integer kernels"
        formats = [strips.choose_format(part) for part in parts]
        forms = {"floats" if kind.takes_floats else "records" for kind, _ in formats}
        weights = self._pack_strips(parts, formats, starts, biases.shape, is_table, data)
        return Packed(weights, biases, columns, inputs, forms)

    def _reuse(self, old: Any, shape: tuple[int, ...], dtype: Any) -> ndarray:
        return old if old is not None and (old.shape, old.dtype) == (shape, dtype) else self._slabs.zeros(shape, dtype)

    def _pack_panels(self, parts: list[Tensor], starts: list[int], shape: tuple[int, ...], old: Any) -> Panels:
        # Decoding is limited by memory bandwidth, so the weights are stored as bfloat16 whenever that loses nothing.
        may_narrow = old is None or old.dtype == np.int16
        storage = (
            np.int16 if may_narrow and all(strips.is_exact(part, torch.bfloat16) for part in parts) else np.float32
        )
        (experts, outputs), inputs = shape, round_up(parts[0].shape[1], GROUP)
        data = self._reuse(old, (experts, outputs // LANES, inputs * LANES), storage)
        panels = as_tensor(data)
        for part, start in zip(parts, starts, strict=False):
            for expert, row, chunk in _chunks(part, experts):
                padding = 0, inputs - chunk.shape[1], 0, -len(chunk) % LANES
                padded = (F.pad(chunk, padding) if any(padding) else chunk).to(panels.dtype).contiguous()
                words, first = padded.view(torch.int32).unflatten(0, (-1, LANES)), (start + row) // LANES
                panels[expert, first : first + len(words)].view(torch.int32).view(words.mT.shape).copy_(words.mT)
        return Panels(data)

    def _pack_strips(
        self, parts: Parts, formats: list[Any], starts: list[int], shape: tuple[int, ...], is_table: bool, old: Any
    ) -> Strips:
        (experts, outputs), groups = shape, -(-parts[0].shape[1] // GROUP)
        table, size = np.zeros((outputs // STRIP, 4), np.int64), 0
        for (kind, period), start, end in zip(formats, starts, starts[1:], strict=False):
            own, strip_bytes = table[start // STRIP : end // STRIP], kind.count_bytes(groups, period)
            own[:, linear.OFFSET] = size + strip_bytes * np.arange(len(own))
            own[:, linear.PERIOD], own[:, linear.PRODUCT] = period, compile_product(kind).address
            own[:, linear.READER] = compile_reader(kind).address if is_table else 0
            size += strip_bytes * len(own)
        data = self._reuse(old, (experts, size), np.uint8)
        for part, (kind, period), start in zip(parts, formats, starts, strict=False):
            for expert, row, chunk in _chunks(part, experts):
                packed, offset = strips.pack(chunk, kind, period).numpy(), table[(start + row) // STRIP, linear.OFFSET]
                data[expert, offset : offset + packed.size] = packed.ravel()
        return Strips(data, table, groups)


def _chunks(part: Matrix, experts: int) -> Iterator[tuple[int, int, Any]]:
    """Gives each chunk of whole strips with its expert, and its first output in that expert."""
    outputs = part.shape[0] // experts
    for expert in range(experts):
        for rows in row_chunks((outputs, part.shape[1]), torch.device("cpu"), STRIP):
            yield expert, rows.start, part[expert * outputs + rows.start : expert * outputs + rows.stop]


@dataclass(eq=False)
class Packed:
    weights: Panels | Strips
    biases: ndarray
    columns: ndarray  # where each output is among the padded ones
    inputs: int
    forms: set[str]  # the fields of Staged that it reads

    @property
    def experts(self) -> int:
        return len(self.biases)

    @property
    def padded_outputs(self) -> int:
        return self.biases.shape[1]


class Workspace:
    """The scratch space of the products of a program. They run one at a time, so those of one shape share it."""

    def __init__(self, threads: int, tokens: int, allocate: Allocate) -> None:
        self._tokens, self._allocate = tokens, allocate
        self._starts = allocate((threads, PANELS, PANELS), np.int64)
        self._sums = allocate((threads, BAND_ROWS, COLUMNS), np.float32)
        self._arrays: dict[tuple[Any, ...], ndarray] = {}

    def staged(self, packed: Packed, top: int = 0) -> Staged:
        rows, inputs = self._tokens * max(top, 1), round_up(packed.inputs, GROUP)
        floats, halves, records = (rows * (form in packed.forms) for form in ("floats", "halves", "records"))
        # The extra cache line keeps rows from being a power of two apart, where they would evict each other.
        return Staged(
            packed.inputs,
            self._array("floats", (floats, inputs + LANES), np.float32),
            self._array("halves", (halves, inputs + 2 * LANES), np.int16),
            self._array("records", (records * inputs // GROUP * RECORD_BYTES,), np.uint8),
        )

    def routing(self, packed: Packed, top: int) -> Routing:
        pairs = self._tokens * top
        shapes = {"pairs": (pairs,), "bands": (pairs, 3), "places": (packed.experts,)}
        return Routing(top, packed.experts, *(self._array(name, shape, np.int64) for name, shape in shapes.items()))

    def stage(
        self, packed: Packed, x: ndarray, chosen: ndarray | None = None, top: int = 0, stride: int = 0
    ) -> list[Op]:
        """The ops that come before `multiply`. `stride` is 0 if all of a token's experts read the same inputs."""
        routing = self.routing(packed, top)
        route = [] if chosen is None else [Op(staging.route, staging.Route(chosen, routing))]
        return [*route, Op(staging.stage, staging.Stage(x, stride, routing, self.staged(packed, top)))]

    def multiply(
        self, packed: Packed, out: ndarray, top: int = 0, finish: int = linear.REPLACE, x: ndarray | None = None
    ) -> Op:
        """It reads the staged inputs, unless `x` already has them in the form that unquantized weights take."""
        staged, routing, scratch = self.staged(packed, top), self.routing(packed, top), (self._starts, self._sums)
        if x is None:
            x = staged.halves if "halves" in packed.forms else staged.floats
        arguments = linear.Multiply(packed.weights, packed.biases, x, staged.records, routing, out, finish, *scratch)
        return Op(linear.multiply, arguments)

    def _array(self, name: str, shape: tuple[int, ...], dtype: Any) -> ndarray:
        if (name, shape) not in self._arrays:
            self._arrays[name, shape] = self._allocate(shape, dtype)
        return self._arrays[name, shape]


def look_up_op(packed: Packed, ids: ndarray, out: ndarray) -> Op:
    return Op(linear.look_up, linear.LookUp(packed.weights, ids, len(packed.columns), out))


@dataclass(frozen=True)
class CpuProduct:
    packed: Packed

    def multiply(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        return _multiply(self.packed, inputs[:, None], None)[:, 0].to(dtype)

    def look_up(self, rows: Tensor) -> Tensor:
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self.packed.columns):
            raise IndexError("a token or a position is outside its table of embeddings")
        out = np.empty((len(rows), round_up(self.packed.inputs, GROUP)), np.float32)
        Program([look_up_op(self.packed, rows[:, None].float().numpy(), out)]).run(shared_pool(), len(rows))
        return torch.from_numpy(out)[:, : self.packed.inputs].contiguous()


@dataclass(frozen=True)
class CpuGroupedProduct:
    packed: Packed

    def multiply(self, inputs: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        return _multiply(self.packed, inputs, chosen)


def _multiply(packed: Packed, inputs: Tensor, chosen: Tensor | None) -> Tensor:
    """Runs one product as a program of its own. inputs: [tokens, top or 1, inputs]."""
    (tokens, choices, width), top, pool = inputs.shape, 0 if chosen is None else chosen.shape[1], shared_pool()
    if width != packed.inputs:
        raise ValueError(f"a layer with {packed.inputs} inputs was given {width}")
    x = F.pad(inputs.detach().float().flatten(1), (0, GROUP)).contiguous().numpy()  # kernels read whole groups
    out = _empty((tokens, max(top, 1) * packed.padded_outputs), np.float32)
    work, choice = (
        Workspace(pool.threads, tokens, _empty),
        None if chosen is None else chosen.float().contiguous().numpy(),
    )
    ops = [*work.stage(packed, x, choice, top, width * (choices > 1)), work.multiply(packed, out, top)]
    Program(ops).run(pool, tokens)
    padded = torch.from_numpy(out).view(tokens, max(top, 1), packed.padded_outputs)
    return padded if len(packed.columns) == packed.padded_outputs else padded[:, :, packed.columns].contiguous()


def _empty(shape: tuple[int, ...], dtype: Any) -> ndarray:
    """Torch aligns its memory to cache lines, and NumPy does not."""
    return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name)).numpy()
