from array import array
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal


@dataclass(frozen=True)
class SamplingParams:
    """How one request samples its tokens and has them parsed, with every default already resolved."""

    max_tokens: int | None = None  # None: as many as fit. 0: only the echo
    temperature: float = 1.0
    top_k: int = 0  # 0 or less: off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    seed: int = 0
    n: int = 1
    stop_token_ids: list[int] = field(default_factory=list)
    min_tokens: int = 0
    cache_salt: str = ""

    top_logprobs: int | None = None  # None: no logprobs at all
    echoes: list[str] = field(default_factory=list)  # for each prompt, the text that its outputs start with
    return_token_ids: bool = False

    is_reply: bool = False  # the output is an assistant's turn, which may have thinking and tool calls in it
    thinking: Literal["open", "possible"] | None = None  # "open": the prompt ends inside the thinking
    tools: list[dict[str, Any]] = field(default_factory=list)  # the tools whose calls are parsed
    parallel_tool_calls: bool = True
    must_call: bool = False  # the schema allows nothing but calls
    schema: dict[str, Any] | None = None  # the output, after any thinking, is JSON that matches it

    @property
    def needs_last_token(self) -> bool:
        """Whether a step has to wait until the token of the step before has been read from the device."""
        penalizes = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        return bool(penalizes) or self.schema is not None or self.top_logprobs is not None

    @cached_property
    def bias_arrays(self) -> tuple["array[int]", "array[float]"]:
        """The tokens and the values of `logit_bias`, in 32 bits."""
        return array("i", list(self.logit_bias)), array("f", list(self.logit_bias.values()))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "SamplingParams":
        bias = {int(token): value for token, value in data["logit_bias"].items()}
        return replace(cls(**data), logit_bias=bias)
