"""Puts the tool calls of one reply together from their fragments."""

import json
from dataclasses import dataclass, field
from typing import Any

from inference.upstream.errors import UpstreamError
from inference.upstream.wire import optional

Json = dict[str, Any]

_DECODER = json.JSONDecoder(parse_constant=int)  # `int` refuses NaN and Infinity


@dataclass
class _Call:
    id: Any
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)


class ToolCalls:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._open: dict[Any, _Call] = {}  # by the upstream's index

    def take(self, part: Json) -> str:
        """Returns the text that the fragment adds."""
        call, function = self._open.get(part.get("index")), part.get("function") or {}
        name, arguments = optional(str, function.get("name")) or "", function.get("arguments")
        text = arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)
        if call is None or (name and call.name and _is_another(call, part.get("id"), name, text)):
            self._calls.append(call := _Call(part.get("id")))
            self._open[part.get("index")] = call
        name = "" if name == call.name else name  # some servers repeat it in every chunk
        call.id, call.name = call.id or part.get("id"), call.name + name
        call.arguments.append(text)
        call.extra |= unread(part, ("index", "id", "type", "function"))
        if inner := unread(function, ("name", "arguments")):
            call.extra["function"] = call.extra.get("function", {}) | inner
        return name + text

    def whole(self, most: int | None, origins: dict[str, dict[str, str]], keeps_ids: bool) -> list[Json]:
        """The upstream's own id is kept only where something opaque may name it."""
        whole = []
        for index, call in enumerate(self._calls[:most]):
            if not (call.name and (arguments := _one_object("".join(call.arguments)))):
                raise UpstreamError("wrote a tool call that has no name, or whose arguments are not a JSON object")
            call_id = (keeps_ids or call.extra) and isinstance(call.id, str) and call.id
            more = {"id": call_id, "extra": call.extra, "origin": origins.get(call.name)}
            whole.append({"index": index, "name": call.name, "arguments": arguments})
            whole[-1] |= {name: value for name, value in more.items() if value}
        return whole


def unread(fields: Json, known: tuple[str, ...]) -> Json:
    """The other fields that have a value. Raises ValueError if one could not be stored as JSON."""
    others = {name: value for name, value in fields.items() if name not in known and value not in (None, "", [], {})}
    if others:
        json.dumps(others, allow_nan=False)
    return others


def _is_another(call: _Call, call_id: Any, name: str, arguments: str) -> bool:
    """Some servers give every call the index 0, or none. They differ by their ids, or else each comes whole."""
    if call_id:
        return bool(call.id) and call_id != call.id
    is_whole = len(call.arguments) == 1 and call.arguments[0].endswith("}")
    return is_whole and arguments.startswith("{") and (name != call.name or call.arguments[0] != "{}")


def _one_object(text: str) -> str | None:
    """Some servers send `{}` before or after the arguments, or send them all again at the end."""
    found: list[str] = []
    text = text.strip().removeprefix("null")
    for _ in range(4):
        if not text:
            return None if len(set(found)) > 1 else found[0] if found else "{}"
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError):
            return None
        if not isinstance(value, dict):
            return None
        found += [text[:end]] if value else []
        text = text[end:].lstrip()
    return None
