"""A conversation as clients send it, turned into what chat templates expect."""

from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from requests_app.admission.images import KINDS, Part, content_fields, media_part, text_part, without_plain_parts
from requests_app.admission.unknown_fields import unknown
from requests_app.api import opaque
from requests_app.api.decoding import decode
from requests_app.api.validation import require_short
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
KEPT_TEXTS = ("name", "tool_call_id", "reasoning_content")
UNSUPPORTED = ("audio", "images")  # leaving one out would change the answer

# The fields that are read. OpenAI's client adds `parsed` to what it sends back.
_MESSAGE_FIELDS = frozenset(
    {"role", "content", "refusal", "reasoning", "tool_calls", "function_call", "prefix", "parsed", *KEPT_TEXTS}
)
_TEXT_FIELDS = frozenset({"type", "text", "refusal", "annotations", "logprobs", "parsed"})
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# The Responses API's parts: the chat route's name for each, and for its fields.
_FLAT_PARTS = {
    "input_image": ("image_url", {"image_url": "url", "detail": "detail", "file_id": "file_id"}),
    "input_file": ("file", {"file_url": "file_data"} | {name: name for name in ("file_data", "filename", "file_id")}),
}

_MESSAGE_SCHEMA = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"enum": list(ROLES)},
        "content": {"anyOf": [{"type": "string", "nullable": True}, {"type": "array", "items": {}}]},
        "tool_calls": {"type": "array", "nullable": True, "items": {"type": "object"}},
        "tool_call_id": {"type": "string", "nullable": True},
    },
}


def _read_messages(sent: Any) -> list[dict[str, Any]]:
    if not isinstance(sent, list) or not sent:
        raise ValueError(f"must be a list of at least one message, not {quoted(sent)}")
    for index, message in enumerate(sent[:-1]):
        if isinstance(message, dict) and message.get("prefix"):
            raise invalid(f"messages[{index}].prefix", "may be set only on the last message")
    return without_plain_parts([read_message(message, f"messages[{index}]") for index, message in enumerate(sent)])


Messages = Annotated[
    Any, PlainValidator(_read_messages), WithJsonSchema({"type": "array", "minItems": 1, "items": _MESSAGE_SCHEMA})
]


def _read_prediction(sent: Any) -> str:
    if not isinstance(sent, dict) or sent.get("type", "content") != "content" or sent.get("content") is None:
        raise ValueError(f'must be like {{"type": "content", "content": "…"}}, not {quoted(sent)}')
    return read_content(sent["content"], "prediction.content")


_PREDICTION_SCHEMA = {
    "type": "object",
    "required": ["content"],
    "properties": {
        "type": {"enum": ["content"]},
        "content": {"anyOf": [{"type": "string"}, {"type": "array", "items": {}}]},
    },
}
Prediction = Annotated[Any, PlainValidator(_read_prediction), WithJsonSchema(_PREDICTION_SCHEMA)]


def read_message(sent: Any, param: str) -> dict[str, Any]:
    if not isinstance(sent, dict):
        raise invalid(param, f"must be an object with a role and content, not {quoted(sent)}")
    role = sent.get("role")
    if role not in ROLES:
        raise invalid(f"{param}.role", f"must be one of {', '.join(ROLES)}, not {quoted(role)}")
    if sent.get("content") is None and role not in ("assistant", "function"):
        raise ApiError("missing_field", f"`{param}.content` is required.", f"{param}.content")
    for name in UNSUPPORTED:
        if sent.get(name):
            raise ApiError(
                "unsupported_feature", f"`{param}.{name}` is not supported. Leave it out.", f"{param}.{name}"
            )
    role, content = "tool" if role == "function" else role, sent.get("content")
    message: dict[str, Any] = {"role": role}
    carried = unknown(sent, _MESSAGE_FIELDS)
    if role == "assistant" and isinstance(content, list):
        message |= _assistant_content(content, carried, f"{param}.content")
    else:
        message |= read_parts(content, f"{param}.content", takes_media=role in ("user", "tool"))
    if carried:
        message["carried"] = carried
    if not message["content"] and isinstance(sent.get("refusal"), str):
        message["content"] = sent["refusal"]
    message |= {name: sent[name] for name in KEPT_TEXTS if isinstance(sent.get(name), str)}
    if isinstance(sent.get("reasoning"), str):
        message["reasoning_content"] = sent["reasoning"]
    if calls := sent.get("tool_calls"):
        if not isinstance(calls, list):
            raise invalid(f"{param}.tool_calls", "must be a list")
        message["tool_calls"] = [_tool_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if legacy := sent.get("function_call"):
        others = unknown(legacy, frozenset({"name", "arguments"})) if isinstance(legacy, dict) else {}
        function = {name: legacy.get(name) for name in ("name", "arguments")} if others else legacy
        call = _tool_call(others | {"function": function}, f"{param}.function_call")
        message.setdefault("tool_calls", []).append(call)
    return message


def _assistant_content(sent: list[Any], carried: dict[str, Any], param: str) -> dict[str, Any]:
    """It adds to `carried` the parts' annotations, and thinking that is signed or encrypted."""
    parts, thoughts, added = [], [], dict[str, list[Any]](annotations=[], content_parts=[])
    for index, part in enumerate(sent):
        if (thought := _thinking(part, f"{param}[{index}]")) is None:
            parts.append(_text(part, f"{param}[{index}]"))
            if isinstance(part, dict) and isinstance(annotations := part.get("annotations"), list):
                added["annotations"] += map(_in_chat_form, annotations)
        else:
            thoughts.append(thought)
            added["content_parts"] += [part] if part.get("signature") or part.get("data") else []
    for name, found in added.items():
        if found:
            carried[name] = found + (carried[name] if isinstance(carried.get(name), list) else [])
    thinking = {"reasoning_content": "\n".join(filter(None, thoughts))} if any(thoughts) else {}
    return thinking | content_fields(parts, "\n".join)


def _in_chat_form(annotation: Any) -> Any:
    if not isinstance(annotation, dict) or annotation.get("type") != "url_citation" or "url_citation" in annotation:
        return annotation
    return {"type": "url_citation", "url_citation": {name: annotation[name] for name in annotation if name != "type"}}


def _thinking(part: Any, param: str) -> str | None:
    """The text of a part that is thinking. Mistral's clients send a list of text parts in it."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("thinking", "reasoning", "redacted_thinking"):
        return None
    return read_content(part.get(kind, part.get("text")), f"{param}.{kind}")


def read_content(sent: Any, param: str) -> str:
    return read_parts(sent, param, takes_media=False)["content"]


def read_parts(sent: Any, param: str, takes_media: bool = True) -> dict[str, Any]:
    """The fields that a message has for this content."""
    if sent is None or isinstance(sent, str):
        return {"content": sent or ""}
    if not isinstance(sent, list):
        raise invalid(param, f"must be a string or a list of text parts, not {quoted(sent)}")
    read = _part if takes_media else _text
    return content_fields([read(part, f"{param}[{index}]") for index, part in enumerate(sent)], "\n".join)


def _part(sent: Any, param: str) -> Part:
    kind = sent.get("type") if isinstance(sent, dict) else None
    if not isinstance(kind, str) or (kind not in KINDS and kind not in _FLAT_PARTS):
        return _text(sent, param)
    kind, names = _FLAT_PARTS.get(kind) or (kind, {kind: KINDS[kind][1], "detail": "detail"})
    source = sent.get(kind)
    if not isinstance(source, dict):
        source = {own: sent[name] for name, own in names.items() if sent.get(name) is not None}
    return media_part(kind, source, unknown(sent, frozenset({"type", kind, *names})), param)


def _text(sent: Any, param: str) -> Part:
    if isinstance(sent, str):
        return sent
    kind = sent.get("type") or "text" if isinstance(sent, dict) else None
    if kind is not None and kind not in _TEXT_TYPES:
        raise ApiError(
            "unsupported_feature", f"`{param}` has type {quoted(kind)}; only text is supported there.", param
        )
    text = sent.get("refusal" if kind == "refusal" else "text") if kind else None
    if not isinstance(text, str):
        raise invalid(param, 'must be a text part, such as {"type": "text", "text": "Hello"}')
    return text_part(text, unknown(sent, _TEXT_FIELDS))


def _tool_call(sent: Any, param: str) -> dict[str, Any]:
    if isinstance(sent, dict) and isinstance(custom := sent.get("custom"), dict):
        arguments = {"input": custom.get("input")}
        others = unknown(sent, frozenset({"type", "custom"}))
        sent = others | {"function": {"name": custom.get("name"), "arguments": arguments}}
    function = sent.get("function") if isinstance(sent, dict) else None
    if not isinstance(function, dict):
        raise invalid(param, "must be an object with a `function`")
    arguments = function.get("arguments") or {}
    if not isinstance(function.get("name"), str):
        raise invalid(f"{param}.function.name", "must be a string")
    if isinstance(arguments, str):  # clients send JSON text, and templates expect the value
        try:
            arguments = decode(arguments)
        except ApiError as error:
            if error.code != "invalid_json":
                raise
    call = sent | {"function": function | {"arguments": arguments}}
    require_short(call, limits.PASSED_ON_BYTES, param)
    return opaque.with_unpacked_id(call)
