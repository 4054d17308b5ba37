"""Reads the body of a call in any of the APIs as the turns of a conversation.

A rejected call's body may have any shape, so nothing here trusts one. What it does not know, it shows as JSON.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from requests_app.api import opaque
from requests_app.api.ollama import contexts
from requests_app.core.errors import ApiError
from requests_app.lifecycle import images
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.models.fields import printable

MOST_PARTS = 200  # of one turn
MOST_INDENTED = 20_000  # characters of JSON. Indenting is slow, and can make it sixty times as long.
ROLES = ("system", "developer", "user", "assistant", "tool")
_CONTENT = (
    "messages",
    "input",
    "prompt",
    "token_ids",
    "query",
    "documents",
    "texts",
    "system",
    "instructions",
    "tools",
    "functions",
)


@dataclass(frozen=True)
class Part:
    kind: str  # text, thinking, call, result, refusal, image or other
    text: str
    title: str = ""


@dataclass
class Turn:
    role: str
    parts: list[Part] = field(default_factory=list)

    @property
    def text(self) -> str:
        return " ".join(part.text for part in self.parts if part.kind == "text")


def of_input(body: Any) -> Iterator[Turn]:
    if not isinstance(body, dict):
        return
    body = _as_chat(body)
    names: dict[str, str] = {}  # of each tool call's tool, by the call's id
    for name, role in [
        *((each, "system") for each in ("system", "instructions")),
        *((each, "user") for each in ("messages", "input", "prompt", "token_ids")),
        ("query", "query"),
        *((each, "document") for each in ("documents", "texts")),
    ]:
        if not (value := body.get(name)):
            continue
        is_list = isinstance(value, list) and role != "system" and not isinstance(value[0], int)
        for item in value if is_list else [value]:
            turn = _turn(item, role, names)
            shown = {part.text for part in turn.parts if part.kind == "image"}
            turn.parts += [Part("image", each) for each in _images_in(item) if each not in shown]
            if len(turn.parts) > MOST_PARTS:
                turn.parts[MOST_PARTS:] = [Part("other", "", "More parts, which the JSON has")]
            yield turn


def of_output(output: OutputDelta) -> list[Part]:
    """An output's parts besides its text and its thinking."""
    calls = [_part("call", call["arguments"], call["name"]) for call in output.calls[:MOST_PARTS]]
    others = opaque.of_message(output.extras) | opaque.of_choice(output.extras) | opaque.of_reply(output.extras)
    beside = [_part("refusal", output.refusal)] if output.refusal else []
    beside += [_part("other", others, "the upstream's other fields")] if others else []
    return beside + calls + [_part("call", output.call_text, "unfinished")] * bool(output.call_text)


def settings(body: Any) -> list[tuple[str, str]]:
    """The body's other fields, and the names of its tools, each in a few words."""
    if not isinstance(body, dict):
        return []
    found = [(name, _as_json(value)) for name, value in islice(body.items(), 40) if name not in _CONTENT]
    if tools := _dicts(body.get("tools")):
        found.append(("tools", ", ".join(str(_function(tool).get("name") or tool.get("type")) for tool in tools)))
    return [(printable(name[:60]) or "", printable(text[:300] + "…" * (len(text) > 300)) or "") for name, text in found]


def _as_chat(body: dict[str, Any]) -> dict[str, Any]:
    """A call to /api/generate has its earlier turns in `context`, and its images beside its prompt."""
    if "messages" in body or not (body.get("context") or body.get("images")):
        return body
    try:
        *earlier, last = contexts.as_messages([*contexts.unpack(body.get("context")), body.get("prompt")])
    except ApiError:
        return body
    return body | {"prompt": None, "messages": [*earlier, last | {"images": body.get("images")}]}


def _turn(item: Any, role: str, names: dict[str, str]) -> Turn:
    if not isinstance(item, dict):
        return Turn(role, _content(item, names))
    kind = str(item.get("type"))
    if kind == "reasoning":
        texts = [each.get("text") for each in _dicts(item.get("content")) or _dicts(item.get("summary"))]
        return Turn("assistant", [_part("thinking", text) for text in texts])
    if kind.endswith("_call"):
        return Turn("assistant", [_call(item, names)])
    if kind.endswith("_output") or item.get("role") in ("tool", "function"):
        return Turn("tool", [_result(item, names)])
    if "role" not in item:
        return Turn(role, _content([item], names))
    thinking = item.get("reasoning") or item.get("reasoning_content") or item.get("thinking")
    parts = [_part("thinking", thinking)] if thinking else []
    parts += _content(item.get("content"), names)
    parts += [_call(call, names) for call in _dicts(item.get("tool_calls")) + _dicts([item.get("function_call")])]
    if parts and all(part.kind == "result" for part in parts):  # Anthropic's API sends results as the user's turn.
        return Turn("tool", parts)
    return Turn(item["role"] if item["role"] in ROLES else "other", parts)


def _content(content: Any, names: dict[str, str]) -> list[Part]:
    if not isinstance(content, list):
        return [_part("text", content)] if content else []
    if content and isinstance(content[0], int):
        return [Part("other", _as_json(content[:10_000]), f"{len(content):,} token ids")]
    return [_block(block, names) for block in content[: MOST_PARTS + 1]]


def _block(block: Any, names: dict[str, str]) -> Part:
    if not isinstance(block, dict):
        return _part("text", block)
    kind = str(block.get("type"))
    if kind == "tool_use":
        return _call(block, names)
    if kind == "tool_result":
        return _result(block, names)
    if kind == "thinking":
        return _part("thinking", block.get("thinking"))
    if "text" in block or "refusal" in block:
        return _part("text", block.get("text", block.get("refusal")))
    if address := next(_images_in(block), None):
        return Part("image", address)
    return _part("other", _as_json(block)[:300], kind.replace("_", " "))  # No other image is ever loaded.


def _images_in(value: Any, name: str = "") -> Iterator[str]:
    """The addresses of the stored images that it names."""
    if isinstance(value, dict | list):
        for own, each in value.items() if isinstance(value, dict) else ((name, each) for each in value[:MOST_PARTS]):
            yield from _images_in(each, own)
    elif name in images.FIELDS and isinstance(value, str) and (found := images.ADDRESS.fullmatch(value)):
        yield images.PATH + found[1]


def _call(call: dict[str, Any], names: dict[str, str]) -> Part:
    function = _function(call)
    name = names[str(call.get("call_id") or call.get("id"))] = str(function.get("name") or call.get("type"))
    return _part("call", function.get("arguments", function.get("input", function.get("action", ""))), name)


def _result(result: dict[str, Any], names: dict[str, str]) -> Part:
    call = str(result.get("tool_call_id") or result.get("call_id") or result.get("tool_use_id"))
    content = result.get("content", result.get("output", ""))
    if (blocks := _dicts(content)) and all(isinstance(block.get("text"), str) for block in blocks):
        content = "\n".join(block["text"] for block in blocks) + "\n…" * (len(content) > len(blocks))
    name = names.get(call) or str(result.get("name") or result.get("tool_name") or "")
    return _part("result", content, f"{name} (an error)" if result.get("is_error") else name)


def _function(described: dict[str, Any]) -> dict[str, Any]:
    return next(iter(_dicts([described.get("function"), described.get("custom")])), described)


def _dicts(items: Any) -> list[dict[str, Any]]:
    return [item for item in items[: MOST_PARTS + 1] if isinstance(item, dict)] if isinstance(items, list) else []


def _part(kind: str, value: Any, title: str = "") -> Part:
    text = value if isinstance(value, str) else _as_json(value)
    if kind == "call" and len(text) < MOST_INDENTED:
        text = _indented(text)
    return Part(kind, printable(text) or "", printable(title[:200]) or "")


def _indented(text: str) -> str:
    try:
        indented = json.dumps(json.loads(text), ensure_ascii=False, indent=2)
    except (ValueError, RecursionError):
        return text
    return indented if len(indented) < 4 * len(text) + 200 else text


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
