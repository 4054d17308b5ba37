"""Shares the server's memory and its event loop among users."""

import asyncio
from collections.abc import Hashable

from requests_app.core.limiters import Claim, Limiter

MEGABYTE = 2**20
SMALL_BYTES = 2**14  # a body or a websocket message of this size is read without a claim
WAIT_SECONDS = 20  # how long a larger one may wait for its claim
PERMIT_SECONDS = 0.05


class Permit:
    """The right to start a call, or to handle a websocket message. It ends by itself after PERMIT_SECONDS.

    So it limits how much work one owner puts on the event loop at once, and not how many calls may stay open.
    """

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._timer = asyncio.get_running_loop().call_later(PERMIT_SECONDS, claim.release)

    @classmethod
    async def take(cls, limiter: Limiter, owner: Hashable) -> "Permit":
        return cls(await limiter.claim(owner).wait())

    def end(self) -> None:
        self._timer.cancel()
        self._claim.release()


unread_input = Limiter(64 * MEGABYTE, 256 * MEGABYTE)  # large bodies and messages, until the application has read them
uploads = Limiter(512 * MEGABYTE, 2048 * MEGABYTE)  # files, on the disk until the application has stored them
replies_on_disk = Limiter(1024 * MEGABYTE, 4096 * MEGABYTE)  # large replies, until their clients have read them
replies_in_memory = Limiter(64 * MEGABYTE, 128 * MEGABYTE)  # the same, when no temporary file can be written
permits = Limiter(16)
few_permits = Limiter(2)  # for anonymous calls, static files and websocket messages
