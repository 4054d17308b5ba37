"""Small changes that some providers need made to a body. Each returns a new body, and leaves the old one as it is.

A known provider has its adaptations from the start. Any other gets one when its refusal has that one's words.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]


class Adaptation(NamedTuple):
    name: str  # for the log
    refusal: str  # a regular expression
    apply: Callable[[Json], Json]


def _renaming(old: str, new: str, refusal: str) -> Adaptation:
    def rename(body: Json) -> Json:
        return {new if name == old else name: value for name, value in body.items()}

    return Adaptation(f"{new} in place of {old}", refusal, rename)


def _for_each_message(change: Callable[[Json], Json]) -> Callable[[Json], Json]:
    return lambda body: body | {"messages": list(map(change, body["messages"]))} if "messages" in body else body


def with_plain_text(message: Json) -> Json:
    parts = message.get("content")
    if isinstance(parts, list) and all(part.keys() == {"type", "text"} for part in parts):
        return message | {"content": "\n\n".join(part["text"] for part in parts)}
    return message


def _with_short_ids(message: Json) -> Json:
    def short(call_id: str) -> str:
        is_short = re.fullmatch("[a-zA-Z0-9]{9}", call_id)
        return call_id if is_short else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    return message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message


def _with_reasoning(message: Json) -> Json:
    """An empty text counts as missing."""
    is_missing = message["role"] == "assistant" and not message.get("reasoning_content")
    return message | {"reasoning_content": " "} if is_missing else message


def _with_signature(message: Json) -> Json:
    """Google documents this value for a call that another model made. Only a turn's first call is ever signed."""
    calls = message.get("tool_calls")
    if not calls or any("extra_content" in call for call in calls):
        return message
    signed = calls[0] | {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
    return message | {"tool_calls": [signed, *calls[1:]]}


def _with_thinking_part(message: Json) -> Json:
    if not (reasoning := message.get("reasoning_content")):
        return message
    content = message.get("content") or []
    parts: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not any(part.get("type") == "thinking" for part in parts):
        parts = [{"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}, *parts]
    return {name: value for name, value in message.items() if name != "reasoning_content"} | {"content": parts}


def _without_compression(body: Json) -> Json:
    """By default, OpenRouter takes the middle out of a prompt that is too long for a small context."""
    plugins = body.get("plugins") or []
    if "messages" not in body or not isinstance(plugins, list) or "context-compression" in str(plugins):
        return body
    if asks_for_cutting(body):
        return body
    return body | {"plugins": [*plugins, {"id": "context-compression", "enabled": False}]}


def _for_tei(body: Json) -> Json:
    if "documents" not in body:
        return body
    return _renaming("documents", "texts", "").apply(body) | {"truncate": asks_for_cutting(body)}


def asks_for_cutting(body: Json) -> bool:
    names = "truncate_prompt_tokens", "max_tokens_per_doc", "truncation", "transforms"
    plugins = [each for each in body["plugins"] if isinstance(each, dict)] if type(body.get("plugins")) is list else []
    compresses = any(each.get("id") == "context-compression" and each.get("enabled", True) for each in plugins)
    return compresses or any(body.get(name) not in (None, False, [], "disabled") for name in names)


_UNKNOWN = "(?=.*(not permitted|not supported|unsupported|unknown|unrecognized))"

NEWER_LIMIT = _renaming("max_tokens", "max_completion_tokens", r"\bmax_tokens\b.*max_completion_tokens.*instead")
RANDOM_SEED = _renaming("seed", "random_seed", r"body\.seed: Extra inputs")
OUTPUT_DIMENSION = _renaming("dimensions", "output_dimension", rf"^{_UNKNOWN}.*(Argument '|body\.)dimensions")
TEXTS = Adaptation("texts in place of documents", "missing field `texts`", _for_tei)
SHORT_IDS = Adaptation("ids of nine characters", "call id.*length of 9", _for_each_message(_with_short_ids))
REASONING = Adaptation(
    "reasoning_content in every turn",
    "reasoning_content.{0,40}(missing|must be passed)|missing.{0,4}reasoning_content",
    _for_each_message(_with_reasoning),
)
SIGNATURES = Adaptation(
    "a signature in every turn", "missing a .?thought_signature", _for_each_message(_with_signature)
)
PLAIN_TEXT = Adaptation(
    "texts in place of lists of parts",
    "content.{0,40}(must be a|valid) string|sequence, expected a string",
    _for_each_message(with_plain_text),
)
THINKING_PARTS = Adaptation("reasoning as a part", "", _for_each_message(_with_thinking_part))
NO_COMPRESSION = Adaptation("no compression", "", _without_compression)

LEARNABLE = (NEWER_LIMIT, RANDOM_SEED, OUTPUT_DIMENSION, TEXTS, SHORT_IDS, REASONING, SIGNATURES, PLAIN_TEXT)
