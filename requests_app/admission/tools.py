"""`tools`, `tool_choice` and `response_format`. Each takes the chat route's form, and the Responses API's."""

import re
from typing import Any

from requests_app.admission import schemas
from requests_app.admission.fields import StrictField
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

MODES = ("auto", "none", "required")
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
_IS_FUNCTION = {"type": "object", "required": ["type"], "properties": {"type": {"enum": ["function"]}}}
_EITHER_FORM = {"anyOf": [{"required": ["function"], "properties": {"function": _FUNCTION}}, _FUNCTION]}


class Tools(StrictField):
    """Read as chat templates expect them."""

    json_schema = {"type": "array", "maxItems": limits.TOOLS, "items": {"allOf": [_IS_FUNCTION, _EITHER_FORM]}}

    def to_internal_value(self, data: Any) -> list[dict[str, Any]]:
        if not isinstance(data, list):
            raise self.refusal("must be a list", data)
        if len(data) > limits.TOOLS:
            raise invalid("tools", f"may have at most {limits.TOOLS} tools, and has {len(data)}")
        schemas.require_small(data, "tools")
        functions: dict[str, dict[str, Any]] = {}
        for index, tool in enumerate(data):
            function = _function(tool, f"tools[{index}]")
            if functions.setdefault(function["name"], function) is not function:
                raise invalid(f"tools[{index}]", f"repeats the name {quoted(function['name'])}")
        return [{"type": "function", "function": function} for function in functions.values()]


class ToolChoice(StrictField):
    """Read as a mode, or as {"name": …}."""

    json_schema = {"anyOf": [{"enum": list(MODES)}, {"allOf": [_IS_FUNCTION, _EITHER_FORM]}]}

    def to_internal_value(self, data: Any) -> str | dict[str, str]:
        if isinstance(data, dict):
            return {"name": _function(data, "tool_choice")["name"]}
        if data not in MODES:
            raise self.refusal(f"must be {', '.join(MODES)} or a function", data)
        return data


class ResponseFormat(StrictField):
    """Read as a schema, or as None for plain text."""

    json_schema = {
        "type": "object",
        "properties": {
            "type": {"enum": ["text", "json_object", "json_schema"]},
            "json_schema": {"type": "object", "properties": {"schema": {"type": "object"}}},
        },
    }

    def to_internal_value(self, data: Any) -> schemas.Schema | None:
        return read_format(data, "response_format")


class TextOptions(StrictField):
    json_schema = {"type": "object", "properties": {"format": ResponseFormat.json_schema | {"nullable": True}}}

    def to_internal_value(self, data: Any) -> schemas.Schema | None:
        if not isinstance(data, dict):
            raise self.refusal("must be an object", data)
        return None if data.get("format") is None else read_format(data["format"], "text.format")


def read_format(sent: Any, param: str) -> schemas.Schema | None:
    kind = sent.get("type", None if sent else "text") if isinstance(sent, dict) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise invalid(param, f"must have the `type` text, json_object or json_schema, not {quoted(kind or sent)}")
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    holder = sent.get("json_schema") or sent
    if not isinstance(holder, dict) or not isinstance(holder.get("schema"), dict):
        raise invalid(param, "must have a `schema` that is an object")
    schemas.require_small(holder["schema"], param)
    return schemas.checked(holder["schema"], param)


def resolve(asked: dict[str, Any]) -> dict[str, Any]:
    """The SamplingParams fields that follow from them."""
    tools, choice = asked.get("tools", []), asked.get("tool_choice", "auto")
    answer, is_parallel = asked.get("response_format"), asked.get("parallel_tool_calls", True)
    if choice not in ("auto", "none") and not tools:
        raise invalid("tool_choice", "asks for a call, and there are no `tools`")
    if choice == "none" or not tools:
        return {"schema": answer}
    allowed = tools
    if isinstance(choice, dict):
        allowed, is_parallel = [tool for tool in tools if tool["function"]["name"] == choice["name"]], False
        if not allowed:
            raise invalid("tool_choice", f"names {quoted(choice['name'])}, which is not among the `tools`")
    found = {"tools": tools, "parallel_tool_calls": is_parallel, "must_call": choice != "auto"}
    if choice == "auto" and answer is None:
        return found
    calls = schemas.of_calls(allowed, None if is_parallel else 1, answer if choice == "auto" else None)
    return found | {"schema": schemas.checked(calls, "tools")}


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
    return {
        "name": name,
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {"type": "object", "properties": {}},
    }
