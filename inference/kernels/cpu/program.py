"""A table of ops that one compiled loop runs, on every thread of the pool.

An op is one phase of `thread_pool`. It is a function of (thread, batch, rows, pointer), where `pointer[0]` is a named
tuple of arrays and numbers. Each function is compiled on its own for the types in that tuple, when a program first
needs it, and the loop calls it by its address. So no model has code of its own, and none waits for ops that it lacks.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numpy import ndarray

from inference.kernels.cpu.simd import call_address
from inference.kernels.cpu.target import compile_callable, entry
from inference.kernels.cpu.thread_pool import ThreadPool, ThreadState
from inference.scheduler.metadata import BatchMetadata

_TABLES = "query_tiles", "state_spans", "image_marks"  # the arrays that have two dimensions
_EMPTY = {name: np.empty((0, 0) if name in _TABLES else 0, np.int64) for name in BatchMetadata._fields}
NO_BATCH = BatchMetadata(**_EMPTY)  # for ops that read none
_THREAD = ThreadState(0, np.empty((0, 0, 0), np.int32), np.empty(0, np.int64))
_COMPILED: dict[tuple[Any, ...], Any] = {}


class Op(NamedTuple):
    function: Callable[..., None]
    arguments: tuple[Any, ...]  # its arrays are contiguous
    is_sampled: bool = False  # whether it runs on the sampled rows, and not on a row for each token


class Program:
    def __init__(self, ops: Sequence[Op], memory: Any = None) -> None:
        """`memory` is whatever the ops refer to only by address."""
        self._owned, words, table = (ops, memory), list[int](), []
        for op in ops:
            start, key = len(words), list[Any]([op.function])
            _flatten(op.arguments, words, key)
            table.append((_compiled(op, tuple(key)).address, 8 * start, op.is_sampled))
        self._words, self._table = np.array(words, np.int64), np.array(table, np.int64)
        self._table[:, 1] += self._words.ctypes.data

    def run(self, pool: ThreadPool, rows: int, sampled: int = 0, batch: BatchMetadata = NO_BATCH) -> None:
        # A thread may still be reading when this returns. It holds the bound method, and so keeps the memory alive.
        pool.run(self._run_thread, len(self._table), batch, (rows, sampled))

    def _run_thread(self, thread: ThreadState, batch: BatchMetadata, rows: tuple[int, int]) -> None:
        _run(thread, self._table, batch, rows)


@entry
def _run(thread: ThreadState, table: ndarray, batch: BatchMetadata, rows: tuple[int, int]) -> None:
    for op in range(len(table)):
        call_address(table[op, 0], (thread, batch, rows[table[op, 2]], table[op, 1]))


def _compiled(op: Op, key: tuple[Any, ...]) -> Any:
    if key not in _COMPILED:
        thread, batch, arguments = map(numba.typeof, (_THREAD, NO_BATCH, op.arguments))
        _COMPILED[key] = compile_callable(op.function, (thread, batch, types.intp, types.CPointer(arguments)))
    return _COMPILED[key]


def _flatten(value: Any, words: list[int], key: list[Any]) -> None:
    """Appends the value as Numba lays it out in memory to `words`, and what decides its Numba type to `key`."""
    if isinstance(value, ndarray):
        assert value.flags.c_contiguous
        # The first two are the array's owners, which kernels do not track.
        words += 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        key += value.dtype, value.ndim
        return
    key.append(type(value))
    if isinstance(value, tuple):
        for each in value:
            _flatten(each, words, key)
    else:
        assert type(value) in (int, float)
        words += struct.unpack("q", struct.pack("d", value)) if isinstance(value, float) else [value]
