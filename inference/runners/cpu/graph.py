"""What a model computes for one token, as a list of nodes. Each node's value is a flat row of floats.

A node reads `refs`: an int64 array with, for each number that it takes, the node that made it and its column there. So
views, slices and concatenations are no nodes. They only rearrange refs.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.rows import Code

COLUMN_BITS = 32
# The kinds of node beside the instructions of `rows`. Each but the first is an op of its own, and reads whole rows.
CONSTANT, LOOK_UP, PRODUCT, ATTENTION, SELECT = "constant", "look-up", "product", "attention", "select"
CONVOLUTION, SCAN = "convolution", "scan"
CACHING = ATTENTION, CONVOLUTION, SCAN  # later tokens depend on these, so they run on every token
GIVEN = "given"  # a row for each token, which the runner writes before the step
ACTIVATIONS = Code.SILU, Code.GELU_TANH, Code.GELU, Code.SIGMOID, Code.TANH


class UntraceableError(Exception):
    """The model does something that a program cannot."""


@dataclass
class Node:
    code: Code | str
    operands: list[ndarray]  # refs
    size: int
    detail: Any = 0  # a constant's numbers, a product's weights, a layer's index, or an instruction's DETAIL
    width: int = 0  # of the chunks, for an instruction that takes them whole

    @property
    def is_instruction(self) -> bool:
        return isinstance(self.code, Code)

    def inputs(self) -> set[int]:
        return {number for refs in self.operands for number in nodes_of(refs)}


def refs_of(number: int, size: int) -> ndarray:
    return np.arange(number << COLUMN_BITS, (number << COLUMN_BITS) + size)


def nodes_of(refs: ndarray) -> list[int]:
    numbers = refs >> COLUMN_BITS
    return [int(numbers[0])] if (numbers == numbers[0]).all() else np.unique(numbers).tolist()


class Graph:
    """In the methods, an operand may also be a number."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.choices: list[ndarray] = []  # the refs of the indexes that each top-k finds
        self._scalars: dict[float, ndarray] = {}

    def add(self, code: Code | str, operands: list[ndarray], size: int, detail: Any = 0, width: int = 0) -> ndarray:
        self.nodes.append(Node(code, operands, size, detail, width))
        return refs_of(len(self.nodes) - 1, size)

    def constant(self, values: ndarray, size: int | None = None) -> ndarray:
        """Returns the refs of its first `size` numbers, or of all."""
        return self.add(CONSTANT, [], size or values.size, np.asarray(values, np.float32).ravel())

    def scalar(self, value: float) -> ndarray:
        if value not in self._scalars:
            self._scalars[value] = self.constant(np.array(value))
        return self._scalars[value]

    def map(self, code: Code, *operands: ndarray | float, detail: int = 0) -> ndarray:
        """An elementwise instruction. A single number goes with every element of the other operands."""
        refs = [each if isinstance(each, ndarray) else self.scalar(each) for each in operands]
        return self.add(code, refs, max(map(len, refs)), detail)

    def multiply(self, left: ndarray | float, right: ndarray | float) -> ndarray:
        return left if isinstance(left, ndarray) and self._is_one(right) else self.map(Code.MULTIPLY, left, right)

    def plus(self, left: ndarray | float, right: ndarray | float, factor: float = 1) -> ndarray:
        return self.map(Code.MULTIPLY_ADD, right, factor, left)

    def reduce(self, code: Code, refs: ndarray, width: int, outputs: int = 1) -> ndarray:
        """An instruction that makes `outputs` numbers of each `width`."""
        return self.add(code, [self.in_runs(refs, width)], len(refs) // width * outputs, outputs, width)

    def sum(self, refs: ndarray, width: int) -> ndarray:
        columns = refs.reshape(-1, width).T
        if _is_in_runs(refs, width) or width > len(columns[0]):
            return self.reduce(Code.DOT, refs, width)
        total = columns[0].copy()  # as for the results of a token's experts, which are a few long rows
        for column in columns[1:]:
            total = self.plus(total, column.copy())
        return total

    def in_runs(self, refs: ndarray, width: int) -> ndarray:
        """Copies the numbers unless each `width` of them are consecutive in memory."""
        return refs if _is_in_runs(refs, width) else self.map(Code.MULTIPLY, refs)

    def as_row(self, refs: ndarray) -> ndarray:
        """Copies the numbers unless they are the start of a node's row."""
        number = int(refs[0] >> COLUMN_BITS)
        is_row = self.nodes[number].code != CONSTANT and np.array_equal(refs, refs_of(number, len(refs)))
        return refs if is_row else self.map(Code.MULTIPLY, refs)

    def fuse(self, kept: set[int]) -> None:
        """Folds an instruction into the only one that reads it, if one instruction can do both.

        That makes a norm three passes over its row, and a gate or an addition to the residual one.
        """
        readers = Counter(number for node in self.nodes for refs in node.operands for number in nodes_of(refs))
        readers.update(kept)
        for node in self.nodes:
            if node.code not in (Code.MULTIPLY, Code.MULTIPLY_ADD, Code.DOT):
                continue
            for at, refs in enumerate(node.operands):
                number = int(refs[0] >> COLUMN_BITS)
                source, others = self.nodes[number], node.operands[:at] + node.operands[at + 1 :]
                is_whole = readers[number] == 1 and np.array_equal(refs, refs_of(number, source.size))
                if is_whole and (node.width or source.size == node.size) and self._fold(source, node, others):
                    break

    def _fold(self, source: Node, node: Node, others: list[ndarray]) -> bool:
        is_product = source.code == Code.MULTIPLY and len(source.operands) == 2
        is_activation = source.code in ACTIVATIONS and len(source.operands) == 1
        if node.code == Code.MULTIPLY and len(others) == 1 and (is_product or is_activation):
            node.code, node.operands = source.code, source.operands + others
        elif node.code == Code.MULTIPLY_ADD and is_product and self._is_one(node.operands[1]):
            node.operands = [*source.operands, others[0] if others[1] is node.operands[1] else others[1]]
        elif node.code == Code.DOT and is_product and all(_is_run(each, source, node) for each in source.operands):
            node.operands = source.operands
        else:
            return False
        return True

    def _is_one(self, operand: ndarray | float) -> bool:
        return operand is self._scalars.get(1) if isinstance(operand, ndarray) else operand == 1


def _is_run(refs: ndarray, source: Node, node: Node) -> bool:
    return len(refs) == source.size and _is_in_runs(refs, node.width)


def _is_in_runs(refs: ndarray, width: int) -> bool:
    runs = refs.reshape(-1, width)
    return bool((runs[:, 1:] - runs[:, :-1] == 1).all())
