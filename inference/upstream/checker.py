"""Checks a constrained output against its schema, since no upstream enforces every keyword."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakValueDictionary

from inference.interface.fairness import Owner
from inference.interface.output import EngineOutput
from inference.text import sandbox
from inference.upstream.errors import UpstreamError, UpstreamLostError
from inference.upstream.relay import Relay
from inference.upstream.schemas import find_mismatch

CHECK_SECONDS = 2


class OutputChecker:
    def __init__(self) -> None:
        # Each user has one thread, for as long as a check waits, so that nobody's checks queue behind another's.
        self._threads: WeakValueDictionary[Owner, ThreadPoolExecutor] = WeakValueDictionary()

    async def check(self, relay: Relay, output: EngineOutput) -> None:
        """Raises UpstreamError unless the piece may be stored. No client must see a call or an end that is wrong."""
        params, reason = relay.params, output.finish_reason
        for call in (output.marks[0] or {}).get("calls", ()):
            text = f'[{{"name": {json.dumps(call["name"])}, "arguments": {call["arguments"]}}}]'
            await self._require_match(relay, text)
        if reason in (None, "length") or (reason == "tool_calls" and not params.parallel_tool_calls):
            return  # A single call ends the output before its list is closed.
        may_be_cut = output.stop_string is not None or output.tokens[0] in params.stop_token_ids
        await self._require_match(relay, relay.text_before(output.stop_string), may_be_cut)
        if params.must_call and reason != "tool_calls" and not may_be_cut:
            raise UpstreamError("wrote no tool call that can be read, although one is required")

    async def _require_match(self, relay: Relay, text: str, may_be_cut: bool = False) -> None:
        thread = self._threads.setdefault(relay.owner, ThreadPoolExecutor(1, "check"))
        arguments = relay.params.schema, text, may_be_cut
        call = partial(sandbox.run, find_mismatch, *arguments, seconds=CHECK_SECONDS, owner=relay.owner)
        try:
            outcome = await asyncio.get_running_loop().run_in_executor(thread, call)
        except sandbox.SandboxError as error:
            raise UpstreamError(f"wrote an output that cannot be checked against its schema: that {error}") from None
        except OSError:
            raise UpstreamLostError("wrote an output that no process was available to check") from None
        if outcome.value:
            raise UpstreamError(f"wrote an output that does not match the schema: {outcome.value}")
