"""Limits how much of something each user holds at once. Use it only on the event loop."""

import asyncio
import math
from collections import Counter
from collections.abc import Hashable

from inference.interface.fair_queue import FairQueue


class Limiter:
    """Each owner may hold `share` of something, and all together `total`. An owner's claims are granted in order.

    An owner who holds nothing is never kept waiting, however large the claim and whatever the others hold.
    """

    def __init__(self, share: float, total: float = math.inf) -> None:
        self.share, self._total = share, total
        self._held: Counter[Hashable] = Counter()
        self._held_by_all = 0
        self._waiting: FairQueue[Claim] = FairQueue()

    def claim(self, owner: Hashable, size: int = 1) -> "Claim":
        claim = Claim(self, owner, size)
        if self._waiting.first_of(owner) is None and self._fits(claim):
            self._grant(claim)
        else:
            claim.ticket = self._waiting.push(owner, claim)
        return claim

    def _grant(self, claim: "Claim") -> None:
        self._add(claim.owner, claim.size)
        claim.granted.set()

    def _fits(self, claim: "Claim | None") -> bool:
        assert claim
        held = self._held[claim.owner]
        return not held or (held + claim.size <= self.share and self._held_by_all + claim.size <= self._total)

    def _add(self, owner: Hashable, size: int) -> None:
        self._held[owner] += size
        self._held_by_all += size
        if not self._held[owner]:
            del self._held[owner]

    def _shrink(self, claim: "Claim", size: int) -> None:
        if claim.granted.is_set():
            self._add(claim.owner, size - claim.size)
        elif not size:
            self._waiting.remove(claim.owner, claim.ticket)
        claim.size = size
        while found := self._waiting.pop(lambda owner: self._fits(self._waiting.first_of(owner))):
            owner, waiting = found
            self._waiting.charge(owner, waiting.size)
            self._grant(waiting)


class Claim:
    def __init__(self, limiter: Limiter, owner: Hashable, size: int) -> None:
        self._limiter, self.owner, self.size = limiter, owner, size
        self.granted = asyncio.Event()
        self.ticket = 0  # in the queue, if it has had to wait

    def shrink(self, size: int) -> None:
        if size < self.size:
            self._limiter._shrink(self, size)

    def release(self) -> None:
        """Gives back what was granted, or withdraws a claim that still waits. It may be called again."""
        self.shrink(0)

    async def wait(self) -> "Claim":
        try:
            await self.granted.wait()
        except asyncio.CancelledError:
            self.release()
            raise
        return self
