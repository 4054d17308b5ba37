"""`response_format` and `text.format`. Each takes the chat route's form, and the Responses API's."""

from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from requests_app.admission import schemas
from requests_app.core.errors import invalid, quoted

_FORMAT = {
    "type": "object",
    "properties": {
        "type": {"enum": ["text", "json_object", "json_schema"]},
        "json_schema": {"type": "object", "properties": {"schema": {"type": "object"}}},
        "schema": {"type": "object", "nullable": True},
    },
}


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


def in_chat_form(sent: dict[str, Any]) -> dict[str, Any]:
    """A valid format that is not plain text, as /v1/chat/completions takes it."""
    holder = sent.get("json_schema") or sent
    if sent["type"] == "json_object" and holder is sent and not sent.get("schema"):
        return {"type": "json_object"}
    named = {name: value for name, value in holder.items() if name not in ("type", "json_schema") and value is not None}
    schema = holder.get("schema", sent.get("schema"))
    return {"type": "json_schema", "json_schema": {"name": "output", **named, "schema": schema}}


ResponseFormat = Annotated[Any, PlainValidator(_read_format), WithJsonSchema(_FORMAT)]
TextOptions = Annotated[
    Any,
    PlainValidator(_read_text_options),
    WithJsonSchema({"type": "object", "properties": {"format": _FORMAT | {"nullable": True}}}),
]
