"""Rewrites a conversation so that a chat template can render all of it. What a template can do is left as it is.

Nothing is moved, so a conversation that grows keeps its prefix, and the prefix cache keeps working.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

from inference.text import tool_prompts
from inference.text.tool_prompts import Message, Tool

INSTRUCTIONS = ("system", "developer")


@dataclass(frozen=True)
class Abilities:
    """What a template can render. With the defaults, it needs only to take user and assistant turns that alternate."""

    needs_parts: bool = False  # the content must be a list of parts
    system: bool = False  # it takes a system message as the first one
    late_system: bool = False  # it takes any number of system messages, anywhere
    developer: bool = False
    any_order: bool = False  # a role may repeat, and the assistant may start
    empty_turns: bool = False  # it takes an assistant's turn that has no text
    tools: Literal["variable", "system_field"] | None = None
    calls: bool = False  # it takes tool calls and their results. The fields below are about those
    text_arguments: bool = False
    null_content: bool = False
    short_ids: bool = False
    text_beside_calls: bool = False
    parallel_calls: bool = False
    user_after_result: bool = False

    def and_plainer(self) -> list["Abilities"]:
        """These abilities, and then ever fewer, to try for a conversation that the template cannot render."""
        without_tools = replace(self, calls=False, tools=None)
        ladder = [self, replace(self, calls=False), without_tools, Abilities(self.needs_parts, self.system)]
        return list(dict.fromkeys([*ladder, Abilities(self.needs_parts)]))


def adapt(messages: list[Message], tools: list[Tool], can: Abilities) -> tuple[list[Message], list[Tool]]:
    """Returns the messages, and the tools that are left for the template's variable."""
    if not can.developer:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    if tools and can.tools != "variable":
        messages, tools = _with_tools(messages, tools, can), []
    messages = list(_with_native_calls(messages, can)) if can.calls else tool_prompts.with_calls_as_text(messages)
    if not can.empty_turns:  # An empty last turn stays, since it may be the one to continue.
        messages = [*filter(_says_something, messages[:-1]), *messages[-1:]]
    if not can.late_system:
        messages = _with_one_instruction(messages, can)
    messages = _merged(messages, can)
    if can.needs_parts:
        messages = [each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in messages]
    return messages, tools


def _says_something(message: Message) -> bool:
    return message["role"] != "assistant" or bool(message.get("tool_calls") or message["content"].strip())


def _with_tools(messages: list[Message], tools: list[Tool], can: Abilities) -> list[Message]:
    has_instruction = messages[0]["role"] in INSTRUCTIONS
    first = messages[0] if has_instruction else {"role": "system", "content": ""}
    if can.tools == "system_field":
        first = first | {"role": "system", "tools": tool_prompts.as_json([tool["function"] for tool in tools])}
    else:
        first = first | {"content": joined([first["content"], tool_prompts.describe(tools)])}
    return [first, *messages[has_instruction:]]


def _with_native_calls(messages: list[Message], can: Abilities) -> Iterator[Message]:
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if message["role"] != "assistant" or not message.get("tool_calls"):  # This may be a result with no call.
            yield from tool_prompts.with_calls_as_text([message])
            continue
        start = at
        while at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        calls = [_native_call(call, f"{start}/{number}", can) for number, call in enumerate(message["tool_calls"])]
        results = _in_order(messages[start:at], message["tool_calls"], calls)
        if message["content"].strip() and not can.text_beside_calls:
            yield {name: value for name, value in message.items() if name != "tool_calls"}
            message = {"role": "assistant", "content": ""}
        empty = None if can.null_content else ""
        message = message | {"content": message["content"] if message["content"].strip() else empty}
        if can.parallel_calls:
            yield from [message | {"tool_calls": calls}, *results]
            continue
        for number, call in enumerate(calls):
            yield ({"role": "assistant", "content": empty} if number else message) | {"tool_calls": [call]}
            yield from results[number : None if number == len(calls) - 1 else number + 1]


def _native_call(call: dict[str, Any], place: str, can: Abilities) -> dict[str, Any]:
    """Arguments that are no JSON object, as when a model's output was cut, are kept as the text that they are."""
    arguments, call_id = call["function"]["arguments"], call.get("id") or f"call_{place}"
    if can.text_arguments:
        arguments = arguments if isinstance(arguments, str) else tool_prompts.as_json(arguments)
    elif not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    if can.short_ids:  # Mistral's templates refuse an id that does not have 9 characters.
        call_id = hashlib.sha256(json.dumps(call_id).encode()).hexdigest()[:9]
    return call | {"id": call_id, "type": "function", "function": call["function"] | {"arguments": arguments}}


def _in_order(results: list[Message], sent: list[dict[str, Any]], calls: list[dict[str, Any]]) -> list[Message]:
    """Sorts results into the order of their calls. Most templates write no ids, so the model has only the order."""
    places = {str(call.get("id")): place for place, call in enumerate(sent)}
    is_by_id = len(places) == len(sent) and all(result.get("tool_call_id") in places for result in results)
    placed = [
        (places[result["tool_call_id"]] if is_by_id else min(place, len(calls) - 1), result)
        for place, result in enumerate(results)
    ]
    return [
        {"name": calls[place]["function"]["name"]} | result | {"tool_call_id": calls[place]["id"]}
        for place, result in sorted(placed, key=lambda pair: pair[0])
    ]


def _with_one_instruction(messages: list[Message], can: Abilities) -> list[Message]:
    """The instructions that open the conversation become one. A later one becomes a user's turn, where it stands."""
    count = next((at for at, each in enumerate(messages) if each["role"] not in INSTRUCTIONS), len(messages))
    count = count if can.system else 0
    first = [messages[0] | {"content": joined([each["content"] for each in messages[:count]])}] if count else []
    later = ({"role": "user", "content": m["content"]} if m["role"] in INSTRUCTIONS else m for m in messages[count:])
    return [*first, *later]


def _merged(messages: list[Message], can: Abilities) -> list[Message]:
    runs: list[list[Message]] = []
    for role, group in groupby(messages, lambda each: each["role"]):
        if role == "user" and runs and runs[-1][0]["role"] == "tool" and not can.user_after_result:
            runs[-1] += group
        elif can.any_order or role not in ("user", "assistant"):
            runs += ([each] for each in group)
        else:
            if role == "assistant" and all(run[0]["role"] in INSTRUCTIONS for run in runs[-1:]):
                runs.append([{"role": "user", "content": ""}])
            runs += (list(run) for _, run in groupby(group, lambda each: each.get("tool_calls") and id(each)))
    return [run[0] | {"content": joined([each["content"] for each in run])} if run[1:] else run[0] for run in runs]


def joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
