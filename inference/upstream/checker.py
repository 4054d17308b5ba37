"""Checks a constrained output against its schema, since no upstream enforces every keyword."""

import asyncio
import json

from inference.interface.errors import SequenceError
from inference.interface.output import Check, EngineOutput
from inference.text.checks import Checker
from inference.upstream.errors import UpstreamError, UpstreamLostError
from inference.upstream.relay import Relay


class OutputChecker:
    def __init__(self) -> None:
        self._checker = Checker()

    async def check(self, relay: Relay, output: EngineOutput) -> None:
        """Raises unless the piece may be stored. No client must see a call or an end that is wrong."""
        if relay.params.schema is not None:
            await self._check_grammar(relay, output, relay.params.schema)
        await self.require_matches(output.checks)

    async def require_matches(self, checks: list[Check]) -> None:
        if checks and (mismatch := await self._run(checks)):
            raise SequenceError("schema_mismatch", f"The output {mismatch}")

    async def _check_grammar(self, relay: Relay, output: EngineOutput, schema: dict[str, object]) -> None:
        """Checks what the upstream was asked to enforce."""
        params, reason = relay.params, output.finish_reason
        may_be_cut = output.stop_string is not None or output.tokens[0] in params.stop_token_ids
        calls = (output.marks[0] or {}).get("calls", ())
        texts = (f'[{{"name": {json.dumps(call["name"])}, "arguments": {call["arguments"]}}}]' for call in calls)
        checks = [Check(schema, text, False, relay.owner) for text in texts]
        # A single call ends the output before its list is closed.
        is_whole = reason not in (None, "length") and (reason != "tool_calls" or params.parallel_tool_calls)
        if is_whole:
            checks.append(Check(schema, relay.text_before(output.stop_string), may_be_cut, relay.owner))
        if checks and (mismatch := await self._run(checks)):
            raise UpstreamError(f"wrote an output that {mismatch}")
        if is_whole and params.must_call and reason != "tool_calls" and not may_be_cut:
            raise UpstreamError("wrote no tool call that can be read, although one is required")

    async def _run(self, checks: list[Check]) -> str | None:
        try:
            return await asyncio.wrap_future(self._checker.start(checks))
        except OSError:
            raise UpstreamLostError("wrote an output that no process was available to check") from None
