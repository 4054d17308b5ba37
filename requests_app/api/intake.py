"""Limits how many parsed bodies wait to be admitted. One can take 30 times the memory of its text."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

from requests_app.admission.fetching import shared_place
from requests_app.core.budgets import Budget
from requests_app.core.fair_queue import owner

SMALL_BYTES = 2**16
HUGE_BYTES = 2**21

# A user's small and large bodies are counted apart, so that the small ones need not wait for all the large ones.
_small = Budget(16)
_large = Budget(1)
_huge = asyncio.Semaphore(2)  # for all users together; each has at most one body waiting for it


@asynccontextmanager
async def turn(size: int) -> AsyncIterator[None]:
    """Waits until the current user may parse a body of this size. Drop the parsed body before the block ends."""
    async with AsyncExitStack() as held:
        claim = await (_small if size <= SMALL_BYTES else _large).claim(owner.get()).wait()
        held.callback(claim.release)
        if size > HUGE_BYTES:
            await _huge.acquire()
            place = held.enter_context(ExitStack())
            place.callback(_huge.release)
            shared_place.set(place.close)
        yield
