"""Runs one compiled kernel on several threads, with work stealing and without locks.

Every thread runs the whole kernel, which is a series of phases. A phase is a number of independent tasks, which a
thread computes in a loop: `while next_task(...)`. Each thread starts on its own range of them, and then steals from the
others. A phase ends when its tasks are done, not when all threads arrive, so a thread that starts late delays nothing.

If the system deschedules a thread in the middle of a task, another thread computes that task too. So a task works in
its thread's scratch space, and writes shared memory only after `commit` has returned True, which it does only once.
A thread counts a task as done with release ordering, and reads the counts with acquire ordering. That makes a phase's
results visible to the next phase on weakly ordered processors such as Arm, too.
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

SPIN_LIMIT = 200_000  # reads of a counter (about 0.1 ms) before a waiting thread takes over a task or sleeps
SLEEP_MICROSECONDS = 30
LINE_WORDS = 16  # each thread's counters have a cache line of their own

# Indexes of a thread's shared counters in one phase: tasks taken from its range, tasks that it has finished, 1 + the
# uncommitted task that it is running (or 0), and tries by other threads to take that task over.
TAKEN, DONE, RUNNING, TAKEOVERS = range(4)
# Indexes of a thread's private state. STARTER is the thread that first took the current task.
TASK, STARTER, PHASE, COMMITTED = range(4)


class ThreadState(NamedTuple):
    """What one thread needs to know during one call of a kernel."""

    number: int
    progress: ndarray  # [phases, threads, counters], shared by all threads
    state: ndarray


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        # Each thread has its own executor, so that a late thread never shares its scratch space with the next call.
        self._workers = [ThreadPoolExecutor(1, thread_name_prefix="kernel") for _ in range(threads - 1)]

    def run(self, kernel: Callable[..., None], phases: int, *arguments: Any) -> None:
        """Calls kernel(thread, *arguments) on every thread, this one included. Returns when all tasks are done."""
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
    """Like `next_task`, but commits the task at once, so that it can write shared memory from its start."""
    while next_task(thread, tasks):
        if commit(thread):
            return True
    return False


@inner
def next_task(thread: ThreadState, tasks: int) -> bool:
    """Sets thread.state[TASK] to one of the phase's `tasks`. Once all are done, ends the phase and returns False."""
    counters, state = thread.progress[thread.state[PHASE]], thread.state
    threads = len(counters)
    if state[COMMITTED]:  # this thread has now written its previous task's result
        state[COMMITTED] = 0
        _atomic_add(counters[thread.number], DONE, 1)
    for offset in range(threads):  # its own range first, and then the others'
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
    """Returns True for the first thread to commit the current task. That thread must then write the result."""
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
    """Returns the previous value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _address(context, builder, signature, arguments), arguments[2], "acq_rel")

    return types.int32(counters, types.intp, types.int32), emit


@intrinsic
def _atomic_clear(typing: Any, counters: Any, which: Any, expected: Any) -> Any:
    """Sets the counter to 0 if it has the expected value, and returns whether it did."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, zero = _address(context, builder, signature, arguments), ir.IntType(32)(0)
        return builder.extract_value(builder.cmpxchg(address, arguments[2], zero, "acq_rel", "acquire"), 1)

    return types.boolean(counters, types.intp, types.int32), emit


@intrinsic
def _sleep(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        call(builder, "usleep", ir.IntType(32), ir.IntType(32)(SLEEP_MICROSECONDS))

    return types.void(), emit
