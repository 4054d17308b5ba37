"""Anthropic's `tools` and `tool_choice`."""

import json
import re
from typing import Any

from requests_app.admission.tools import NAME, Tool, ToolChoice, ToolSet, require_bounded
from requests_app.core.errors import ApiError, invalid, quoted

_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
# Anthropic's own tools run on its servers, or have a schema that only its models know.
_HOSTED = re.compile(r"[a-z0-9_]{1,50}_[0-9]{8}|mcp_toolset|tool_search_tool_(regex|bm25)")


def read_tools(sent: list[Any]) -> ToolSet:
    tools = ToolSet()
    for index, each in enumerate(require_bounded(sent, "tools")):
        add_tool(tools, each, f"tools[{index}]")
    return tools


def add_tool(tools: ToolSet, sent: Any, param: str, replaces: bool = False) -> str:
    """Returns the tool's name, which is empty if the tool is left out."""
    if not isinstance(sent, dict):
        raise invalid(param, f"must be an object, not {quoted(sent)}")
    require_bounded([sent], param)
    kind, name, description = sent.get("type") or "custom", sent.get("name"), sent.get("description") or ""
    if isinstance(kind, str) and _HOSTED.fullmatch(kind):
        tools.omit(kind)
        return ""
    if kind != "custom":
        raise ApiError("unsupported_feature", f"`{param}` has type {quoted(kind)}, which is not supported.", param)
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise invalid(f"{param}.name", f"must have up to 128 letters, digits and `_.:/-`, not {quoted(name)}")
    if not isinstance(description, str):
        raise invalid(f"{param}.description", "must be a string")
    if not isinstance(sent.get("input_schema"), dict):
        raise invalid(f"{param}.input_schema", "must be a JSON schema")
    if examples := sent.get("input_examples"):
        description += f"\n\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
    tools.add(Tool(name, description, sent["input_schema"], sent.get("strict") is True, sent=sent), param, replaces)
    return name


def read_choice(sent: dict[str, Any]) -> ToolChoice:
    kind = sent.get("type")
    if not isinstance(kind, str) or kind not in _MODES:
        raise invalid("tool_choice.type", f"must be one of {', '.join(_MODES)}, not {quoted(kind)}")
    if kind != "tool":
        return ToolChoice(_MODES[kind], is_single=sent.get("disable_parallel_tool_use") is True)
    if not isinstance(sent.get("name"), str):
        raise invalid("tool_choice.name", "must be a string")
    return ToolChoice("required", [sent["name"]], is_single=True)
