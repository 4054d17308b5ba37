"""Bounds, in bytes, what a web process holds in memory on its way to clients."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

USER_BYTES = 192 * 2**20  # for all of one user's large replies together


class TooLargeError(Exception):
    pass


class Meter:
    """Adds up the size of everything that is read for one reply, before it is parsed."""

    def __init__(self, most: float = math.inf) -> None:
        self.total = 0
        self.largest = 0
        self._most = most

    @property
    def room(self) -> float:
        return self._most - self.total

    def count(self, size: int) -> None:
        self.total, self.largest = self.total + size, max(self.largest, size)
        if self.total > self._most:
            raise TooLargeError


class Reservation:
    """The memory that one reply holds, out of its user's share. Use it only on the event loop."""

    def __init__(self, user: int) -> None:
        self.size = 0
        self._account = _accounts.setdefault(user, _Account())

    @asynccontextmanager
    async def permit(self) -> AsyncIterator[None]:
        """Waits until the reply may read more. Call `resize` inside the block, with what the reply then holds."""
        account, granted = self._account, asyncio.Event()
        account.waiting[self] = granted
        try:
            account.grant()
            await granted.wait()
            yield
        finally:
            del account.waiting[self]
            account.is_busy &= not granted.is_set()
            account.grant()

    def resize(self, size: int) -> None:
        self._account.held += size - self.size
        self.size = size
        self._account.grant()


class _Account:
    """Gives one of a user's replies a permit at a time, while the others hold less than the limit.

    The reply that had the last permit can always have another, so replies that wait cannot block each other for ever.
    """

    def __init__(self) -> None:
        self.held = 0
        self.is_busy = False
        self.waiting: dict[Reservation, asyncio.Event] = {}

    def grant(self) -> None:
        for reservation, granted in () if self.is_busy else self.waiting.items():
            if self.held - reservation.size < USER_BYTES:
                self.is_busy = True
                granted.set()
                return


_accounts: WeakValueDictionary[int, _Account] = WeakValueDictionary()
