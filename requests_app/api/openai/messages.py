"""A conversation as clients send it, turned into what chat templates expect."""

from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from requests_app.admission.images import Part, image
from requests_app.api.decoding import decode
from requests_app.api.validation import require_short
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
KEPT_TEXTS = ("name", "tool_call_id", "reasoning_content")
UNSUPPORTED = ("audio", "images")  # leaving one out would change the answer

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
    return [read_message(message, f"messages[{index}]") for index, message in enumerate(sent)]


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
    if role == "assistant" and isinstance(content, list):
        thoughts = [_thinking(part, f"{param}.content[{index}]") for index, part in enumerate(content)]
        texts = [_part(part, f"{param}.content[{i}]") for i, part in enumerate(content) if thoughts[i] is None]
        message |= {"reasoning_content": "\n".join(filter(None, thoughts))} if any(thoughts) else {}
        content = "\n".join(texts)
    message["content"] = (read_parts if role in ("user", "tool") else read_content)(content, f"{param}.content")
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
        message.setdefault("tool_calls", []).append(_tool_call({"function": legacy}, f"{param}.function_call"))
    return message


def _thinking(part: Any, param: str) -> str | None:
    """The text of a part that is thinking. Mistral's clients send a list of text parts in it."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("thinking", "reasoning", "redacted_thinking"):
        return None
    return read_content(part.get(kind, part.get("text")), f"{param}.{kind}")


def read_content(sent: Any, param: str) -> str:
    if sent is None or isinstance(sent, str):
        return sent or ""
    if not isinstance(sent, list):
        raise invalid(param, f"must be a string or a list of text parts, not {quoted(sent)}")
    return "\n".join(_part(part, f"{param}[{index}]") for index, part in enumerate(sent))


def read_parts(sent: Any, param: str) -> str | list[Part]:
    """Like `read_content`, for content that may have images."""
    if not (isinstance(sent, list) and any(map(_is_image, sent))):
        return read_content(sent, param)
    return [(_image if _is_image(part) else _part)(part, f"{param}[{index}]") for index, part in enumerate(sent)]


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image_url", "input_image")


def _image(part: dict[str, Any], param: str) -> Part:
    source = part.get("image_url")
    source = source if isinstance(source, dict) else {"url": source, "detail": part.get("detail")}
    return image(source.get("url"), source.get("detail"), param)


def _part(sent: Any, param: str) -> str:
    if isinstance(sent, str):
        return sent
    kind = sent.get("type") or "text" if isinstance(sent, dict) else None
    if kind not in (None, "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
        raise ApiError("unsupported_feature", f"`{param}` has type {quoted(kind)}; only text is supported.", param)
    text = sent.get("refusal" if kind == "refusal" else "text") if kind else None
    if not isinstance(text, str):
        raise invalid(param, 'must be a text part, such as {"type": "text", "text": "Hello"}')
    return text


def _tool_call(sent: Any, param: str) -> dict[str, Any]:
    if isinstance(sent, dict) and isinstance(custom := sent.get("custom"), dict):
        arguments = {"input": custom.get("input")}
        sent = {"id": sent.get("id"), "function": {"name": custom.get("name"), "arguments": arguments}}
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
    return call
