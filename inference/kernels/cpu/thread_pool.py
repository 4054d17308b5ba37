"""Threads that go through the phases of one compiled call together.

A phase is a count of tasks. Each thread has its own run of them, and then takes what the others have not begun.
Nobody waits for a thread, only for tasks, so one that starts late or never holds nothing up. When one loses its core
in the middle of a task, another computes that task too, and the first to commit writes the result.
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

SPIN_LIMIT = 200_000  # looks at a counter, which take about 0.1 ms
SLEEP_MICROSECONDS = 30
LINE_WORDS = 16  # each thread's counters have a cache line of their own

# A thread's counters in a phase. OPEN is 1 + the task that it has begun and that nobody has committed, or else 0.
TAKEN, DONE, RUNNING, TAKEOVERS = range(4)
# What a thread keeps to itself. HOLDER is the thread that first began its task.
TASK, STARTER, PHASE, COMMITTED = range(4)


class ThreadState(NamedTuple):
    """One thread's place in a call."""

    number: int
    progress: ndarray  # [phases, threads, counters]
    state: ndarray


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        # One for each seat: a late thread may still be using that seat's scratch space when the next call begins.
        self._workers = [ThreadPoolExecutor(1, thread_name_prefix="kernel") for _ in range(threads - 1)]

    def run(self, kernel: Callable[..., None], phases: int, *arguments: Any) -> None:
        """Calls kernel(seat, *arguments) on every thread. It may write shared memory only in a committed task."""
        progress = np.zeros((phases, self.threads, LINE_WORDS), np.int32)
        states = np.zeros((self.threads, LINE_WORDS), np.int64)
        for number, worker in enumerate(self._workers, 1):
            worker.submit(kernel, ThreadState(number, progress, states[number]), *arguments)
        kernel(ThreadState(0, progress, states[0]), *arguments)


@cache
def shared_pool() -> ThreadPool:
    return ThreadPool(torch.get_num_threads())


@inner
def next_exclusive_task(thread: ThreadState, tasks: int) -> bool:
    """Like `attempt`, for tasks that write from their start."""
    while next_task(thread, tasks):
        if commit(thread):
            return True
    return False


@inner
def next_task(thread: ThreadState, tasks: int) -> bool:
    """Puts a task of this phase in the seat's state. False once all of them are done, which begins the next phase."""
    counters, state = thread.progress[thread.state[PHASE]], thread.state
    threads = len(counters)
    if state[COMMITTED]:
        state[COMMITTED] = 0
        _atomic_add(counters[thread.number], DONE, 1)
    for offset in range(threads):
        owner = (thread.number + offset) % threads
        begin, end = owner * tasks // threads, (owner + 1) * tasks // threads
        if begin + _atomic_load(counters[owner], TAKEN) < end:
            state[TASK], state[STARTER] = begin + _atomic_add(counters[owner], TAKEN, 1), thread.number
            if state[TASK] < end:
                _atomic_add(counters[thread.number], RUNNING, state[TASK] + 1)
                return True
    spins = 0
    while _count_done(counters) < tasks:
        spins += threads
        if spins > SPIN_LIMIT:
            for starter in range(threads):
                state[TASK], state[STARTER] = _atomic_load(counters[starter], RUNNING) - 1, starter
                if state[TASK] >= 0 and _atomic_add(counters[starter], TAKEOVERS, 1) == 0:
                    return True
            _sleep()
    state[PHASE] += 1
    return False


@inner
def commit(thread: ThreadState) -> bool:
    """Whether this thread is the one to write its task's result."""
    state = thread.state
    state[COMMITTED] = _atomic_clear(thread.progress[state[PHASE], state[STARTER]], RUNNING, state[TASK] + 1)
    return state[COMMITTED] == 1


@inner
def _count_done(counters: ndarray) -> int:
    done = 0
    for thread in range(len(counters)):
        done += _atomic_load(counters[thread], DONE)
    return done


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def _atomic_load(typing: Any, counters: Any, which: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, arguments), "acquire", 4)

    return types.int32(counters, types.intp), emit


@intrinsic
def _atomic_add(typing: Any, counters: Any, which: Any, amount: Any) -> Any:
    """Returns the value before."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _address(context, builder, signature, arguments), arguments[2], "acq_rel")

    return types.int32(counters, types.intp, types.int32), emit


@intrinsic
def _atomic_clear(typing: Any, counters: Any, which: Any, expected: Any) -> Any:
    """Only if it has the expected value. Returns whether it had."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, zero = _address(context, builder, signature, arguments), ir.IntType(32)(0)
        return builder.extract_value(builder.cmpxchg(address, arguments[2], zero, "acq_rel", "acquire"), 1)

    return types.boolean(counters, types.intp, types.int32), emit


@intrinsic
def _sleep(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        call(builder, "usleep", ir.IntType(32), ir.IntType(32)(SLEEP_MICROSECONDS))

    return types.void(), emit
