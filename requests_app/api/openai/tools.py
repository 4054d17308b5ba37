"""`tools` and `tool_choice`. Each takes the chat route's form, and the Responses API's."""

import json
import re
from dataclasses import replace
from itertools import product
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from requests_app.admission.tools import NAME, Tool, ToolChoice, ToolSet, require_bounded
from requests_app.admission.unknown_fields import unknown
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

MODES = ("auto", "none", "required")
DEFAULT_NAMESPACE = "functions"
SEARCH = "tool_search"
# These run on OpenAI's servers, or have a schema that only OpenAI's models know.
_HOSTED = re.compile(
    r"(web_search|file_search|code_interpreter|image_generation|computer|mcp|local_shell|shell|apply_patch|tool_search"
    r"|programmatic_tool_calling)(_[a-z0-9_]{1,40})?"
)

_FUNCTION = {
    "type": "object",
    "required": ["name"],
    "properties": {
        "name": {"type": "string", "pattern": f"^{NAME}$"},
        "description": {"type": "string", "nullable": True},
        "parameters": {"type": "object", "nullable": True, "description": "A JSON schema."},
        "strict": {"type": "boolean", "nullable": True},
    },
}
_TOOL = {
    "type": "object",
    "required": ["type"],
    "properties": {"type": {"enum": ["function"]}},
    "anyOf": [{"required": ["function"], "properties": {"function": _FUNCTION}}, _FUNCTION],
}


def _other(*types: str) -> dict[str, Any]:
    return {"type": "object", "required": ["type"], "properties": {"type": {"enum": list(types)}}}


def is_hosted(sent: Any) -> bool:
    kind = sent.get("type") if isinstance(sent, dict) else None
    return isinstance(kind, str) and bool(_HOSTED.fullmatch(kind)) and sent.get("execution") != "client"


def flat_name(name: str, namespace: Any) -> str:
    """What the model calls a tool. Some families' names cannot have a dot."""
    return f"{namespace}__{name}" if namespace and namespace != DEFAULT_NAMESPACE else name


def add_tools(tools: ToolSet, sent: Any, param: str) -> ToolSet:
    for index, each in enumerate(require_bounded(sent, param)):
        where = f"{param}[{index}]"
        if is_hosted(each):
            tools.omit(each["type"])
        elif isinstance(each, dict) and each.get("type") == "namespace":
            for number, tool in enumerate(_in_namespace(each, where)):
                tools.add(tool, f"{where}.tools[{number}]")
        else:
            tools.add(_tool(each, where), where)
    return tools


def _in_namespace(sent: dict[str, Any], param: str) -> list[Tool]:
    """A function has no place for its namespace's description, so the first one's starts with it."""
    namespace, tools = _name(sent, param), []
    shared = unknown(sent, frozenset({"type", "name", "description", "tools"}))  # A chat upstream gets them on each.
    for index, each in enumerate(require_bounded(sent.get("tools"), f"{param}.tools")):
        tool = _tool(each, f"{param}.tools[{index}]")
        about = "" if index else _description(sent, param)
        description = f"About {namespace}: {about}\n\n{tool.description}" if about else tool.description
        origin = (tool.origin or {"type": "function", "name": tool.name}) | {"namespace": namespace}
        name = flat_name(tool.name, namespace)
        tools.append(replace(tool, name=name, description=description, origin=origin, sent=shared | tool.sent))
    return tools


def _tool(sent: Any, param: str) -> Tool:
    if not isinstance(sent, dict):
        raise invalid(param, f"must be an object, not {quoted(sent)}")
    kind = sent.get("type")
    if kind == "custom":
        return replace(_custom(sent.get("custom") or sent, param), sent=sent)
    if kind == SEARCH:
        return replace(_function(sent | {"name": SEARCH}, param), origin={"type": SEARCH, "name": SEARCH})
    if kind not in ("function", None):
        message = f"`{param}` has type {quoted(kind)}; only functions, custom tools and namespaces are supported."
        raise ApiError("unsupported_feature", message, param)
    return _function(sent, param)


def _function(sent: dict[str, Any], param: str) -> Tool:
    function = sent.get("function") or sent
    name, description = _name(function, param), _description(function, param)
    if not isinstance(function.get("parameters"), dict | None):
        raise invalid(param, "must have a JSON schema as its `parameters`")
    if function.get("parameters") is None:
        for holder, field in product((function, sent), ("parameters", "input_schema", "inputSchema", "schema")):
            if holder.get(field):
                raise invalid(param, f"has a schema as `{field}`, and it must be the function's `parameters`")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return Tool(name, description, parameters, function.get("strict", sent.get("strict")) is True, sent=sent)


def _custom(sent: Any, param: str) -> Tool:
    """A custom tool takes any text. It becomes a function with one argument, `input`."""
    name, text = _name(sent, param), {"type": "string", "description": "The tool's whole input, as plain text."}
    form = sent.get("format") or {"type": "text"}
    grammar = form.get("grammar") or form if isinstance(form, dict) else None
    if not isinstance(grammar, dict) or not (form.get("type") == "text" or isinstance(grammar.get("definition"), str)):
        raise invalid(f"{param}.format", "must be text, or a grammar with a `definition`")
    if grammar.get("syntax") == "regex":
        text["pattern"] = f"^(?:{grammar['definition']})$"
    elif "definition" in grammar:
        text["description"] += f" It must follow this Lark grammar:\n{grammar['definition']}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return Tool(name, _description(sent, param), parameters, "pattern" in text, {"type": "custom", "name": name})


def custom_input(arguments: str) -> str:
    """The text that a model has given a custom tool, under whichever name."""
    values = json.loads(arguments)
    text = values.get("input", next(iter(values.values())) if len(values) == 1 else None)
    return text if isinstance(text, str) else arguments


def _name(sent: Any, param: str) -> str:
    name = sent.get("name") if isinstance(sent, dict) else None
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise invalid(param, f"needs a function's `name`, of up to 128 letters, digits and `_.:/-`, not {quoted(name)}")
    return name


def _description(sent: dict[str, Any], param: str) -> str:
    if not isinstance(sent.get("description"), str | None):
        raise invalid(param, "must have a string as its `description`")
    return sent.get("description") or ""


def _read_choice(sent: Any, param: str = "tool_choice") -> ToolChoice:
    if not isinstance(sent, dict):
        if sent not in MODES:
            raise ValueError(f"must be {', '.join(MODES)} or a function, not {quoted(sent)}")
        return ToolChoice(sent)
    if sent.get("type") != "allowed_tools":
        return ToolChoice("required", [_named(sent, param)], is_single=True)
    allowed = sent.get("allowed_tools") or sent
    if not isinstance(allowed, dict) or (mode := allowed.get("mode") or "auto") not in MODES:
        raise invalid(param, f"must have {', '.join(MODES)} as its `mode`")
    listed = require_bounded(allowed.get("tools"), f"{param}.tools")
    names = [_named(each, f"{param}.tools[{index}]") for index, each in enumerate(listed) if not is_hosted(each)]
    if mode == "required" and not names:
        raise ApiError("unsupported_feature", f"`{param}` requires a call, and allows no tool that Reins has.", param)
    return ToolChoice(mode, names)


def _named(sent: Any, param: str) -> str:
    if is_hosted(sent):
        raise ApiError("unsupported_feature", f"`{param}` demands {sent['type']}, which Reins cannot run.", param)
    return flat_name(_tool(sent, param).name, sent.get("namespace"))


def _tools_field(name: str, item: dict[str, Any]) -> tuple[Any, ...]:
    schema = {"type": "array", "maxItems": limits.TOOLS, "items": item}
    return PlainValidator(lambda sent: add_tools(ToolSet(), sent, name)), WithJsonSchema(schema)


_READ_TOOLS, _TOOLS_SCHEMA = _tools_field("tools", {"anyOf": [_TOOL, _other("custom", "namespace", SEARCH)]})
_READ_FUNCTIONS, _FUNCTIONS_SCHEMA = _tools_field("functions", _FUNCTION)

Tools = Annotated[Any, _READ_TOOLS, _TOOLS_SCHEMA]
Functions = Annotated[Any, _READ_FUNCTIONS, _FUNCTIONS_SCHEMA]
Choice = Annotated[
    Any,
    PlainValidator(_read_choice),
    WithJsonSchema({"anyOf": [{"enum": [*MODES]}, _TOOL, _other("custom", "allowed_tools")]}),
]
FunctionChoice = Annotated[
    Any,
    PlainValidator(lambda sent: _read_choice(sent, "function_call")),
    WithJsonSchema({"anyOf": [{"enum": [*MODES]}, _FUNCTION]}),
]
