"""Ollama's messages, turned into those of the chat route."""

from typing import Any

from requests_app.admission.images import as_url, content_fields, media_part
from requests_app.api.openai.messages import read_message
from requests_app.core.errors import invalid, quoted

Json = dict[str, Any]

_TEXTS = ("role", "content", "thinking", "tool_name", "tool_call_id")


def read_messages(sent: list[Any]) -> list[Json]:
    messages, waiting = [], _WaitingCalls([])
    for index, each in enumerate(sent):
        messages.append(message := _message(each, index))
        if message["role"] != "tool":
            waiting = _WaitingCalls(message.get("tool_calls", []))
        elif call_id := waiting.take(each.get("tool_call_id"), each.get("tool_name")):
            message["tool_call_id"] = call_id
        elif each.get("tool_name"):
            message["name"] = each["tool_name"]
    return messages


def with_images(message: Json, images: Any, param: str) -> Json:
    """The images come before the text, where Ollama puts them."""
    if not images:
        return message
    if not (isinstance(images, list) and all(isinstance(image, str) for image in images)):
        raise invalid(param, f"must be a list of images in base64, not {quoted(images)}")
    if message["role"] not in ("user", "tool"):
        raise invalid(param, "may be only in a user's message or a tool's result")
    parts = [media_part("image_url", {"url": as_url(each)}, {}, f"{param}[{at}]") for at, each in enumerate(images)]
    return message | content_fields([*parts, *filter(None, [message["content"]])], "\n".join)


def _message(sent: Any, index: int) -> Json:
    param = f"messages[{index}]"
    if not isinstance(sent, dict):
        raise invalid(param, f"must be an object with a role and content, not {quoted(sent)}")
    for name in _TEXTS:
        if not isinstance(sent.get(name), str | None):
            raise invalid(f"{param}.{name}", f"must be a string, not {quoted(sent[name])}")
    fields = {"role": (sent.get("role") or "").lower(), "content": sent.get("content") or ""}
    fields |= {"reasoning": sent.get("thinking") or None, "tool_calls": sent.get("tool_calls")}
    if isinstance(fields["tool_calls"], list):
        fields["tool_calls"] = [_call(call, f"call_{index}_{at}") for at, call in enumerate(fields["tool_calls"])]
    return with_images(read_message(fields, param), sent.get("images"), f"{param}.images")


def _call(sent: Any, spare_id: str) -> Any:
    """Most clients send a call back without its id. What is no call is left for `read_message` to refuse."""
    if not (isinstance(sent, dict) and isinstance(function := sent.get("function"), dict)):
        return sent
    call_id = sent["id"] if isinstance(sent.get("id"), str) and sent["id"] else spare_id
    return {"id": call_id, "function": {name: function.get(name) for name in ("name", "arguments")}}


class _WaitingCalls:
    """The calls of one turn that have no result yet. A result names its call's id, or only its tool, or neither."""

    def __init__(self, calls: list[Json]) -> None:
        self._ids = {call["id"] for call in calls if "id" in call}
        self._by_tool: dict[str | None, list[str]] = {}  # The earliest comes last, and None has those of all tools.
        for call in reversed(calls):
            for name in (call["function"]["name"], None) if "id" in call else ():
                self._by_tool.setdefault(name, []).append(call["id"])

    def take(self, call_id: str | None, tool: str | None) -> str | None:
        for candidates in self._by_tool.get(tool, []), self._by_tool.get(None, []):
            while call_id not in self._ids and candidates:
                call_id = candidates.pop()
        if call_id not in self._ids:
            return None
        self._ids.remove(call_id)
        return call_id
