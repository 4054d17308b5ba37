"""Turns a graph into a program: orders its nodes into ops, and gives each value its memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu import rows
from inference.kernels.cpu.kernels import Packed, Workspace, look_up_op
from inference.kernels.cpu.matmul import COLUMNS
from inference.kernels.cpu.memory import Slabs, round_up, zeros
from inference.kernels.cpu.program import Op, Program
from inference.kernels.cpu.rows import Code
from inference.kernels.cpu.simd import LANES
from inference.kernels.cpu.staging import Staged
from inference.runners.cpu.graph import (
    ATTENTION,
    CACHING,
    COLUMN_BITS,
    CONSTANT,
    GIVEN,
    LOOK_UP,
    PRODUCT,
    SELECT,
    Graph,
    Node,
    nodes_of,
    refs_of,
)

# Takes a layer's index, the rows of its queries, keys and values, and those of its result.
AttentionOps = Callable[[int, list[ndarray], ndarray], list[Op]]
# Takes a convolution's or a scan's detail, the rows of its inputs, and those of its result.
StateOp = Callable[[Any, list[ndarray], ndarray], Op]
# Takes a product's weights, its inputs in floats, its result, and whether those are the sampled rows.
AdapterOps = Callable[[Packed, ndarray, ndarray, bool], list[Op]]
NOT_STAGED = Staged(0, np.empty((0, 0), np.float32), np.empty((0, 0), np.int16), np.empty(0, np.uint8))


@dataclass
class Phase:
    """Instructions that one op runs, or a single node of another kind."""

    nodes: list[int]
    is_sampled: bool
    instructions: ndarray | None = None  # whose places have a ref for their address


class Lowered(NamedTuple):
    program: Program
    logits: ndarray  # a row for each sampled row
    choices: list[tuple[ndarray, bool]]  # the rows of each top-k's indexes, and whether they are the sampled rows
    given: dict[str, ndarray]  # the rows that the runner writes, by name. They are padded


class Schedule:
    """All of the lowering that does not depend on the size of a step."""

    def __init__(self, graph: Graph, logits: ndarray) -> None:
        self._graph, self._nodes, self._vocabulary = graph, graph.nodes, len(logits)
        self._one = graph.scalar(1)
        (self._logits,), self._choices = nodes_of(logits), [nodes_of(refs)[0] for refs in graph.choices]
        self._kept = {self._logits, *self._choices}
        graph.fuse(self._kept)
        self._inputs = [node.inputs() for node in self._nodes]
        self._phases = list(self._into_phases(self._needed()))
        for phase in self._phases:
            if self._nodes[phase.nodes[0]].is_instruction or self._nodes[phase.nodes[0]].code == SELECT:
                phase.instructions = np.concatenate([self._encode(number) for number in phase.nodes])

    def count_weight_bytes(self) -> int:
        """What a step of one token reads."""
        products = (self._nodes[phase.nodes[0]] for phase in self._phases)
        return sum(
            node.detail.weights.data[0].nbytes * max(1, _top_of(node)) for node in products if node.code == PRODUCT
        )

    def lower(
        self,
        threads: int,
        tokens: int,
        attention_ops: AttentionOps,
        state_op: StateOp,
        adapter_ops: AdapterOps | None = None,
    ) -> Lowered:
        slabs, work, ops = Slabs(), Workspace(threads, tokens, zeros), list[Op]()
        memory, places = self._allocate(threads, tokens, slabs)

        def staged_for(packed: Packed) -> Staged:
            return work.staged(replace(packed, forms=packed.forms | {"floats"}) if adapter_ops else packed)

        for phase in self._phases:
            last = self._nodes[phase.nodes[-1]]
            if phase.instructions is not None:
                staged = staged_for(last.detail) if last.code == Code.STAGE else NOT_STAGED
                instructions = _located(phase.instructions, places)
                own = [Op(rows.run_rows, rows.Rows(instructions, int(last.code == SELECT), staged))]
            else:
                out, inputs = memory[phase.nodes[0]], [memory[nodes_of(refs)[0]] for refs in last.operands]
                if last.code == ATTENTION:
                    own = attention_ops(last.detail, inputs, out)
                elif last.code in CACHING:
                    own = [state_op(last.detail, inputs, out)]
                elif last.code == LOOK_UP:
                    own = [look_up_op(last.detail, inputs[0], out)]
                elif top := _top_of(last):
                    stride = last.detail.inputs * (len(last.operands[0]) > last.detail.inputs)
                    own = [
                        *work.stage(last.detail, inputs[0], inputs[1], top, stride),
                        work.multiply(last.detail, out, top),
                    ]
                else:
                    own = [work.multiply(last.detail, out)]
                    if adapter_ops:
                        own += adapter_ops(last.detail, staged_for(last.detail).floats, out, phase.is_sampled)
            ops += (op._replace(is_sampled=phase.is_sampled) for op in own)
        sampled = {number for phase in self._phases if phase.is_sampled for number in phase.nodes}
        choices = [(memory[number][:, : self._nodes[number].size], number in sampled) for number in self._choices]
        given = {node.detail: memory[number] for number, node in enumerate(self._nodes) if node.code == GIVEN}
        return Lowered(Program(ops, memory), memory[self._logits][:, : self._vocabulary], choices, given)

    def _needed(self) -> list[int]:
        needed = self._kept | {number for number, node in enumerate(self._nodes) if node.code in CACHING}
        for number in reversed(range(len(self._nodes))):
            if number in needed:
                needed |= self._inputs[number]
        return [number for number in sorted(needed) if self._nodes[number].code not in (CONSTANT, GIVEN)]

    def _into_phases(self, order: list[int]) -> Iterator[Phase]:
        """After the last layer with a cache no token affects another, so only the sampled rows go on."""
        cut = 1 + max(at for at, number in enumerate(order) if self._nodes[number].code in CACHING)
        yield from self._grouped(order[:cut], False)
        yield Phase(self._select(set(order[:cut]), order[cut:]), True)
        yield from self._grouped(order[cut:], True)

    def _grouped(self, order: list[int], is_sampled: bool) -> Iterator[Phase]:
        start = 0
        for end, number in enumerate(order, 1):
            node, following = self._nodes[number], self._nodes[order[end % len(order)]]
            if end == len(order) or node.code == Code.STAGE or not (node.is_instruction and following.is_instruction):
                yield Phase(order[start:end], is_sampled)
                start = end

    def _select(self, earlier: set[int], later: list[int]) -> list[int]:
        """Adds a copy of the sampled rows of each earlier value that the later nodes read, and makes them read that."""
        crossing = sorted(earlier & set().union(*(self._inputs[number] for number in later)))
        moves = np.zeros(len(self._nodes), np.int64)
        for number in crossing:
            size, moves[number] = self._nodes[number].size, len(self._nodes) - number
            self._graph.add(SELECT, [refs_of(number, size)], size)
            self._inputs.append({number})
        for number in later:
            node = self._nodes[number]
            node.operands = [refs + (moves[refs >> COLUMN_BITS] << COLUMN_BITS) for refs in node.operands]
            self._inputs[number] = node.inputs()
        return [number + int(moves[number]) for number in crossing]

    def _encode(self, number: int) -> ndarray:
        """The instructions of a node. It takes several if its chunks are not evenly spaced, as in RoPE's two halves."""
        node = self._nodes[number]
        operands = node.operands + [self._one] * (3 - len(node.operands))
        steps = [int(len(refs) > 1 and refs[1] != refs[0]) for refs in operands]
        width, total = node.width or node.size, len(operands[0]) if node.width else node.size
        for refs, step in zip(operands, steps, strict=True):
            if len(refs) > 1 and not node.width:
                width = math.gcd(width, int(np.gcd.reduce(np.flatnonzero(refs[1:] - refs[:-1] != step) + 1)))
        chunks = total // width
        starts = np.empty((4, chunks), np.int64)
        starts[0] = refs_of(number, node.size)[:: node.size // chunks]
        for at, refs in enumerate(operands, 1):
            starts[at] = refs[::width]
        period = next(size for size in range(1, chunks + 1) if chunks % size == 0 and _is_even(starts, size))
        instructions = np.zeros((period, 5, 5), np.int64)
        code = Code.MULTIPLY if node.code == SELECT else node.code
        instructions[:, 0, :4] = code, width, chunks // period, 0 if code == Code.STAGE else node.detail
        instructions[:, 1:, rows.ADDRESS], instructions[:, 2:, rows.STEP] = starts[:, :period].T, steps
        if period < chunks:
            instructions[:, 1:, rows.PER_CHUNK] = 4 * (starts[:, period : 2 * period] - starts[:, :period]).T
        return instructions

    def _allocate(self, threads: int, tokens: int, slabs: Slabs) -> tuple[dict[int, ndarray], ndarray]:
        """Returns each value's memory, and its ADDRESS, PER_ROW and PER_THREAD.

        A value that only its own phase reads has a row for each thread, and any other a row for each token. Memory is
        used again once its last reader is done, so a step works in the same few buffers for every layer.
        """
        memory, places = dict[int, ndarray](), np.zeros((len(self._nodes), 3), np.int64)
        for number, node in enumerate(self._nodes):
            if node.code == CONSTANT:
                memory[number] = slabs.zeros(node.detail.shape, np.float32)
                memory[number][:], places[number, 0] = node.detail, memory[number].ctypes.data
            elif node.code == GIVEN:
                memory[number] = zeros((tokens, round_up(node.size, LANES)), np.float32)
                places[number, :2] = memory[number].ctypes.data, memory[number].strides[0]
        phase_of = {number: at for at, phase in enumerate(self._phases) for number in phase.nodes}
        last_reader = {source: number for number in phase_of for source in self._inputs[number]}
        free: dict[tuple[bool, int], list[ndarray]] = defaultdict(list)
        for at, phase in enumerate(self._phases):
            done = []
            for number in phase.nodes:
                is_local = number not in self._kept and phase_of[last_reader.get(number, number)] == at
                is_local &= phase.instructions is not None
                # The padding keeps rows from being a power of two apart, where they would evict each other.
                width = round_up(self._nodes[number].size, COLUMNS) + LANES * (number != self._logits)
                if not (spare := free[is_local, width]):
                    spare.append(
                        slabs.zeros((threads, width), np.float32) if is_local else zeros((tokens, width), np.float32)
                    )
                memory[number] = spare.pop()
                places[number, 0], places[number, 1 + is_local] = memory[number].ctypes.data, 4 * width
                for source in self._inputs[number] - self._kept:
                    if last_reader[source] == number and source in phase_of:
                        if places[source, rows.PER_THREAD]:
                            free[True, memory[source].shape[1]].append(memory[source])
                        else:
                            done.append(memory[source])
            for buffer in done:
                free[False, buffer.shape[1]].append(buffer)
        return memory, places


def _top_of(product: Node) -> int:
    return len(product.operands[1]) if len(product.operands) > 1 else 0


def _is_even(starts: ndarray, period: int) -> bool:
    """Whether each chunk is in the same value as the one a period before it, and always as far from that."""
    if period == starts.shape[1]:
        return True
    runs = starts.reshape(len(starts), -1, period)
    distances = runs[:, 1:] - runs[:, :-1]
    return bool((distances == distances[:, :1]).all() and np.abs(distances).max() < 2 ** (COLUMN_BITS - 1))


def _located(instructions: ndarray, places: ndarray) -> ndarray:
    located, refs = instructions.copy(), instructions[:, 1:, rows.ADDRESS]
    located[:, 1:, :3] = places[refs >> COLUMN_BITS]
    located[:, 1:, rows.ADDRESS] += 4 * (refs & (2**COLUMN_BITS - 1))
    return located
