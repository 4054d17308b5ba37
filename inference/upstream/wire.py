"""What is sent to an upstream's /v1/completions, and what is read from its chunks.

| field                          | who sends it           | gives                        |
| choices[0].token_ids           | vLLM, SGLang, Reins    | each token                   |
| usage.completion_tokens        | most, at least at last | the count so far             |
| timings.predicted_n, cache_n   | llama.cpp              | the count so far, and cached |
"""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from inference.interface.output import Logprob
from inference.text.processor import OutputProcessor

LLAMA_CPP = "llamacpp"
FULL_FEATURED = ("vllm", "sglang", "reins")  # these give token ids and the logprobs of a prompt


@dataclass(frozen=True)
class UpstreamModel:
    """What the upstream says that it serves."""

    name: str
    kind: str  # which server it is, by the model's `owned_by`
    max_length: int | None
    slots: int | None


@dataclass(frozen=True)
class Chunk:
    text: str
    ids: list[int] | None
    count: int | None  # the tokens of the whole call so far
    cached_tokens: int | None
    logprobs: list[Logprob]
    finish_reason: str | None


def body(served: UpstreamModel, processor: OutputProcessor, prompt: list[int], max_tokens: int) -> dict[str, Any]:
    """Gives every setting, since each server has its own defaults, but no stop strings, which Reins matches itself."""
    params, scope = processor.params, processor.request.cache_scope
    done = 0 if params.schema is not None else processor.token_count
    seed = hashlib.sha256(f"{params.seed}/{processor.ordinal}/{done}".encode()).digest()
    sent = {
        "model": served.name,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "return_token_ids": True,
        "seed": int.from_bytes(seed[:4]) >> 1,
        "temperature": params.temperature,
        "top_k": params.top_k if params.top_k > 0 else -1,
        "top_p": max(params.top_p, 1e-6),
        "min_p": params.min_p,
        "repetition_penalty": params.repetition_penalty,
        "frequency_penalty": params.frequency_penalty,
        "presence_penalty": params.presence_penalty,
        "ignore_eos": params.ignore_eos and params.schema is None,
        "logit_bias": {str(token): bias for token, bias in params.logit_bias.items()} or None,
        "stop_token_ids": params.stop_token_ids or None,
        "min_tokens": min(max_tokens, max(0, params.min_tokens - done)) or None,
        "cache_salt": hashlib.sha256(scope.encode()).hexdigest() if scope else None,
        "logprobs": None if params.top_logprobs is None else max(1, params.top_logprobs),
        "echo": (params.echoes and params.top_logprobs is not None and not processor.pieces) or None,
    }
    if served.kind == LLAMA_CPP:
        markers = list(processor.markers.values())
        sent |= {"timings_per_token": True, "json_schema": params.schema, "preserved_tokens": markers or None}
        sent |= {"repeat_penalty": params.repetition_penalty, "repeat_last_n": len(prompt) + max_tokens}
    elif params.schema is not None:
        sent["response_format"] = {"type": "json_schema", "json_schema": {"name": "output", "schema": params.schema}}
    return {name: value for name, value in sent.items() if value is not None}


def read(event: dict[str, Any]) -> Chunk:
    choice = (event.get("choices") or [{}])[0]
    usage, timings = event.get("usage") or {}, event.get("timings") or {}
    count = usage.get("completion_tokens", timings.get("predicted_n"))
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", timings.get("cache_n"))
    ids = choice.get("token_ids")
    return Chunk(
        text=str(choice.get("text") or ""),
        ids=None if ids is None else [int(token) for token in ids],
        count=None if count is None else int(count),
        cached_tokens=None if cached is None else max(0, int(cached)),
        logprobs=_logprobs(choice.get("logprobs") or {}),
        finish_reason=choice.get("finish_reason"),
    )


def _logprobs(logprobs: dict[str, Any]) -> list[Logprob]:
    if "content" in logprobs:  # llama.cpp answers in the chat route's form
        return [
            (*_pair(entry), [_pair(top) for top in entry.get("top_logprobs") or ()])
            for entry in logprobs["content"] or ()
        ]
    tokens = logprobs.get("tokens") or []
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        (_latin1(token), logprob, sorted(((_latin1(t), p) for t, p in (top or {}).items()), key=lambda pair: -pair[1]))
        for token, logprob, top in zip(tokens, logprobs.get("token_logprobs") or [], tops, strict=True)
    ]


def _pair(entry: dict[str, Any]) -> tuple[str, float]:
    return bytes(entry["bytes"]).decode("latin-1"), entry["logprob"]


def _latin1(token: str) -> str:
    if re.fullmatch(r"bytes:(\\x[0-9a-f]{2})+", token):
        return bytes.fromhex(token.removeprefix("bytes:").replace("\\x", "")).decode("latin-1")
    return token.encode(errors="replace").decode("latin-1")
