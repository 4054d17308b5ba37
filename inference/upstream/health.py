import asyncio
import logging
import math
import time

from inference.upstream.client import UpstreamClient
from inference.upstream.errors import DeclinedError, UpstreamError

PROBE_SECONDS = 1
PROBE_WAIT_SECONDS = 0.2
PASSING_SECONDS = 60  # how long an overload or a server's error is shown, if no call follows it

log = logging.getLogger(__name__)


class Health:
    """Whether the upstream serves anyone. A call that fails does not show that, so its list of models is probed."""

    def __init__(self, loop: asyncio.AbstractEventLoop, client: UpstreamClient, model: str) -> None:
        self.problem: str | None = None  # it continues "The upstream …"
        self._loop, self._client, self._model = loop, client, model
        self._probe: asyncio.Task[None] | None = None
        self._probed_at = time.monotonic()
        self._fault: str | None = None
        self._fault_ends = 0.0

    @property
    def fault(self) -> str | None:
        """Why it is not serving, or else why it turned down its last call, in words that quote no request."""
        cause = self.problem.partition(":")[0] if self.problem else time.monotonic() < self._fault_ends and self._fault
        return f"The upstream {cause}." if cause else None

    def note_call(self, error: UpstreamError | None) -> None:
        """A fault lasts until a call succeeds."""
        if error is None:
            self._fault = None
        elif error.fault:
            is_lasting = isinstance(error, DeclinedError)
            if is_lasting and error.fault != self._fault:
                log.warning("The upstream %s", error.fault)
            self._fault, self._fault_ends = error.fault, math.inf if is_lasting else time.monotonic() + PASSING_SECONDS

    def update(self, has_calls: bool, is_stepping: bool) -> None:
        """Probes when no call would show that the upstream has gone or come back."""
        if (self.problem or not has_calls) and time.monotonic() - self._probed_at > PROBE_SECONDS:
            self._start_probe()
        if self._probe and not self._probe.done() and not is_stepping:  # otherwise the steps run the loop
            self._loop.run_until_complete(asyncio.wait([self._probe], timeout=PROBE_WAIT_SECONDS))

    async def probe(self) -> str | None:
        """Calls that fail together share one probe."""
        await asyncio.shield(self._start_probe())
        return self.problem

    def report(self, problem: str | None) -> None:
        if problem and not self.problem:
            log.warning("The upstream %s. No work is taken until it answers", problem)
        elif self.problem and not problem:
            log.info("The upstream answers again")
        self.problem, self._probed_at = problem, time.monotonic()

    def _start_probe(self) -> asyncio.Task[None]:
        if not self._probe or self._probe.done():
            self._probe = self._loop.create_task(self._find_problem())
        return self._probe

    async def _find_problem(self) -> None:
        try:
            names = [model["id"] for model in (await self._client.fetch("models"))["data"]]
            self.report(None if self._model in names else f"no longer serves {self._model}")
        except UpstreamError as error:
            self.report(None if error.status in (429, 529) else error.cause)  # those come from one that is only busy
        except (LookupError, TypeError):
            self.report("does not list its models")
