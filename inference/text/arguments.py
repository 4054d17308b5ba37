"""Some models write a call's arguments as bare text in tags. Only the tool's schema can say what type each one has."""

import json
from functools import reduce
from typing import Any, NoReturn
from urllib.parse import unquote

Schema = dict[str, Any]

_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # Some templates write these, so their models do.
_MOST_BRANCHES = 64


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


DECODER = json.JSONDecoder(parse_constant=_refuse)


def referred(reference: str, root: Any) -> Any:
    """The part of a schema that a reference such as `#/$defs/City` names."""
    steps = [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]]
    return reduce(lambda node, step: node[int(step) if isinstance(node, list) else step], steps, root)


def branches(schema: Any, root: Any) -> list[Schema]:
    """A schema's alternatives, with its references followed. What cannot be followed allows anything."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found
        if not isinstance(node := waiting.pop(0), dict):
            found.append({})
        elif node.keys() & {"type", "enum", "const", "properties"}:
            found.append(node)
        elif isinstance(inner := node.get("anyOf") or node.get("oneOf") or node.get("allOf"), list):
            waiting += inner[:_MOST_BRANCHES]
        else:
            try:
                waiting.append(referred(node["$ref"], root))
            except (LookupError, TypeError, ValueError, AttributeError):
                found.append({})
    return [*found, {}]


def types_of(alternatives: list[Schema]) -> set[str] | None:
    """The JSON types that the alternatives allow, or None for any."""
    types: set[str] = set()
    for schema in alternatives:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        names = [*map(_type_of, values)] if isinstance(values, list) else schema.get("type")
        if not names:
            return None
        types.update(str(name) for name in (names if isinstance(names, list) else [names]))
    return {"number" if name == "integer" else name for name in types}


def is_text(alternatives: list[Schema]) -> bool:
    """Whether the value can only be a string or null. Templates write any other value as JSON."""
    return types_of(alternatives) in ({"string"}, {"string", "null"})


def has_syntax(alternatives: list[Schema]) -> bool:
    """A grammar can hold a string to a pattern or a format only as JSON, so such a string may come in quotes."""
    return any(schema.keys() & {"pattern", "format"} for schema in alternatives)


def as_json(text: str, name: str, parameters: Any, is_held: bool) -> str:
    """The JSON of the argument `name`. A number keeps every digit, and a string all of its white space."""
    alternatives = []
    for holder in branches(parameters, parameters):
        properties = holder.get("properties")
        if isinstance(properties, dict) and name in properties:
            alternatives += branches(properties[name], parameters)
    types, written = types_of(alternatives or [{}]), _FROM_PYTHON.get(text.strip(), text.strip())
    try:
        found = _type_of(DECODER.decode(written))
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    if found == "string" and is_text(alternatives):
        is_json = is_held and has_syntax(alternatives)
    else:
        is_json = types is None or found in types
    return written if is_json else json.dumps(text, ensure_ascii=False)


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")
