"""Writes a conversation as the `messages` of a chat upstream, with all that was carried along."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from requests_app.admission.images import KINDS, Part, kind_of, text_of
from requests_app.admission.unknown_fields import require_no_addresses, unknown
from requests_app.core.errors import invalid

Json = dict[str, Any]

# A streaming client adds `index` and `parsed_arguments` to the call that it sends back.
_CALL_FIELDS = frozenset({"id", "upstream_id", "type", "function", "index"})
_FUNCTION_FIELDS = frozenset({"name", "arguments", "parsed_arguments"})
_OWN_FIELDS = frozenset({"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "content_parts"})


class ForwardedMessages:
    def __init__(self, messages: list[Json], param: str) -> None:
        self._param = param
        self._upstream_ids: dict[str, str] = {}  # of calls, by the id that the caller has
        self.media: list[tuple[str, Json, str]] = []  # each part's kind, its source in `messages`, and its name
        self.messages = list(self._all(messages))

    def _all(self, messages: list[Json]) -> Iterator[Json]:
        """A tool's result can hold only text, so its other parts follow the results in a message from the user."""
        shown: list[Json] = []
        call_id = ""
        for index, message in enumerate(messages):
            sent = self._message(message)
            if message["role"] == "tool":
                own_id = message.get("tool_call_id", call_id)  # a legacy function call has no id
                sent["tool_call_id"] = self._upstream_ids.get(own_id, own_id)
                if isinstance(message["content"], list):
                    shown += [part for part in sent["content"] if part["type"] != "text"]
                    sent["content"] = _only_text(sent["content"])
            if calls := message.get("tool_calls"):
                calls = [self._call(call, f"call_{index}_{number}") for number, call in enumerate(calls)]
                sent, call_id = sent | {"content": sent["content"] or None, "tool_calls": calls}, calls[-1]["id"]
            yield sent
            if shown and [each["role"] for each in messages[index + 1 : index + 2]] != ["tool"]:
                yield {"role": "user", "content": shown}
                shown = []

    def _message(self, message: Json) -> Json:
        sent, carried = dict(message), message.get("carried", {})
        sent.pop("carried", None)
        content = sent.pop("carried_parts", message["content"])
        if message["role"] == "developer":
            sent["role"] = "system"
        require_no_addresses(carried, self._param)
        if opaque := carried.get("content_parts"):
            self._require_opaque(opaque, message["role"])
            parts = [content] if isinstance(content, str) else content
            sent["content"] = list(chain(opaque, map(self._part, filter(None, parts))))
        elif isinstance(content, list):
            sent["content"] = [self._part(part) for part in content if part] or ""
        return unknown(carried, _OWN_FIELDS) | sent

    def _require_opaque(self, parts: Any, role: str) -> None:
        """They are what Reins did not read of an upstream's own content. A file could name one of another user's."""
        are_parts = isinstance(parts, list) and all(isinstance(part, dict) for part in parts)
        if role != "assistant" or not are_parts or any("file" in str(part.get("type")) for part in parts):
            raise invalid(self._param, "has `content_parts` that are not those of an upstream's reply")

    def _part(self, part: Part) -> Json:
        carried = {} if isinstance(part, str) else part.get("carried", {})
        require_no_addresses(carried, self._param)
        if isinstance(part, str) or not (kind := kind_of(part)):
            return carried | {"type": "text", "text": text_of(part)}
        source = dict(part[kind])
        require_no_addresses(source | {KINDS[kind][1]: None}, part["param"], is_media=True)
        self.media.append((kind, source, part["param"]))
        return carried | {"type": kind, kind: source}

    def _call(self, call: Json, spare_id: str) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        own_id = call["id"] if isinstance(call.get("id"), str) and call["id"] else spare_id
        if isinstance(upstream_id := call.get("upstream_id"), str):
            self._upstream_ids[own_id] = upstream_id
        function = {"name": name, "arguments": text} | unknown(call["function"], _FUNCTION_FIELDS)
        sent = {"id": self._upstream_ids.get(own_id, own_id), "type": "function", "function": function}
        return sent | unknown(call, _CALL_FIELDS)


def _only_text(parts: list[Json]) -> str | list[Json]:
    texts = [
        part if part["type"] == "text" else {"type": "text", "text": f"[{KINDS[part['type']][0].split()[-1]}]"}
        for part in parts
    ]
    return texts if any(len(part) > 2 for part in texts) else "\n".join(part["text"] for part in texts)
