"""Lets the calls that are prepared together share what they read, such as their keys and the list of engines.

A batch starts only after all of its calls have arrived. So each call sees every change that was committed before it was
sent, in whichever process, and nothing has to be invalidated.
"""

import time
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

FRESH_SECONDS = 0.1  # A call that has waited behind slow ones reads again.


class SharedReads:
    """Any thread may use it. Two that want the same value at once both read it, so that neither waits for the other."""

    def __init__(self) -> None:
        self.credentials: frozenset[str] = frozenset()  # of all the calls
        self._values: dict[Hashable, Any] = {}
        self._stale_at = 0.0

    def get(self, read: Callable[..., T], arguments: tuple[Hashable, ...]) -> T:
        if (now := time.monotonic()) > self._stale_at:
            self._values, self._stale_at = {}, now + FRESH_SECONDS
        values, key = self._values, (read, arguments)
        if key not in values:
            values[key] = read(*arguments)
        return values[key]


current: ContextVar[SharedReads | None] = ContextVar("shared reads", default=None)


def shared(read: Callable[..., T], *arguments: Hashable) -> T:
    """Calls `read`, unless another call of the current batch has. Do not change what it returns."""
    reads = current.get()
    return reads.get(read, arguments) if reads else read(*arguments)
