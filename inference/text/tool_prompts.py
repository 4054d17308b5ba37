"""Writes tools and tool calls as text, in the Hermes format, for a chat template that cannot render them."""

import json
from itertools import groupby
from typing import Any

from inference.text.formats import HERMES

Message = dict[str, Any]
Tool = dict[str, Any]

_TOOLS_PROMPT = """\
You can call functions. Each line between these tags describes one, with a JSON schema for its arguments:
<tools>
{tools}
</tools>

To call a function, write its name and its arguments as JSON, like this, and you will be given the result:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>"""


def describe(tools: list[Tool]) -> str:
    return _TOOLS_PROMPT.format(tools="\n".join(as_json(tool["function"]) for tool in tools))


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda each: each["role"] == "tool"):
        written = map(_with_own_calls, group)
        if are_results:  # They make one turn, because many templates insist that the roles alternate.
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in written)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += written
    return turns


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_own_calls(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    functions = ({name: call["function"].get(name) for name in ("name", "arguments")} for call in calls)
    lines = [message["content"], *(f"{HERMES.opener}\n{as_json(each)}\n{HERMES.closer}" for each in functions)]
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, lines))}
