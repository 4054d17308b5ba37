"""Writes tools and tool calls into the messages, in the Hermes format, for a chat template that has no tools."""

import hashlib
import json
import re
from itertools import groupby
from typing import Any

from inference.text.parsers import CALL_TAGS

Message = dict[str, Any]

_TOOLS_PROMPT = """\
You can call functions. Each line between these tags describes one, with a JSON schema for its arguments:
<tools>
{tools}
</tools>

To call a function, write its name and its arguments as JSON, like this, and you will be given the result:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>"""


def adapt_to_template(template: str, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    if not re.search(r"\btool_calls\b", template):
        messages = _as_plain_turns(messages)
    elif "length 9" in template:  # Mistral's templates refuse a tool call id that does not have 9 characters
        messages = [_with_short_ids(message) for message in messages]
    if tools and not re.search(r"\btools\b", template):
        tools_prompt = _TOOLS_PROMPT.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        first, *rest = messages
        if first["role"] in ("system", "developer"):
            return [first | {"content": f"{first['content']}\n\n{tools_prompt}"}, *rest]
        if not re.search("system role (is )?not supported", template, re.IGNORECASE):
            return [{"role": "system", "content": tools_prompt}, *messages]
        return [first | {"content": f"{tools_prompt}\n\n{first['content']}"}, *rest]
    return messages


def _as_plain_turns(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda each: each["role"] == "tool" and not each.get("tool_calls")):
        if are_results:  # They make one turn, because many templates insist that the roles alternate.
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += map(_with_calls_as_text, group)
    return turns


def _with_calls_as_text(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    functions = ({name: call["function"].get(name) for name in ("name", "arguments")} for call in calls)
    lines = [message["content"], *(f"{CALL_TAGS[0]}\n{_json(each)}\n{CALL_TAGS[1]}" for each in functions)]
    return {"role": message["role"], "content": "\n".join(filter(None, lines))}


def _with_short_ids(message: Message) -> Message:
    def short(given: Any) -> str:
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
