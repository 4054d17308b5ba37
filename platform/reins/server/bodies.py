"""The files that hold a call's body while it arrives, each within its owner's share."""

import asyncio
from contextlib import suppress
from io import BytesIO
from tempfile import SpooledTemporaryFile
from typing import Any

from requests_app.core.limiters import Claim


class Claimed:
    """Any thread may close it, which frees its space and releases its claim."""

    claim: Claim | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loop = asyncio.get_running_loop()

    def close(self) -> None:
        claim, self.claim = self.claim, None
        if claim:
            with suppress(RuntimeError):  # the event loop has ended
                self._loop.call_soon_threadsafe(claim.release)
        super().close()  # type: ignore[misc]


class Body(Claimed, BytesIO):
    pass


class Upload(Claimed, SpooledTemporaryFile):
    """The body of a call that sends a file. It waits in a temporary file, and not in memory."""

    def __exit__(self, *error: Any) -> None:
        self.close()
