"""A body on its way to one upstream, with the fields in it that Reins may take back if the upstream refuses them."""

import json
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from inference.upstream.chat.adaptations import Adaptation, with_plain_text

Json = dict[str, Any]

TOP = ""
# Agents send these to every server. They change no answer and promise nothing.
HINTS = {
    *("cache_control", "prompt_cache_key", "prompt_cache_retention", "context_management", "client_metadata", "user"),
    *("defer_loading", "eager_input_streaming", "annotations", "citations", "phase", "caller"),
}
# Whatever else an assistant's turn has, some provider wrote, and not every provider takes back even its own fields.
TURN_FIELDS = ("role", "content", "name", "tool_calls", "prefix", "partial")
CALL_FIELDS = ("id", "type", "function")


class Offer(NamedTuple):
    """A field that the body can do without."""

    field: str
    place: str = TOP  # or "messages", "parts", "calls" or "tools"
    value: str = ""  # as JSON, if only that value is meant


Lesson = Offer | Adaptation  # an offer that is refused, or an adaptation that is needed


class Draft:
    def __init__(self, body: Json, lessons: Collection[Lesson]) -> None:
        self.body, self.lessons = dict(body), lessons
        self.offers: set[Offer] = set()
        self.is_isolated = False  # no other caller's prompt can be found in its cache

    def offer(self, field: str, values: Iterable[Any], by_value: bool = False) -> bool:
        """Adds the first value that is not known to be refused. Returns whether the body has the field."""
        for value in values if field not in self.body and Offer(field) not in self.lessons else ():
            if self._may_offer(Offer(field, TOP, _kind_of(value) if by_value else "")):
                self.body[field] = value
                break
        return field in self.body

    def offer_hints(self) -> None:
        """Leaves out the caller's hints, and the extras of earlier turns, that are known to be refused."""
        hints = HINTS | {"store"} if self.body.get("store") is False else HINTS  # one that lacks it stores no reply
        self.body = self._kept(self.body, TOP, hints.__contains__)
        if "messages" in self.body:
            self.body["messages"] = list(map(self._message, self.body["messages"]))
        if "tools" in self.body:
            self.body["tools"] = list(map(self._tool, self.body["tools"]))

    def _message(self, message: Json) -> Json:
        is_turn = message["role"] == "assistant"
        kept = self._kept(message, "messages", lambda name: name not in TURN_FIELDS if is_turn else name in HINTS)
        if isinstance(parts := kept.get("content"), list):
            kept["content"] = [self._kept(part, "parts", HINTS.__contains__) for part in parts]
            if kept["content"] != parts:  # they were parts only for the sake of their hints
                kept = with_plain_text(kept)
        if calls := kept.get("tool_calls"):
            kept["tool_calls"] = [self._kept(call, "calls", lambda name: name not in CALL_FIELDS) for call in calls]
        return kept

    def _tool(self, tool: Json) -> Json:
        kept = self._kept(tool, "tools", HINTS.__contains__)
        if isinstance(function := kept.get("function"), dict):
            kept["function"] = self._kept(function, "tools", HINTS.__contains__)
        return kept

    def _kept(self, fields: Json, place: str, is_optional: Callable[[str], bool]) -> Json:
        return {k: v for k, v in fields.items() if not is_optional(k) or self._may_offer(Offer(k, place))}

    def _may_offer(self, offer: Offer) -> bool:
        if offer not in self.lessons:
            self.offers.add(offer)
        return offer not in self.lessons


def _kind_of(value: Any) -> str:
    """Its JSON without the numbers, so that what is learnt of one budget holds for all."""
    return json.dumps(value, sort_keys=True)[:200].translate(dict.fromkeys(b"0123456789"))
