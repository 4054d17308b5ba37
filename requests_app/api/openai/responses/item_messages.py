"""Turns a response's input items into the messages of a chat."""

from collections.abc import Iterator

from requests_app.admission.images import without_plain_parts
from requests_app.admission.unknown_fields import unknown
from requests_app.api import opaque
from requests_app.api.openai.messages import read_content, read_message, read_parts
from requests_app.api.openai.responses.items import Item
from requests_app.api.openai.responses.transcripts import Message
from requests_app.api.openai.tools import SEARCH, flat_name
from requests_app.core.errors import ApiError, invalid, quoted

Named = tuple[Item, str]  # an item, with the name for an error about it

OUTPUTS = "function_call_output", "custom_tool_call_output"
# Each kind of call, and the strings that it must have.
_CALLS = {"function_call": ("name", "arguments"), "custom_tool_call": ("name", "input"), "tool_search_call": ()}
_FIELDS = frozenset(  # that are read, of any kind of item
    {"id", "type", "status", "role", "content", "summary", "encrypted_content", "output"}
    | {"call_id", "name", "namespace", "arguments", "parsed_arguments", "input", "execution"}
)


def extend(messages: list[Message], more: Iterator[Named]) -> None:
    """Appends the items as messages. An assistant's reasoning, message and call items are merged into one."""
    carried: dict[int, list[Message]] = {}  # by a message's place. They are merged once, since there may be many
    for item, param in more:
        [new], last = without_plain_parts([_message(item, param)]), messages[-1] if messages else {}
        if new["role"] == last.get("role") == "assistant" and _follows_on(last, new):
            _merge(last, new)
            if "carried" in new:
                carried.setdefault(len(messages) - 1, [last.get("carried", {})]).append(new["carried"])
        else:
            messages.append(new)
    for place, fragments in carried.items():
        messages[place]["carried"] = opaque.merged(fragments)


def _follows_on(last: Message, new: Message) -> bool:
    only_carries = "carried" in new and not (new["content"] or new.get("reasoning_content"))
    return only_carries or "tool_calls" in new or "tool_calls" in last or bool(new["content"] and not last["content"])


def _merge(last: Message, new: Message) -> None:
    if "carried_parts" in new or "carried_parts" in last:
        last.setdefault("carried_parts", [last["content"]]).extend(new.get("carried_parts", [new["content"]]))
    for name in new.keys() & {"content", "reasoning_content"}:
        last[name] = "\n".join(filter(None, [last.get(name), new[name]]))
    if "tool_calls" in new:
        last.setdefault("tool_calls", []).extend(new["tool_calls"])


def _message(item: Item, param: str) -> Message:
    kind, others = item.get("type") or "message", unknown(item, _FIELDS)
    if kind == "message":
        return read_message(others | {name: item.get(name) for name in ("role", "content")}, param)
    if kind == "reasoning":
        thinking = read_content(item.get("content") or item.get("summary"), f"{param}.content")
        data = item.get("encrypted_content")
        foreign = {"type": "reasoning.encrypted", "data": data, "id": item.get("id"), "format": "openai-responses-v1"}
        others |= opaque.in_reasoning(data, f"{param}.encrypted_content", foreign)
        message = {"role": "assistant", "content": ""} | (
            {"reasoning_content": thinking} if thinking or not data else {}
        )
        return message | {"carried": others} if others else message
    if not isinstance(kind, str) or kind not in (*_CALLS, *OUTPUTS):
        raise ApiError("unsupported_feature", f"`{param}` has type {quoted(kind)}, which is not supported.", param)
    for name in ("call_id", *_CALLS.get(kind, ())):
        if not isinstance(item.get(name), str):
            raise invalid(f"{param}.{name}", "must be a string")
    if kind not in _CALLS:
        message = {"role": "tool", "tool_call_id": item["call_id"]} | read_parts(item.get("output"), f"{param}.output")
        return message | {"carried": others} if others else message
    function = {
        "name": SEARCH if kind == "tool_search_call" else flat_name(item["name"], item.get("namespace")),
        "arguments": {"input": item["input"]} if kind == "custom_tool_call" else item.get("arguments"),
    }
    call = others | {"id": item["call_id"], "type": "function", "function": function}
    return read_message({"role": "assistant", "tool_calls": [call]}, param)
