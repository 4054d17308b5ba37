"""A call's parameters, with vLLM's names and defaults. Admission checks their values, as it does a body's."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass
class StructuredOutputsParams:
    """What the output must match. Set one of these."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


@dataclass(kw_only=True)
class SamplingParams:
    """Every field replaces the model's own default, whether it was set or not."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None: as many as fit in the context
    min_tokens: int = 0
    logprobs: int | None = None  # how many of the likeliest tokens come beside each chosen one
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def as_body(self, is_chat: bool) -> dict[str, Any]:
        body = _without_none(vars(self)) | {"max_tokens": -1 if self.max_tokens is None else self.max_tokens}
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            body["structured_outputs"] = _without_none(vars(self.structured_outputs))
        if self.logit_bias:  # JSON cannot write NumPy's integers as keys.
            body["logit_bias"] = {str(token): bias for token, bias in self.logit_bias.items()}
        if self.logprobs is not None:  # With these two fields, logprobs are stored by id, and the end token has one.
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            body |= {"logprobs": True, "top_logprobs": self.logprobs} if is_chat else {}
        return body


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None  # -1: to the model's own limit
    prompt_name: str | None = None  # one of the prompts that a sentence-transformers model lists

    def as_body(self) -> dict[str, Any]:
        return _without_none(vars(self))


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
