"""Takes out of a schema what a grammar cannot hold. The result allows more, so the finished output must be checked."""

import re
from functools import partial
from typing import Any

from inference.text.arguments import Schema, branches
from inference.text.validation import rewritten

_ONLY_CHECKED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
)
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_PART = re.compile(r"\\.|\(\?<?[=!]|\[\^\]|.", re.DOTALL)


def loosened(schema: Schema) -> Schema:
    """The schema without the rules that no grammar can enforce. It equals `schema` if there are none."""
    return rewritten(schema, partial(_loosen, schema))


def needs_check(schema: Schema) -> bool:
    """Whether an output that the grammar allows can still break the schema."""
    return rewritten(loosened(schema), _without_open_objects) != schema


def _without_open_objects(schema: Schema) -> Schema:
    """A grammar compares keys as they are written, so an additional key can spell a listed one with an escape."""
    is_open = schema.get("additionalProperties") is not False and schema.keys() & {"properties", "patternProperties"}
    return {} if is_open or "minProperties" in schema else schema


def _loosen(root: Schema, schema: Schema) -> Schema:
    if schema.get("not") in ({}, True):  # This is how zod writes `undefined`.
        return {"allOf": [False]} | ({"$defs": schema["$defs"]} if "$defs" in schema else {})
    loose = {name: value for name, value in schema.items() if name not in _ONLY_CHECKED}
    if "oneOf" in loose:
        loose.setdefault("anyOf", loose.pop("oneOf"))
    if isinstance(pattern := loose.get("pattern"), str):
        loose["pattern"] = _without_assertions(pattern)
    patterns = loose.get("patternProperties")
    if isinstance(patterns, dict) and any(_without_assertions(each) != each for each in patterns):
        loose = {name: loose[name] for name in loose if name not in ("patternProperties", "additionalProperties")}
    if "propertyNames" in schema and not (loose.get("properties") or "patternProperties" in schema):
        loose |= _for_keys(schema["propertyNames"], root, loose.get("additionalProperties", True))
    return loose


def _for_keys(allowed: Any, root: Schema, value: Any) -> Schema:
    """The keywords that allow only these keys, where there are any."""
    is_direct = isinstance(allowed, dict) and allowed.keys() & {"pattern", "format", "minLength", "maxLength"}
    alternatives = [allowed] if is_direct else branches(allowed, root)
    keys = alternatives[0] if len(alternatives) == 1 else {}
    names = [keys["const"]] if "const" in keys else keys.get("enum")
    if isinstance(names, list):
        return {"properties": {name: value for name in names if isinstance(name, str)}, "additionalProperties": False}
    pattern = _UUID if keys.get("format") == "uuid" else keys.get("pattern")
    if pattern is None and keys.keys() & {"minLength", "maxLength"}:
        pattern = f"^.{{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    if not isinstance(pattern, str):
        return {}
    return {"patternProperties": {_without_assertions(pattern): value}, "additionalProperties": False}


def _without_assertions(pattern: str) -> str:
    """Leaves out look-arounds and word boundaries, and lets a back-reference match anything."""
    if not re.search(r"\(\?<?[=!]|\\[bB1-9]|\[\^\]", pattern):
        return pattern
    kept, depth, is_in_set = [], 0, False  # `depth` counts the open groups, from the start of a look-around
    for part in _PART.findall(pattern):
        was_in_set, was_inside = is_in_set, depth > 0
        if is_in_set or part == "[":
            is_in_set = part[-1] != "]" or part == r"\]"
        elif part.startswith("(?") or (part == "(" and depth):
            depth += 1
        elif part == ")" and depth:
            depth -= 1
        if was_inside or depth or (part in (r"\b", r"\B") and not was_in_set):
            continue
        is_reference = not was_in_set and re.fullmatch(r"\\[1-9]", part)
        kept.append("(?:.*)" if is_reference else r"[\s\S]" if part == "[^]" and not was_in_set else part)
    return "".join(kept)
