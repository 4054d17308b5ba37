"""What is read from the chunks of an upstream's /v1/completions.

| field                          | who sends it           | gives                        |
| choices[0].token_ids           | vLLM, SGLang, Reins    | each token                   |
| usage.completion_tokens        | most, at least at last | the count so far             |
| timings.predicted_n, cache_n   | llama.cpp              | the count so far, and cached |
"""

import re
from dataclasses import dataclass
from typing import Any, TypeVar

from inference.interface.output import Logprob
from inference.upstream.errors import unreadable
from inference.upstream.events import Event

LEAST_LOGPROB = -9999.0  # JSON has no infinity

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    text: str
    ids: list[int] | None
    count: int | None  # the tokens of the whole call so far
    prompt_tokens: int | None
    cached_tokens: int | None
    logprobs: list[Logprob]
    finish_reason: str | None


def read(event: Event, vocabulary_size: int) -> Chunk:
    """Raises UpstreamError if a field has the wrong shape, so that nothing of that shape is stored."""
    try:
        choice = (event.get("choices") or [{}])[0]
        usage, timings = event.get("usage") or {}, event.get("timings") or {}
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", timings.get("cache_n"))
        ids = optional(list, choice.get("token_ids"))
        if not all(type(token) is int and 0 <= token < vocabulary_size for token in ids or ()):
            raise unreadable("a token is not in the vocabulary")
        return Chunk(
            text=optional(str, choice.get("text")) or "",
            ids=ids,
            count=read_count(usage.get("completion_tokens", timings.get("predicted_n"))),
            prompt_tokens=read_count(usage.get("prompt_tokens")),
            cached_tokens=read_count(cached),
            logprobs=read_logprobs(choice.get("logprobs") or {}),
            finish_reason=(optional(str, choice.get("finish_reason")) or "").lower() or None,
        )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise unreadable("a chunk has the wrong shape") from None


def optional(kind: type[T], value: Any) -> T | None:
    if not (value is None or isinstance(value, kind)):
        raise TypeError
    return value


def read_count(value: Any) -> int | None:
    return None if value is None else max(0, int(value))


def read_logprobs(logprobs: dict[str, Any]) -> list[Logprob]:
    if "content" in logprobs:  # llama.cpp answers in the chat route's form
        return [
            (*_pair(entry), [_pair(top) for top in entry.get("top_logprobs") or ()])
            for entry in logprobs["content"] or ()
        ]
    tokens = logprobs.get("tokens") or []
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        (_latin1(token), None if logprob is None else _finite(logprob), _ranked(top or {}))
        for token, logprob, top in zip(tokens, logprobs.get("token_logprobs") or [], tops, strict=True)
    ]


def _ranked(top: dict[str, Any]) -> list[tuple[str, float]]:
    return sorted(((_latin1(token), _finite(logprob)) for token, logprob in top.items()), key=lambda pair: -pair[1])


def _pair(entry: dict[str, Any]) -> tuple[str, float]:
    if entry.get("bytes") is None:
        return _latin1(entry["token"]), _finite(entry["logprob"])
    return bytes(iter(entry["bytes"])).decode("latin-1"), _finite(entry["logprob"])  # `bytes(n)` would make n bytes


def _finite(logprob: Any) -> float:
    """Some servers write minus infinity as null."""
    return min(0.0, logprob) if logprob is not None and logprob > LEAST_LOGPROB else LEAST_LOGPROB


def _latin1(token: str) -> str:
    if token.startswith("bytes:") and re.fullmatch(r"bytes:(\\x[0-9a-f]{2})+", token):
        return bytes.fromhex(token.removeprefix("bytes:").replace("\\x", "")).decode("latin-1")
    return token.encode(errors="replace").decode("latin-1")
