"""Turns Anthropic's messages and content blocks into the messages that chat templates expect."""

import json
from collections.abc import Iterator
from typing import Any

from inference.text.conversations import joined
from inference.text.tool_prompts import Message
from requests_app.admission.images import Part, image
from requests_app.admission.tools import ToolSet
from requests_app.api.anthropic.tools import add_tool
from requests_app.api.validation import require_short
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

Block = tuple[dict[str, Any], str]  # with the name for an error about it

# Claude Code sends this as a block of the system prompt. It can change on every call, which would spoil the cache.
BILLING_HEADER = "x-anthropic-billing-header:"
_SERVER_CALLS = "server_tool_use", "mcp_tool_use"


def read_system(sent: Any) -> list[Message]:
    texts = [_text(*block) for block in _blocks(sent, "system")]
    text = joined([text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts])
    return [{"role": "system", "content": text}] if text else []


def read_messages(sent: list[Any], tools: ToolSet) -> list[Message]:
    """A system message can add and remove tools."""
    for index, message in enumerate(sent):
        if not isinstance(message, dict) or message.get("role") not in ("user", "assistant", "system"):
            raise invalid(f"messages[{index}]", "must be an object whose `role` is user, assistant or system")
    last_user = max((index for index, message in enumerate(sent) if message["role"] == "user"), default=0)
    messages: list[Message] = []
    blocks: list[Block] = []
    for index, message in enumerate(sent):
        blocks += _blocks(message.get("content"), f"messages[{index}].content")
        role = message["role"]
        if role != "system" and sent[index + 1 : index + 2] and sent[index + 1]["role"] == role:
            continue  # The API takes consecutive turns of one role as one turn.
        if role == "assistant":
            messages += _assistant_turns(blocks)
        elif role == "user":
            messages += _user_turn(blocks)
        else:
            text = joined([_instruction(*block, tools) for block in blocks])
            is_cleared = message.get("clear_at") == "next_user_message" and index < last_user
            messages += [{"role": "system", "content": text}] if text and not is_cleared else []
        blocks = []
    return messages


def _user_turn(blocks: list[Block]) -> Iterator[Message]:
    """The results of tools must follow their calls, so they come first."""
    parts = []
    for block, param in blocks:
        if block["type"] != "tool_result":
            parts.append(_part(block, param))
            continue
        content = _content([_part(*inner) for inner in _blocks(block.get("content") or "", f"{param}.content")])
        if block.get("is_error") is True:
            content = f"Error: {content}" if isinstance(content, str) else ["Error:", *content]
        yield {"role": "tool", "tool_call_id": _string(block, "tool_use_id", param), "content": content}
    if parts or not blocks:
        yield {"role": "user", "content": _content(parts)}


def _content(parts: list[Part]) -> str | list[Part]:
    texts = [part for part in parts if isinstance(part, str)]
    return joined(texts) if len(texts) == len(parts) else parts


def _part(block: dict[str, Any], param: str) -> Part:
    if block["type"] != "image" or not isinstance(source := block.get("source"), dict):
        return _text(block, param)
    if source.get("type") != "base64":
        return image(source.get("url"), None, param)
    kind, data = (_string(source, name, f"{param}.source") for name in ("media_type", "data"))
    return image(f"data:{kind};base64,{data}", None, param)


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
    texts, thoughts, calls = [], [], []
    for block, param in blocks:
        if block["type"] == "thinking":
            thoughts.append(_string(block, "thinking", param))
        elif block["type"] == "tool_use":
            if not isinstance(block.get("input"), dict):
                raise invalid(f"{param}.input", "must be an object")
            require_short(block["input"], limits.PASSED_ON_BYTES, f"{param}.input")
            function = {"name": _string(block, "name", param), "arguments": block["input"]}
            calls.append({"id": _string(block, "id", param), "type": "function", "function": function})
        elif block["type"] != "redacted_thinking":  # Only Anthropic can read that.
            texts.append(_text(block, param))
    others = {"reasoning_content": joined(thoughts), "tool_calls": calls}
    return {"role": "assistant", "content": joined(texts)} | {name: value for name, value in others.items() if value}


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
