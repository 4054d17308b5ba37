"""Turns Anthropic's messages and content blocks into the messages that chat templates expect."""

import json
from collections.abc import Iterator
from typing import Any

from inference.text.conversations import joined
from inference.text.tool_prompts import Message
from requests_app.admission.images import Part, content_fields, media_part, text_part, without_plain_parts
from requests_app.admission.tools import ToolSet
from requests_app.admission.unknown_fields import unknown
from requests_app.api import opaque
from requests_app.api.anthropic.tools import add_tool
from requests_app.api.validation import require_short
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

Block = tuple[dict[str, Any], str]  # with the name for an error about it

# Claude Code sends this as a block of the system prompt. It can change on every call, which would spoil the cache.
BILLING_HEADER = "x-anthropic-billing-header:"
_SERVER_CALLS = "server_tool_use", "mcp_tool_use"
_ANTHROPICS = {"format": "anthropic-claude-v1"}  # what `reasoning_details` calls thinking that Anthropic has signed

# The fields that are read. Anthropic's client adds `parsed_output` to what it sends back.
_MESSAGE_FIELDS = frozenset({"role", "content", "clear_at"})
_TEXT_FIELDS = frozenset(
    {"type", "text", "parsed_output", "tool_name", "source", "title", "context", "content", "tool"}
)
_MEDIA_FIELDS = frozenset({"type", "source", "title", "context"})
_THINKING_FIELDS = frozenset({"type", "thinking", "signature", "data"})
_CALL_FIELDS = frozenset({"type", "id", "name", "input", "server_name"})
_RESULT_FIELDS = frozenset({"type", "tool_use_id", "content", "is_error"})


def read_system(sent: Any) -> list[Message]:
    blocks = [(_text(block, param), block) for block, param in _blocks(sent, "system")]
    texts = [(text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text, block) for text, block in blocks]
    return without_plain_parts(_system_turn(texts))


def _system_turn(texts: list[tuple[str, dict[str, Any]]]) -> list[Message]:
    parts = [text_part(text, unknown(block, _TEXT_FIELDS)) for text, block in texts if text]
    return [{"role": "system"} | content_fields(parts, joined)] if parts else []


def read_messages(sent: list[Any], tools: ToolSet) -> list[Message]:
    """A system message can add and remove tools."""
    for index, message in enumerate(sent):
        if not isinstance(message, dict) or message.get("role") not in ("user", "assistant", "system"):
            raise invalid(f"messages[{index}]", "must be an object whose `role` is user, assistant or system")
    last_user = max((index for index, message in enumerate(sent) if message["role"] == "user"), default=0)
    messages: list[Message] = []
    blocks: list[Block] = []
    carried: dict[str, Any] = {}
    for index, message in enumerate(sent):
        carried |= unknown(message, _MESSAGE_FIELDS)
        blocks += _blocks(message.get("content"), f"messages[{index}].content")
        role = message["role"]
        if role != "system" and sent[index + 1 : index + 2] and sent[index + 1]["role"] == role:
            continue  # The API takes consecutive turns of one role as one turn.
        if role == "assistant":
            messages += _assistant_turns(blocks)
        elif role == "user":
            messages += _user_turn(blocks)
        else:
            turn = _system_turn([(_instruction(block, param, tools), block) for block, param in blocks])
            is_cleared = message.get("clear_at") == "next_user_message" and index < last_user
            messages += [] if is_cleared else turn
        if carried and messages:
            messages[-1]["carried"] = carried | messages[-1].get("carried", {})
        blocks, carried = [], {}
    return without_plain_parts(messages)


def _user_turn(blocks: list[Block]) -> Iterator[Message]:
    """The results of tools must follow their calls, so they come first."""
    parts: list[Part] = []
    for block, param in blocks:
        if block["type"] != "tool_result":
            parts += _parts(block, param)
        else:
            yield {"role": "tool", "tool_call_id": _string(block, "tool_use_id", param)} | _result(block, param)
    if parts or not blocks:
        yield {"role": "user"} | content_fields(parts, joined)


def _result(block: dict[str, Any], param: str) -> Message:
    """A cache mark on the block goes on its last part, which is where a chat upstream looks for one."""
    parts = [part for inner in _blocks(block.get("content") or "", f"{param}.content") for part in _parts(*inner)]
    if block.get("is_error") is True:
        parts[:1] = [f"Error: {parts[0]}"] if isinstance(parts[0], str) else ["Error:", parts[0]]
    if carried := unknown(block, _RESULT_FIELDS):
        last: dict[str, Any] = {"text": parts[-1]} if isinstance(parts[-1], str) else parts[-1]
        parts[-1] = last | {"carried": last.get("carried", {}) | carried}
    return content_fields(parts, joined)


def _parts(block: dict[str, Any], param: str) -> list[Part]:
    source = block.get("source")
    is_media = block["type"] in ("image", "document")
    if not (is_media and isinstance(source, dict)) or source.get("type") in ("text", "content"):
        return [text_part(_text(block, param), unknown(block, _TEXT_FIELDS))]
    url, carried = source.get("url"), unknown(block, _MEDIA_FIELDS)
    if source.get("type") == "base64":
        kind, data = (_string(source, name, f"{param}.source") for name in ("media_type", "data"))
        url = f"data:{kind};base64,{data}"
    if block["type"] == "image":
        return [media_part("image_url", {"url": url}, carried, param)]
    labels = [block[name] for name in ("title", "context") if isinstance(block.get(name), str)]
    return [*labels, media_part("file", {"filename": "document.pdf", "file_data": url}, carried, param)]


def _assistant_turns(blocks: list[Block]) -> Iterator[Message]:
    """Anthropic runs its own tools within a turn. Each becomes an ordinary call, whose result ends that part of it."""
    results = {_string(block, "tool_use_id", param) for block, param in blocks if _is_server_result(block)}
    part: list[Block] = []
    for block, param in blocks:
        if _is_server_result(block):
            yield from [_assistant_turn(part)] if part else []
            require_short(result := _readable(block.get("content")), limits.PASSED_ON_BYTES, f"{param}.content")
            content = json.dumps(result, ensure_ascii=False)
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}
            part = []
        elif block["type"] not in _SERVER_CALLS:
            part.append((block, param))
        elif _string(block, "id", param) in results:  # A paused turn has a call that nobody here will run.
            part.append((block | {"type": "tool_use"}, param))
    if part or not results:
        yield _assistant_turn(part)


def _is_server_result(block: dict[str, Any]) -> bool:
    return block["type"].endswith("_tool_result")


def _readable(sent: Any) -> Any:
    """Leaves out what only Anthropic can read, and the bytes of files."""
    if isinstance(sent, dict):
        hidden = ("data",) if sent.get("type") == "base64" else ()
        return {name: _readable(sent[name]) for name in sent if not name.startswith(("encrypted_", *hidden))}
    return list(map(_readable, sent)) if isinstance(sent, list) else sent


def _assistant_turn(blocks: list[Block]) -> Message:
    parts, thoughts, calls, carried = [], [], [], list[dict[str, Any]]()
    for block, param in blocks:
        if block["type"] in ("thinking", "redacted_thinking"):
            carried.append(unknown(block, _THINKING_FIELDS))
        if block["type"] == "thinking":
            thoughts.append(_string(block, "thinking", param))
            if not str(signature := block.get("signature")).startswith("msg_"):  # That kind has nothing in it.
                foreign = {"type": "reasoning.text", "text": thoughts[-1], "signature": signature} | _ANTHROPICS
                carried.append(opaque.in_reasoning(signature, f"{param}.signature", foreign))
        elif block["type"] == "redacted_thinking":
            foreign = {"type": "reasoning.encrypted", "data": block.get("data")} | _ANTHROPICS
            carried.append(opaque.in_reasoning(block.get("data"), f"{param}.data", foreign))
        elif block["type"] == "tool_use":
            calls.append(_call(block, param))
        else:
            others = unknown(block, _TEXT_FIELDS)
            if annotations := _packed_citations(others.get("citations"), f"{param}.citations"):
                del others["citations"]
                carried.append({"annotations": annotations})
            parts.append(text_part(_text(block, param), others))
    others = {"reasoning_content": joined(thoughts), "tool_calls": calls, "carried": opaque.merged(carried)}
    return {"role": "assistant"} | content_fields(parts, joined) | {name: v for name, v in others.items() if v}


def _call(block: dict[str, Any], param: str) -> dict[str, Any]:
    if not isinstance(block.get("input"), dict):
        raise invalid(f"{param}.input", "must be an object")
    require_short(block["input"], limits.PASSED_ON_BYTES, f"{param}.input")
    function = {"name": _string(block, "name", param), "arguments": block["input"]}
    call = {"id": _string(block, "id", param), "type": "function", "function": function}
    return opaque.with_unpacked_id(unknown(block, _CALL_FIELDS) | call)


def _packed_citations(sent: Any, param: str) -> list[dict[str, Any]]:
    """The annotations that these citations were made from, if Reins made them all."""
    indexes = [each.get("encrypted_index") for each in sent if isinstance(each, dict)] if isinstance(sent, list) else []
    if not all(isinstance(index, str) and index.startswith(opaque.PACKED) for index in indexes):
        return []
    return [{"type": "url_citation", "url_citation": opaque.unpack(str(index), param)} for index in indexes]


def _instruction(block: dict[str, Any], param: str, tools: ToolSet) -> str:
    if block["type"] not in ("tool_addition", "tool_removal"):
        return _text(block, param)
    if not isinstance(tool := block.get("tool"), dict):
        raise invalid(f"{param}.tool", "must be an object")
    if tool.get("type") == "tool_definition":
        name = add_tool(tools, tool.get("definition"), f"{param}.tool.definition", replaces=True)
    else:
        name = _string(tool, "name", f"{param}.tool")
    return name and f"The tool {name} is {'now' if block['type'] == 'tool_addition' else 'no longer'} available."


def _text(block: dict[str, Any], param: str) -> str:
    kind, source = block["type"], block.get("source")
    if kind == "text":
        return _string(block, "text", param)
    if kind == "tool_reference":
        return f"The tool {_string(block, 'tool_name', param)} is now available."
    if kind == "search_result":
        content = block.get("content")
    elif kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        content = source.get("data", source.get("content"))
    else:
        raise ApiError("unsupported_feature", f"`{param}` has type {quoted(kind)}; only text is supported here.", param)
    labels = [block[name] for name in ("title", "source", "context") if isinstance(block.get(name), str)]
    return joined([*labels, *(_text(*inner) for inner in _blocks(content, f"{param}.content"))])


def _blocks(sent: Any, param: str) -> Iterator[Block]:
    if isinstance(sent, str):
        yield {"type": "text", "text": sent}, param
        return
    if not isinstance(sent, list):
        raise invalid(param, f"must be a string or a list of content blocks, not {quoted(sent)}")
    for index, block in enumerate(sent):
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            raise invalid(f"{param}[{index}]", 'must be a content block, such as {"type": "text", "text": "Hello"}')
        yield block, f"{param}[{index}]"


def _string(block: dict[str, Any], name: str, param: str) -> str:
    if not isinstance(block.get(name), str):
        raise invalid(f"{param}.{name}", "must be a string")
    return str(block[name])
