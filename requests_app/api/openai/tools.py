"""`tools`, `tool_choice` and `response_format`. Each takes the chat route's form, and the Responses API's."""

import re
from itertools import product
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from requests_app.admission import schemas
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

MODES = ("auto", "none", "required")
TOOLS_BYTES = 4 * limits.SCHEMA_BYTES  # an agent's tools are mostly descriptions, which cost the compiler nothing
NAME = r"[A-Za-z0-9_.:/-]{1,128}"

_FUNCTION = {
    "type": "object",
    "required": ["name"],
    "properties": {
        "name": {"type": "string", "pattern": f"^{NAME}$"},
        "description": {"type": "string", "nullable": True},
        "parameters": {"type": "object", "nullable": True, "description": "A JSON schema."},
    },
}
_TOOL = {
    "type": "object",
    "required": ["type"],
    "properties": {"type": {"enum": ["function"]}},
    "anyOf": [{"required": ["function"], "properties": {"function": _FUNCTION}}, _FUNCTION],
}
_FORMAT = {
    "type": "object",
    "properties": {
        "type": {"enum": ["text", "json_object", "json_schema"]},
        "json_schema": {"type": "object", "properties": {"schema": {"type": "object"}}},
        "schema": {"type": "object", "nullable": True},
    },
}


def _read_tools(sent: Any) -> list[dict[str, Any]]:
    """Returns them in the form that chat templates expect."""
    if not isinstance(sent, list):
        raise ValueError(f"must be a list, not {quoted(sent)}")
    if len(sent) > limits.TOOLS:
        raise ValueError(f"may have at most {limits.TOOLS} tools, and has {len(sent)}")
    schemas.require_small(sent, "tools", TOOLS_BYTES)
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(sent):
        function = _function(tool, f"tools[{index}]")
        if functions.setdefault(function["name"], function) is not function:
            raise invalid(f"tools[{index}]", f"repeats the name {quoted(function['name'])}")
    return [{"type": "function", "function": function} for function in functions.values()]


def _read_tool_choice(sent: Any) -> str | dict[str, str]:
    if isinstance(sent, dict):
        return {"name": _function(sent, "tool_choice")["name"]}
    if sent not in MODES:
        raise ValueError(f"must be {', '.join(MODES)} or a function, not {quoted(sent)}")
    return sent


def _read_text_options(sent: Any) -> schemas.Schema | None:
    if not isinstance(sent, dict):
        raise ValueError(f"must be an object, not {quoted(sent)}")
    return None if sent.get("format") is None else _read_format(sent["format"], "text.format")


def _read_format(sent: Any, param: str = "response_format") -> schemas.Schema | None:
    """Returns the schema that the answer must match, or None for plain text."""
    kind = sent.get("type", None if sent else "text") if isinstance(sent, dict) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise invalid(param, f"must have the `type` text, json_object or json_schema, not {quoted(kind or sent)}")
    holder = sent.get("json_schema") or sent
    schema = holder.get("schema", sent.get("schema")) if isinstance(holder, dict) else None
    if kind != "json_schema" and holder is sent and schema in (None, {}):
        return {"type": "object"} if kind == "json_object" else None
    if kind == "text":
        raise invalid(param, "has a schema, which needs the `type` json_schema or json_object")
    if not isinstance(schema, dict):
        raise invalid(param, "must have a `schema` that is an object")
    schemas.require_small(schema, param)
    schemas.require_few_properties(schema, param)
    return schemas.checked(schema, param)


def _function(sent: Any, param: str) -> dict[str, Any]:
    if not isinstance(sent, dict):
        raise invalid(param, f"must be an object, not {quoted(sent)}")
    if sent.get("type") not in ("function", None):
        message = f"`{param}` has type {quoted(sent['type'])}; only functions are supported."
        raise ApiError("unsupported_feature", message, param)
    function = sent.get("function") or sent
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise invalid(param, f"needs a function's `name`, of up to 128 letters, digits and `_.:/-`, not {quoted(name)}")
    for part, kind, words in ("description", str, "a string"), ("parameters", dict, "a JSON schema"):
        if not isinstance(function.get(part), kind | None):
            raise invalid(param, f"must have {words} as its `{part}`")
    if function.get("parameters") is None:
        for holder, field in product((function, sent), ("parameters", "input_schema", "inputSchema", "schema")):
            if holder.get(field):
                raise invalid(param, f"has a schema as `{field}`, and it must be the function's `parameters`")
    return {
        "name": name,
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {"type": "object", "properties": {}},
    }


Tools = Annotated[
    Any, PlainValidator(_read_tools), WithJsonSchema({"type": "array", "maxItems": limits.TOOLS, "items": _TOOL})
]
ToolChoice = Annotated[Any, PlainValidator(_read_tool_choice), WithJsonSchema({"anyOf": [{"enum": [*MODES]}, _TOOL]})]
ResponseFormat = Annotated[Any, PlainValidator(_read_format), WithJsonSchema(_FORMAT)]
TextOptions = Annotated[
    Any,
    PlainValidator(_read_text_options),
    WithJsonSchema({"type": "object", "properties": {"format": _FORMAT | {"nullable": True}}}),
]
