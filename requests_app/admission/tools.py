"""The tools of a call, whichever API declared them, and what an engine needs to parse and constrain calls."""

from dataclasses import dataclass, field
from typing import Any

from requests_app.admission import schemas
from requests_app.admission.loosening import loosened, needs_check
from requests_app.admission.schemas import Schema
from requests_app.core import limits
from requests_app.core.errors import invalid, quoted

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
TOOLS_BYTES = 4 * limits.SCHEMA_BYTES  # an agent's tools are mostly descriptions, which cost the compiler nothing


@dataclass(frozen=True)
class Tool:
    """To the model, every kind of tool is a function."""

    name: str
    description: str
    parameters: Schema
    is_strict: bool = False
    origin: dict[str, str] | None = None  # the `type`, `name` and `namespace` that it was declared with, if they differ
    sent: dict[str, Any] = field(default_factory=dict, compare=False)  # A chat upstream gets the rest of its fields.

    @property
    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass
class ToolSet:
    by_name: dict[str, Tool] = field(default_factory=dict)
    omitted: list[str] = field(default_factory=list)  # the types of tools that only their API's maker can run

    def add(self, tool: Tool, param: str, replaces: bool = False) -> None:
        if tool.name in self.by_name and not replaces:
            raise invalid(param, f"repeats the name {quoted(tool.name)}")
        self.by_name[tool.name] = tool
        if len(self.by_name) > limits.TOOLS:
            raise invalid(param, f"is one too many: a call may have at most {limits.TOOLS} tools")

    def update(self, other: "ToolSet", param: str) -> None:
        """The other set's tools replace any that have the same names."""
        for tool in other.by_name.values():
            self.add(tool, param, replaces=True)
        for kind in other.omitted:
            self.omit(kind)

    def omit(self, kind: str) -> None:
        if kind not in self.omitted and len(self.omitted) < limits.TOOLS:
            self.omitted.append(kind)

    @property
    def for_template(self) -> list[dict[str, Any]]:
        return [tool.for_template for tool in self.by_name.values()]


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # or "none", or "required"
    names: list[str] | None = None  # the only tools that may be called
    is_single: bool = False


def require_bounded(sent: Any, param: str) -> list[Any]:
    """Call it on a list of tools before reading them."""
    if not isinstance(sent, list):
        raise invalid(param, f"must be a list, not {quoted(sent)}")
    if len(sent) > limits.TOOLS:
        raise invalid(param, f"may have at most {limits.TOOLS} tools, and has {len(sent)}")
    schemas.require_small(sent, param, TOOLS_BYTES)
    return sent


def allowed_tools(tools: ToolSet, choice: ToolChoice) -> list[Tool]:
    if choice.mode == "required" and not tools.by_name:
        raise invalid("tool_choice", "asks for a call, and there are no `tools` that Reins can offer the model")
    for name in choice.names or ():
        if name not in tools.by_name:
            raise invalid("tool_choice", f"names {quoted(name)}, which is not among the `tools`")
    names = () if choice.mode == "none" else tools.by_name if choice.names is None else choice.names
    return [tools.by_name[name] for name in dict.fromkeys(names)]


def params_for(tools: ToolSet, choice: ToolChoice, answer: Schema | None) -> dict[str, Any]:
    """When a call is required, or the answer has a schema, the output is constrained to one schema for both."""
    if not (allowed := allowed_tools(tools, choice)):
        return {}
    params = {
        "tools": tools.for_template,
        "tool_origins": {tool.name: tool.origin for tool in allowed if tool.origin},
        "parallel_tool_calls": not choice.is_single,
        "must_call": choice.mode == "required",
    }
    if choice.mode == "required" or answer is not None:
        offered, most = [tool.for_template for tool in allowed], 1 if choice.is_single else None
        joined = schemas.for_tool_calls(offered, most, answer if choice.mode == "auto" else None)
        calls = schemas.checked(joined, "tools")
        # If a grammar holds the schema of all the calls, no tool needs a check of its own.
        whole = {tool.name: schemas.for_arguments(tool.parameters) for tool in allowed} if needs_check(calls) else {}
        checked = {name: schema for name, schema in whole.items() if needs_check(schema)}
        return params | {"schema": loosened(calls), "checked_schemas": checked}
    # A model can write a call in a way that starts no grammar, so every call to a strict tool is checked too.
    strict = {tool.name: schemas.for_arguments(tool.parameters) for tool in allowed if tool.is_strict}
    if not strict and len(allowed) == len(tools.by_name):
        return params
    held = {tool.name: loosened(strict[tool.name]) if tool.is_strict else None for tool in allowed}
    return params | {"call_schemas": held, "checked_schemas": strict}
