"""Reads what an upstream has billed, under any of the names and in any of the places that providers use."""

import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any, NamedTuple

from inference.upstream.chat.adaptations import asks_for_cutting
from inference.upstream.errors import UpstreamError, cut_prompt
from inference.upstream.wire import read_count

Json = dict[str, Any]

CACHED = ("cached_tokens", "prompt_cache_hit_tokens", "num_cached_tokens", "cache_read_input_tokens")
LEAST_CUT_WORDS = 1000
_WORD_END = re.compile(r"[^\W_]\s|[\u3040-\u9fff]{3}")  # Chinese and Japanese have no spaces


class Usage(NamedTuple):
    prompt: int  # with the cached tokens
    completion: int  # with the reasoning
    cached: int
    reasoning: int | None


def usage_in(event: Json, choice: Json) -> Json:
    """The counts of one chunk, with the details beside the others. Zeros are left out, as some servers fill them in."""
    found: Json = {}
    for place in choice, event.get("x_groq") or {}, event:
        usage = place.get("usage") or {}
        details = (usage.get(f"{side}_tokens_details") or {} for side in ("prompt", "input", "completion", "output"))
        for counts in usage, *details:
            found |= {name: value for name, value in counts.items() if name.endswith("_tokens") and value}
    return found


def read_usage(counts: Json) -> Usage | None:
    """None until the prompt has been counted. Raises ValueError or TypeError if a count is not one."""

    def count(*names: str) -> int:
        return next((read_count(counts[name]) or 0 for name in names if name in counts), 0)

    prompt, completion = count("prompt_tokens", "input_tokens"), count("completion_tokens", "output_tokens")
    total, reasoning = count("total_tokens"), count("reasoning_tokens")
    # Anthropic's counts of the cache are not part of its count of the input. Some gateways add them, and some do not.
    beside = count("cache_read_input_tokens") + count("cache_creation_input_tokens")
    if "prompt_tokens" not in counts or prompt < beside or total == prompt + beside + completion:
        prompt += beside
    # xAI and Gemini bill reasoning that is in the total, and not in the completion.
    unlisted = max(0, total - prompt - completion) or (reasoning if reasoning > completion and not total else 0)
    if max(prompt, completion + unlisted) >= 2**31:
        raise ValueError
    usage = Usage(prompt, completion + unlisted, min(prompt, count(*CACHED)), reasoning or unlisted or None)
    return usage if prompt else None


def find_cut(body: Json, texts: Iterable[Any], counted: int) -> UpstreamError | None:
    """A server that cuts a prompt does not say so. But no tokenizer makes one token of two words, on average."""
    least = max(LEAST_CUT_WORDS, 2 * counted)
    ends = chain.from_iterable(_WORD_END.finditer(text) for text in texts if isinstance(text, str))
    is_cut = not asks_for_cutting(body) and next(islice(ends, least, None), None)
    return cut_prompt(counted, f"over {least:,} words") if is_cut else None


def prompt_texts(body: Json) -> Iterable[Any]:
    """Templates may leave out some of what the assistant wrote, so that is not counted."""
    for message in body["messages"]:
        content = None if message["role"] == "assistant" else message.get("content")
        yield from (part.get("text") for part in content) if isinstance(content, list) else [content]
