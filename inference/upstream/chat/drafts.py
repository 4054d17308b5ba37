"""A body on its way to one upstream, with the fields in it that Reins may take back if the upstream refuses them."""

import json
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from inference.upstream.chat.adaptations import Adaptation, with_plain_text

Json = dict[str, Any]

TOP = ""
# Agents send these to every server, and cannot be told not to. They change no answer and promise nothing.
HINTS = {
    *("cache_control", "prompt_cache_key", "prompt_cache_retention", "context_management", "client_metadata", "user"),
    *("defer_loading", "eager_input_streaming", "annotations", "citations", "phase", "caller", "store"),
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
    def __init__(self, body: Json, lessons: Collection[Lesson], may_omit_hints: bool) -> None:
        self.body, self.lessons = dict(body), lessons
        self.hints = HINTS if may_omit_hints else set()
        self.offers: set[Offer] = set()
        self.omitted: set[str] = set()  # the caller's fields that have been left out
        self.is_isolated = False  # no other caller's prompt can be found in its cache

    def offer(self, field: str, values: Iterable[Any], by_value: bool = False) -> bool:
        """Adds the first value that is not known to be refused. Returns whether the body has the field."""
        for value in values if field not in self.body and Offer(field) not in self.lessons else ():
            if self._may_offer(Offer(field, TOP, _kind_of(value) if by_value else "")):
                self.body[field] = value
                break
        return field in self.body

    def offer_hints(self) -> None:
        """Leaves out an agent's hints, and the extras of earlier turns, that are known to be refused."""
        hints = self.hints - {"store"} if self.body.get("store") else self.hints  # one that lacks it stores no reply
        self.body = self._kept(self.body, TOP, hints.__contains__)
        if "messages" in self.body:
            self.body["messages"] = list(map(self._message, self.body["messages"]))
        if "tools" in self.body:
            self.body["tools"] = list(map(self._tool, self.body["tools"]))

    def _message(self, message: Json) -> Json:
        is_optional = partial(self._is_extra, TURN_FIELDS) if message["role"] == "assistant" else self._is_hint
        kept = self._kept(message, "messages", is_optional)
        if isinstance(parts := kept.get("content"), list):
            kept["content"] = [self._kept(part, "parts", self._is_hint) for part in parts]
            if kept["content"] != parts:  # they were parts only for the sake of their hints
                kept = with_plain_text(kept)
        if calls := kept.get("tool_calls"):
            kept["tool_calls"] = [self._kept(call, "calls", partial(self._is_extra, CALL_FIELDS)) for call in calls]
        return kept

    def _tool(self, tool: Json) -> Json:
        kept = self._kept(tool, "tools", self._is_hint)
        if isinstance(function := kept.get("function"), dict):
            kept["function"] = self._kept(function, "tools", self._is_hint)
        return kept

    def _is_hint(self, name: str) -> bool:
        return name in self.hints

    def _is_extra(self, usual: tuple[str, ...], name: str) -> bool:
        """Of an earlier turn. A cache mark is the one such field that the caller writes, and not a provider."""
        return self._is_hint(name) if name == "cache_control" else name not in usual

    def _kept(self, fields: Json, place: str, is_optional: Callable[[str], bool]) -> Json:
        omitted = {name for name in fields if is_optional(name) and not self._may_offer(Offer(name, place))}
        self.omitted |= omitted
        return {name: value for name, value in fields.items() if name not in omitted}

    def _may_offer(self, offer: Offer) -> bool:
        if offer not in self.lessons:
            self.offers.add(offer)
        return offer not in self.lessons


def _kind_of(value: Any) -> str:
    """Its JSON without the numbers, so that what is learnt of one budget holds for all."""
    return json.dumps(value, sort_keys=True)[:200].translate(dict.fromkeys(b"0123456789"))
