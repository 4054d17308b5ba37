"""`response_format` and `text.format`, which each take the other's form too, and vLLM's `structured_outputs`."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from requests_app.admission import schemas
from requests_app.api.decoding import decode
from requests_app.core.errors import ApiError, invalid, quoted

_FORMAT = {
    "type": "object",
    "properties": {
        "type": {"enum": ["text", "json_object", "json_schema"]},
        "json_schema": {"type": "object", "properties": {"schema": {"type": "object"}}},
        "schema": {"type": "object", "nullable": True},
    },
}
_KINDS = {
    "json": {"anyOf": [{"type": "object"}, {"type": "string"}]},
    "json_object": {"type": "boolean"},
    "regex": {"type": "string"},
    "choice": {"type": "array", "items": {"type": "string"}},
    "grammar": {"type": "string"},
}
_ALWAYS_SO = ("disable_any_whitespace", "disable_fallback")  # White space is fixed, and there is only one compiler.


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
    return schemas.read(schema, param)


def _read_structured(sent: Any) -> tuple[str, Any]:
    """Returns "json" with a schema, or else a `SamplingParams.constraint`."""
    if not isinstance(sent, dict):
        raise ValueError(f"must be an object, not {quoted(sent)}")
    # vLLM's own class, when it is serialized, has every field, and some private ones.
    given = {name: value for name, value in sent.items() if value is not None and value is not False}
    given = {name: value for name, value in given.items() if name not in _ALWAYS_SO and not name.startswith("_")}
    if others := sorted(given.keys() - _KINDS.keys()):
        message = f"`structured_outputs` cannot have {quoted(others[0])}. It takes one of: {', '.join(_KINDS)}."
        raise ApiError("unsupported_feature", message, "structured_outputs")
    if len(given) != 1:
        raise ValueError(f"must have exactly one of: {', '.join(_KINDS)}")
    [(kind, value)] = given.items()
    schemas.require_small([value], param := f"structured_outputs.{kind}")
    if kind == "json_object":
        if value is not True:
            raise invalid(param, f"must be true or false, not {quoted(value)}")
        return "json", {"type": "object"}
    if kind == "json":
        return "json", schemas.read(_parsed_schema(value, param), param)
    texts = value if kind == "choice" else [value]
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) and text for text in texts)):
        raise invalid(
            param, f"must be {'a list of strings, with none' if kind == 'choice' else 'a string, and not'} empty"
        )
    if kind == "grammar" and "%llguidance" in value:  # Those could lift the bounds on what a mask may cost.
        raise invalid(param, "may not set options with `%llguidance`")
    return kind, value


def _parsed_schema(value: Any, param: str) -> schemas.Schema:
    with suppress(ApiError):
        if isinstance(schema := decode(value) if isinstance(value, str) else value, dict):
            return schema
    raise invalid(param, "must be a JSON schema: an object, or its text")


def in_chat_form(sent: dict[str, Any]) -> dict[str, Any]:
    """A valid format that is not plain text, as /v1/chat/completions takes it."""
    holder = sent.get("json_schema") or sent
    if sent["type"] == "json_object" and holder is sent and not sent.get("schema"):
        return {"type": "json_object"}
    named = {name: value for name, value in holder.items() if name not in ("type", "json_schema") and value is not None}
    schema = holder.get("schema", sent.get("schema"))
    return {"type": "json_schema", "json_schema": {"name": "output", **named, "schema": schema}}


ResponseFormat = Annotated[Any, PlainValidator(_read_format), WithJsonSchema(_FORMAT)]
StructuredOutputs = Annotated[
    Any, PlainValidator(_read_structured), WithJsonSchema({"type": "object", "properties": _KINDS})
]
TextOptions = Annotated[
    Any,
    PlainValidator(_read_text_options),
    WithJsonSchema({"type": "object", "properties": {"format": _FORMAT | {"nullable": True}}}),
]
