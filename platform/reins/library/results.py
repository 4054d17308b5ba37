"""What a call returns, in vLLM's shapes. `requests_app/api/library/results.py` writes the JSON that they come from."""

import base64
from array import array
from dataclasses import dataclass
from typing import Any, Self


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # from 1. It is None for a chosen token that is not among the likeliest that were asked for
    decoded_token: str


Logprobs = dict[int, Logprob]  # at one position, by token id


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None  # the stop string or the stop token that ended it

    def finished(self) -> bool:
        return True

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        rows = data["logprobs"]
        total = None if rows is None else sum(chosen[1] for chosen, *_ in rows)
        data = data | {"logprobs": rows and list(map(_by_id, rows)), "cumulative_logprob": total}
        return cls(**data)


@dataclass
class RequestOutput:
    request_id: str  # of its record
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # nothing predicts the first token, which so has None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        rows, outputs = data["prompt_logprobs"], list(map(CompletionOutput.from_json, data["outputs"]))
        data = data | {"outputs": outputs, "prompt_logprobs": rows and [_by_id(row) or None for row in rows]}
        return cls(**data)


@dataclass(repr=False)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput
    num_cached_tokens: int
    finished: bool = True

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        data = data | {"outputs": EmbeddingOutput(array("f", base64.b64decode(data["outputs"])).tolist())}
        return cls(**data)


def _by_id(row: list[list[Any]]) -> Logprobs:
    return {token: Logprob(*fields) for token, *fields in row}
