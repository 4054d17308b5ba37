"""Checks the JSON schemas that callers send, and joins tools' schemas into the one that constrains an output."""

from collections.abc import Iterator
from typing import Any

from inference.text import compiling, sandbox, validation
from requests_app.core import json_text, limits
from requests_app.core.errors import invalid, quoted

Schema = dict[str, Any]

# These are CPU time. 128 tools with 15 constrained arguments each take about half a second.
SCHEMA_SECONDS = 2
CALL_SECONDS = 10
ORDINARY_SECONDS = 0.02  # This much of each schema is not counted, so that a list may have many small ones.

_DRAFT_3 = ("divisibleBy", "disallow", "extends")
_ALWAYS_TRUE = (("uniqueItems", False), ("propertyNames", {"type": "string"}))  # these need no check
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")


class CompileLimit:
    """Compiles one call's schemas in the sandbox, so that one which no engine could follow is refused at once."""

    def __init__(self, owner: int | None) -> None:
        self._owner, self._spent = owner, 0.0
        self._passed: Schema | list[Any] | None = None
        self._checkable: list[Schema] = []

    def check(self, schema: Schema | list[Any] | None, param: str) -> None:
        """Raises unless the schema compiles in time. It may be any `call_grammars.Source`."""
        if schema is None or schema is self._passed:
            return
        verdict = compiling.examine(json_text.dumps(schema), SCHEMA_SECONDS, self._owner)
        if verdict.fault:
            raise invalid(param, f"cannot be compiled: {verdict.fault}")
        self._passed = schema
        self._spend(verdict.seconds, param)

    def require_checkable(self, schemas: list[Schema], param: str) -> None:
        """Refuses a schema that a finished output could not be checked against."""
        if not schemas or schemas == self._checkable:
            return
        try:
            outcome = sandbox.run(validation.find_fault, schemas, seconds=SCHEMA_SECONDS, owner=self._owner)
        except sandbox.SandboxError as error:
            raise invalid(param, f"is too complex, and reading it {error}") from None
        if outcome.value:
            raise invalid(param, f"is not a valid JSON schema: {outcome.value.rstrip('.')}")
        self._checkable = schemas
        self._spend(outcome.seconds, param)

    def _spend(self, seconds: float, param: str) -> None:
        self._spent += max(0, seconds - ORDINARY_SECONDS)
        if self._spent > CALL_SECONDS:
            rule = f"and the call's other schemas take more than {CALL_SECONDS} s of processor time to compile"
            raise invalid(param, f"{rule}. Split the call")


def require_small(value: Any, param: str, most: int = limits.SCHEMA_BYTES) -> None:
    if json_text.is_longer(value, most):
        raise invalid(param, f"may take at most {most} bytes as JSON")
    if max(depth for _, depth in _nodes(value)) > limits.SCHEMA_DEPTH:
        raise invalid(param, f"may nest at most {limits.SCHEMA_DEPTH} levels deep")


def read(sent: Any, param: str) -> Schema:
    """The schema of an answer."""
    if not isinstance(sent, dict):
        raise invalid(param, "must have a `schema` that is an object")
    require_small(sent, param)
    require_few_properties(sent, param)
    return checked(sent, param)


def checked(schema: Schema, param: str) -> Schema:
    """Returns a copy in the form that engines take. Call `require_small` before, and `CompileLimit` after."""
    return _rebased(schema, "#", param)


def require_few_properties(schema: Schema, param: str) -> None:
    named = (node.get("properties") for node, _ in _nodes(schema) if isinstance(node, dict))
    if (count := sum(len(each) for each in named if isinstance(each, dict))) > limits.SCHEMA_PROPERTIES:
        raise invalid(param, f"may have at most {limits.SCHEMA_PROPERTIES} properties in one schema, and has {count}")


def for_tool_calls(tools: list[Schema], most: int | None, answer: Schema | None) -> Schema:
    """The schema of a list of 1 to `most` calls to these tools. With an `answer` schema, that is allowed instead."""
    calls, definitions = [], {}
    for number, function in enumerate(tool["function"] for tool in tools):
        definitions[f"tool{number}"] = _arguments(function.get("parameters") or {}, f"#/$defs/tool{number}")
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": f"#/$defs/tool{number}"}}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    schema: Schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({"maxItems": most} if most else {})
    if answer is not None:
        definitions["answer"] = _rebased(answer, "#/$defs/answer", "response_format")
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    return schema | {"$defs": definitions}


def for_arguments(parameters: Schema) -> Schema:
    """The schema of one call's arguments. Every reference in it starts with `#/$defs`."""
    return {"$ref": "#/$defs/tool", "$defs": {"tool": _arguments(parameters, "#/$defs/tool")}}


def _arguments(parameters: Schema, root: str) -> Schema:
    arguments = {"type": "object"} | parameters
    if not arguments.keys() & {"$ref", "allOf", "anyOf", "oneOf", "propertyNames"}:
        arguments.setdefault("additionalProperties", False)  # the model must not invent arguments
    require_few_properties(arguments, "tools")
    return _rebased(arguments, root, "tools")


def _rebased(schema: Any, root: str, param: str) -> Any:
    """A copy to be placed at `root`, with its references rewritten. Ids are left out, as they rebase references."""
    if isinstance(schema, list):
        return [_rebased(each, root, param) for each in schema]
    if not isinstance(schema, dict):
        return schema
    _refuse_what_is_not_enforced(schema, param)
    rebased: Schema = {}
    for name, value in schema.items():
        if name == "$ref":
            if not isinstance(value, str) or not (value == "#" or value.startswith("#/")):
                raise invalid(param, f"may refer only to its own parts, as `#/$defs/NAME`, and not to {quoted(value)}")
            rebased[name] = root + value[1:]
        elif name in validation.BY_NAME_KEYWORDS and isinstance(value, dict):
            rebased[name] = {key: _rebased(each, root, param) for key, each in value.items()}
        elif name == "format" and value not in _FORMATS:
            continue  # It is an annotation, such as pydantic's `path`.
        elif name not in ("$id", "id", "$schema", "x-guidance", "discriminator") and (name, value) not in _ALWAYS_TRUE:
            rebased[name] = value if name in validation.DATA_KEYWORDS else _rebased(value, root, param)
    return _with_tag(rebased, schema.get("discriminator"))


def _with_tag(schema: Schema, discriminator: Any) -> Schema:
    """pydantic needs a union's tag, but does not list one that has a default as required. It is written first."""
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(tag, str) and isinstance(properties, dict) and isinstance(required, list)):
        return schema
    others = [name for name in required if name != tag]
    return {"properties": {}} | schema | {"properties": {tag: {}} | properties, "required": [tag, *others]}


def _refuse_what_is_not_enforced(schema: Schema, param: str) -> None:
    """The compiler refuses most of what it cannot enforce, but it would pass over these."""
    if old := next((name for name in _DRAFT_3 if name in schema), None):
        raise invalid(param, f"has `{old}`, a keyword of draft 3 that cannot be enforced")
    if "prefixItems" in schema and ("additionalItems" in schema or isinstance(schema.get("items"), list)):
        raise invalid(param, "mixes `prefixItems` with an older draft's `additionalItems` or list of `items`")
    if "const" in schema or "enum" in schema:
        for node, _ in _nodes([schema.get("const"), schema.get("enum")]):
            for value in node.values() if isinstance(node, dict) else node:
                if isinstance(value, int) and abs(value) > 2**53:  # the compiler holds numbers as 64-bit floats
                    raise invalid(param, f"may have integers of at most 2^53 as constants, and has {quoted(value)}")


def _nodes(value: Any) -> Iterator[tuple[Any, int]]:
    """Each list and object with its depth, the shallow ones first."""
    level, depth = [value], 1
    while level:
        yield from ((node, depth) for node in level)
        inner = (each for node in level for each in (node.values() if isinstance(node, dict) else node))
        level, depth = [each for each in inner if isinstance(each, dict | list)], depth + 1
