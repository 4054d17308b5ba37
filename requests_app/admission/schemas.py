"""Checks the JSON schemas that callers send, and joins tools' schemas into the one that constrains an output."""

from collections.abc import Iterator
from typing import Any

from inference.text.grammar import compile_error
from requests_app.core import limits
from requests_app.core.errors import invalid, quoted
from requests_app.models.fields import compact_json

Schema = dict[str, Any]

_DATA = ("const", "enum", "default", "examples")  # these keywords hold plain data, and not schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


def require_small(value: Any, param: str) -> None:
    if (size := len(compact_json(value))) > limits.SCHEMA_BYTES:
        raise invalid(param, f"may take at most {limits.SCHEMA_BYTES} bytes as JSON, and takes {size}")
    if max(depth for _, depth in _nodes(value)) > limits.SCHEMA_DEPTH:
        raise invalid(param, f"may nest at most {limits.SCHEMA_DEPTH} levels deep")


def checked(schema: Schema, param: str) -> Schema:
    """Returns a copy that is sure to compile. Call `require_small` first."""
    schema = _rebased(schema, "#", param)
    objects = [(node, depth) for node, depth in _nodes(schema) if isinstance(node, dict)]
    properties = sum(len(node["properties"]) for node, _ in objects if isinstance(node.get("properties"), dict))
    if properties > limits.SCHEMA_PROPERTIES:
        raise invalid(param, f"may have at most {limits.SCHEMA_PROPERTIES} properties in all, and has {properties}")
    # The compiler follows references by recursion, each at most once on one path, so this sum bounds its stack.
    depths = {node["$ref"]: depth for node, depth in objects if isinstance(node.get("$ref"), str)}
    if sum(depths.values()) > limits.SCHEMA_REFERENCE_DEPTH:
        rule = f"has too many different `$ref`s: their depths may add up to at most {limits.SCHEMA_REFERENCE_DEPTH}"
        raise invalid(param, rule)
    if fault := compile_error(schema):
        raise invalid(param, f"cannot be compiled: {fault.rstrip('.')}")
    return schema


def for_tool_calls(tools: list[Schema], most: int | None, answer: Schema | None) -> Schema:
    """The schema of a list of 1 to `most` calls to these tools. With an `answer` schema, that is allowed instead."""
    calls, definitions = [], {}
    for number, function in enumerate(tool["function"] for tool in tools):
        arguments = {"type": "object"} | (function.get("parameters") or {})
        if not arguments.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:  # the model must not invent arguments
            arguments.setdefault("additionalProperties", False)
        definitions[f"tool{number}"] = _rebased(arguments, f"#/$defs/tool{number}", "tools")
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": f"#/$defs/tool{number}"}}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    schema: Schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({"maxItems": most} if most else {})
    if answer is not None:
        definitions["answer"] = _rebased(answer, "#/$defs/answer", "response_format")
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    return schema | {"$defs": definitions}


def _rebased(schema: Any, root: str, param: str) -> Any:
    """A copy to be placed at `root`, with its references rewritten. Ids are left out, as they rebase references."""
    if isinstance(schema, list):
        return [_rebased(each, root, param) for each in schema]
    if not isinstance(schema, dict):
        return schema
    rebased: Schema = {}
    for name, value in schema.items():
        if name == "$ref":
            if not isinstance(value, str) or not (value == "#" or value.startswith("#/")):
                raise invalid(param, f"may refer only to its own parts, as `#/$defs/NAME`, and not to {quoted(value)}")
            rebased[name] = root + value[1:]
        elif name in _BY_NAME and isinstance(value, dict):
            rebased[name] = {key: _rebased(each, root, param) for key, each in value.items()}
        elif name not in ("$id", "id", "$schema", "x-guidance"):
            rebased[name] = value if name in _DATA else _rebased(value, root, param)
    return rebased


def _nodes(value: Any) -> Iterator[tuple[Any, int]]:
    """Each list and object with its depth, the shallow ones first."""
    level, depth = [value], 1
    while level:
        yield from ((node, depth) for node in level)
        inner = (each for node in level for each in (node.values() if isinstance(node, dict) else node))
        level, depth = [each for each in inner if isinstance(each, dict | list)], depth + 1
