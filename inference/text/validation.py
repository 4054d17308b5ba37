"""Finds where JSON does not match a schema. A schema controls how long that takes, so call it in the sandbox."""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn
from urllib.parse import quote

import jsonschema_rs

Schema = dict[str, Any]

DATA_KEYWORDS = ("const", "enum", "default", "examples", "dependentRequired")  # these hold no schemas
BY_NAME_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_ANNOTATIONS = ("title", "description", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$id", "$schema")


def find_mismatch(schema: Schema, text: str, may_be_cut: bool) -> str | None:
    """What is wrong with the text, if anything.

    A text that may have been cut off is judged only if it is surely whole.
    """
    try:
        value = json.loads(text.encode(), parse_float=Decimal, parse_constant=_refuse)
    except ValueError as error:
        return None if may_be_cut else f"it is not JSON ({error})"
    if may_be_cut and not isinstance(value, dict | list | str):
        return None
    validator = _validator(schema)
    if validator.is_valid(value):
        return None
    return _describe(next(iter(validator.iter_errors(value))))


def find_fault(schemas: list[Schema]) -> str | None:
    """Why an output could not be checked against one of these schemas, if there is a reason."""
    try:
        for schema in schemas:
            _validator(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return str(error).partition("\n")[0][:300]
    return None


def _validator(schema: Schema) -> Any:
    current = rewritten(schema, _in_current_draft)
    return jsonschema_rs.Draft202012Validator(current, validate_formats=True, retriever=_refuse)


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy in which `change` has replaced the schema, and each schema inside it."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for name, value in schema.items():
        if name in BY_NAME_KEYWORDS and isinstance(value, dict):
            copy[name] = {key: rewritten(each, change) for key, each in value.items()}
        else:
            copy[name] = value if name in DATA_KEYWORDS else rewritten(value, change)
    return change(copy)


def _in_current_draft(schema: Schema) -> Schema:
    """Rewrites what admission takes and the validator refuses: older drafts' forms, and annotations of any type."""
    schema = {name: value for name, value in schema.items() if name not in _ANNOTATIONS}
    for exclusive, inclusive in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", True)
    if schema.get("prefixItems") == []:
        del schema["prefixItems"]
    for name in ("required", "type"):
        if isinstance(names := schema.get(name), list):
            schema[name] = list(dict.fromkeys(names))
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = quote(reference, safe="#/$%:")
    return schema


def _describe(error: jsonschema_rs.ValidationError) -> str:
    """Explains the error.

    For an `anyOf` it follows the branch that matched furthest, such as that of the tool called.
    """
    while branches := [branch for branch in getattr(error.kind, "context", ()) if branch]:
        error = max(branches, key=lambda branch: min(len(each.instance_path) for each in branch))[0]
    path = "".join(f"/{step}" for step in error.instance_path)
    return f"at {path or 'the top level'}, {error.message}"[:300]


def _refuse(name: str) -> NoReturn:
    """Raises for a constant such as NaN, which is not JSON, and for a reference, which must never be fetched."""
    raise ValueError(f"{name} is not allowed")
