from array import array
from dataclasses import dataclass, field, fields
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from inference.interface.card import GENERATE

ANSWER = ""  # the key in `checked_schemas` that is no tool's name


@with_config(ConfigDict(allow_inf_nan=False))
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
    seed_step: int = 0  # Each prompt's seed is greater by this than that of the prompt before it.
    n: int = 1
    stop_token_ids: list[int] = field(default_factory=list)
    min_tokens: int = 0
    allowed_token_ids: list[int] = field(default_factory=list)  # empty: all of them
    cache_salt: str = ""
    prediction: list[int] = field(default_factory=list)  # tokens that the output may repeat. It changes only the speed

    top_logprobs: int | None = None  # None: no logprobs at all
    echoes: list[str] = field(default_factory=list)  # for each prompt, the text that its outputs start with
    return_token_ids: bool = False
    # "processed" is the distribution that tokens are drawn from. None: an upstream's own setting decides.
    logprobs_mode: Literal["raw", "processed"] | None = "raw"
    return_tokens_as_token_ids: bool = False  # logprobs name each token as `token_id:ID`
    prompt_logprobs: int | None = None  # how many of the likeliest tokens to rank at each position of a prompt
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    is_reply: bool = False  # the output is an assistant's turn, which may have thinking and tool calls in it
    thinking: Literal["open", "possible"] | None = None  # "open": the prompt ends inside the thinking
    tools: list[dict[str, Any]] = field(default_factory=list)  # the tools whose calls are parsed
    parallel_tool_calls: bool = True
    must_call: bool = False  # the schema allows nothing but calls
    schema: dict[str, Any] | None = None  # the output, after any thinking, is JSON that matches it
    # In place of a schema: "regex", "choice" or "grammar", with its value, as in vLLM's `structured_outputs`.
    constraint: tuple[str, str | list[str]] | None = None
    # With no `schema`: the only tools that can be called, each with the schema that holds its arguments, if any does.
    call_schemas: dict[str, dict[str, Any] | None] | None = None
    # What the finished answer, or a call to each of these tools, must match. A grammar may allow more.
    checked_schemas: dict[str, dict[str, Any]] = field(default_factory=dict)
    # For a tool that the caller did not declare as a plain function: what its calls are marked with.
    tool_origins: dict[str, dict[str, str]] = field(default_factory=dict)

    # A request to embed or rerank has one choice, with a piece and a vector for each prompt. A score is one number.
    task: str = GENERATE
    dimensions: int | None = None  # of each embedding, if it is to be shortened
    unpooled_tokens: int = 0  # at the start of every prompt
    first_segments: list[int] = field(default_factory=list)  # for each prompt, how many tokens have the type 0

    forwarded: dict[str, Any] | None = None  # the body for an upstream that takes texts. The request has no prompts
    may_omit_hints: bool = False  # if the upstream refuses fields of that body that agents send to every server

    def choice_count(self, prompts: int) -> int:
        return self.n * (prompts if self.task == GENERATE and self.forwarded is None else 1)

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar holds the whole output, after any thinking."""
        return self.schema is not None or self.constraint is not None

    @property
    def has_grammar(self) -> bool:
        return self.is_constrained or self.call_schemas is not None

    @cached_property
    def allowed_array(self) -> "array[int]":
        return array("i", self.allowed_token_ids)

    @cached_property
    def bias_arrays(self) -> tuple["array[int]", "array[float]"]:
        """The tokens and the values of `logit_bias`, in 32 bits."""
        return array("i", list(self.logit_bias)), array("f", list(self.logit_bias.values()))

    def to_json(self) -> dict[str, Any]:
        """Every field, so that a queued request means the same after an upgrade. The values are shared, not copied."""
        return dict(zip(_NAMES, _values_of(self), strict=True))

    @classmethod
    def from_json(cls, data: Any) -> "SamplingParams":
        """Raises ValueError if the data is damaged."""
        if not isinstance(data, dict) or not data.keys() <= _NAMES.keys():
            raise ValueError("they are not sampling parameters")
        try:
            params = _ADAPTER.validate_python(data)
        except ValidationError as error:
            raise ValueError(f"`{error.errors()[0]['loc'][0]}` has a wrong value") from None
        counts = params.max_tokens or 0, params.top_logprobs or 0, params.temperature, params.top_p, params.min_p
        if params.n < 1 or params.repetition_penalty <= 0 or min(*counts, params.prompt_logprobs or 0) < 0:
            raise ValueError("a parameter is out of its range")
        return params


_NAMES = dict.fromkeys(each.name for each in fields(SamplingParams))
_values_of = attrgetter(*_NAMES)
_ADAPTER = TypeAdapter(SamplingParams)
