"""Threads that go through the phases of one compiled call together.

A phase is a count of tasks. Each thread has its own run of them, and then takes what the others have not begun.
Nobody waits for a thread, only for tasks that are under way, so one that starts late or never holds nothing up.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from inference.kernels.cpu.simd import call
from inference.kernels.cpu.target import inner

SPINS = 100_000  # looks at a counter, about 30 µs. After that its thread has lost its core, and may need this one.
NAP_MICROSECONDS = 30
COUNTER_WORDS = 16  # each counter has a cache line of its own


class Seat(NamedTuple):
    """One thread's place in a call."""

    number: int
    board: ndarray  # [phases, threads + 1, COUNTER_WORDS]: the tasks taken from each thread's run, then all those done
    progress: ndarray  # its phase, and the tasks that it has taken in it
    task: ndarray  # one number


class Crew:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = ThreadPoolExecutor(threads, thread_name_prefix="kernel")

    def run(self, kernel: Callable[..., None], phases: int, *arguments: Any) -> None:
        """Calls kernel(seat, *arguments) on every thread. It may write only between `take` and the next `take`."""
        board = np.zeros((phases, self.threads + 1, COUNTER_WORDS), np.int32)
        own = np.zeros((self.threads, COUNTER_WORDS), np.int64)
        seats = [Seat(number, board, words[:2], words[2:3]) for number, words in enumerate(own)]
        for seat in seats[1:]:
            self._helpers.submit(kernel, seat, *arguments)
        kernel(seats[0], *arguments)


@cache
def shared_crew() -> Crew:
    return Crew(torch.get_num_threads())


@inner
def take(seat: Seat, tasks: int) -> bool:
    """Puts a task of this phase in `seat.task`. False once all of them are done, which begins the next phase."""
    counters = seat.board[seat.progress[0]]
    threads = len(counters) - 1
    for turn in range(threads):
        owner = (seat.number + turn) % threads
        begin, end = owner * tasks // threads, (owner + 1) * tasks // threads
        if begin + _peek(counters[owner]) < end:
            task = begin + _add(counters[owner], 1)
            if task < end:
                seat.progress[1] += 1
                seat.task[0] = task
                return True
    if seat.progress[1]:
        _add(counters[threads], seat.progress[1])
    looks = 0
    while _peek(counters[threads]) < tasks:
        looks += 1
        if looks > SPINS:
            _nap()
    seat.progress[0] += 1
    seat.progress[1] = 0
    return False


@intrinsic
def _peek(typing: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(context.make_array(counter)(context, builder, arguments[0]).data, "acquire", 4)

    return types.int32(counter), emit


@intrinsic
def _add(typing: Any, counter: Any, amount: Any) -> Any:
    """Returns the value before."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", address, arguments[1], "acq_rel")

    return types.int32(counter, types.int32), emit


@intrinsic
def _nap(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        call(builder, "usleep", ir.IntType(32), ir.IntType(32)(NAP_MICROSECONDS))

    return types.void(), emit
