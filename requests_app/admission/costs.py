"""Bounds what a call costs as a whole. Each of its fields may be within its own limit, and their product be huge."""

from collections import Counter
from dataclasses import dataclass

from inference.interface.params import SamplingParams
from requests_app.admission.schemas import CompileLimit
from requests_app.core import json_text, limits
from requests_app.core.errors import ApiError


@dataclass(frozen=True, eq=False)
class Cost:
    most: int
    unit: str
    code: str = "invalid_value"


PROMPT_TOKENS = Cost(limits.PROMPT_TOKENS, "prompt tokens")
STORED_BYTES = Cost(2 * limits.BODY_BYTES, "bytes of bodies and token ids to record", "body_too_large")
SCHEMA_BYTES = Cost(
    max(2**25, limits.SCHEMA_BYTES), "bytes of schema, counted once for each choice (prompts times `n`)"
)
FORWARDED_BYTES = Cost(4 * limits.BODY_BYTES, "bytes to forward, counted once for each choice")
FETCHED_BYTES = Cost(
    limits.BODY_BYTES, "bytes of data URLs made from URLs, counted once for each use", "body_too_large"
)
BIASES = Cost(2**23, "`logit_bias` entries, counted once for each choice (prompts times `n`)")
STOP_CHARACTERS = Cost(2**23, "characters of `stop`, counted once for each choice (prompts times `n`)")
STREAMED_PROMPT_TOKENS = Cost(2**23, "prompt tokens to stream back, counted once for each choice (prompts times `n`)")
ECHO_CHARACTERS = Cost(limits.BODY_BYTES, "echoed characters (the prompts' length times `n`)")
ECHO_LOGPROBS = Cost(2**20, "logprobs of prompts (their tokens times `n` times `logprobs` or `prompt_logprobs`)")


class CallCosts:
    """Adds up the costs of a call's requests, and raises as soon as one sum is past its limit."""

    def __init__(self, user: int) -> None:
        self.compiling = CompileLimit(user)
        self._sums: Counter[Cost] = Counter()

    def add(self, cost: Cost, amount: int, param: str | None) -> None:
        self._sums[cost] += amount
        if self._sums[cost] > cost.most:
            rule = f"may have at most {cost.most} {cost.unit}, and this one has at least {self._sums[cost]}"
            raise ApiError(cost.code, f"One call {rule}. Split it, or ask for less.", param)

    def add_choices(self, params: SamplingParams, choices: int, schema_param: str) -> None:
        """An engine keeps state for each choice, and that state grows with these parameters."""
        if params.has_grammar:
            self.add(
                SCHEMA_BYTES,
                choices * len(json_text.dumps(params.constraint or params.schema or params.call_schemas)),
                schema_param,
            )
        self.add(BIASES, choices * len(params.logit_bias), "logit_bias")
        self.add(STOP_CHARACTERS, choices * sum(map(len, params.stop)), "stop")

    def add_echo(self, params: SamplingParams, text: str, tokens: int) -> None:
        self.add(ECHO_CHARACTERS, params.n * len(text), "echo")
        if params.top_logprobs is not None:
            self.add(ECHO_LOGPROBS, params.n * tokens * max(1, params.top_logprobs), "logprobs")
