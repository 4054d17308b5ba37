"""The parts of a chat upstream's reply that Reins does not read, such as signatures and citations.

An upstream may need them back in the next turn. Clients return only what their own API has a place for, so the parts
are packed into a call's id, a signature or `encrypted_content`. The caller alone then holds them, and nothing is
looked up, so a turn works whatever has been stored or erased, and no user can name another's.
"""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from requests_app.api.decoding import decode
from requests_app.core import json_text
from requests_app.core.errors import ApiError, invalid

Json = dict[str, Any]

PACKED = "reins."  # the start of a signature or of `encrypted_content` that has such parts
_CALL_ID = re.compile(r"(?:call|toolu)_[0-9a-f]{24}_")
_TEXTS = ("text", "summary", "thinking", "content", "transcript")  # fields in which a fragment may well be repeated
_ONLY_PACKED = ("reasoning_details", "extra_content", "content_parts", "annotations")
_RESERVED = frozenset(  # at the top of a reply, in any API
    {"id", "object", "type", "created", "model", "system_fingerprint", "choices", "usage", "error", "status", "output"}
)


class _Fragments(list[str]):
    """A string that is still growing."""


def merged(fragments: Iterable[Any]) -> Any:
    """Puts a stream's deltas together: strings and lists are joined, and objects are merged by their fields."""
    whole = None
    for fragment in fragments:
        whole = _grown(whole, fragment, "")
    return _finished(whole)


def _grown(whole: Any, new: Any, name: str) -> Any:
    if isinstance(new, dict):
        whole = whole if isinstance(whole, dict) else {}
        for field, value in new.items():
            whole[field] = _grown(whole.get(field), value, field)
    elif isinstance(new, list):
        whole = whole if type(whole) is list else []
        for place, item in enumerate(new):
            if not place and whole and _continues(whole[-1], item):
                _grown(whole[-1], item, name)
            else:
                whole.append(_grown(None, item, name))
    elif isinstance(new, str):
        whole = whole if isinstance(whole, _Fragments) else _Fragments()
        if new and (name in _TEXTS or whole[-1:] != [new]):  # Every delta repeats a label such as `format`.
            whole.append(new)
    elif new is not None:
        return new
    return whole


def _continues(last: Any, item: Any) -> bool:
    """OpenRouter streams a block of thinking as many items. A signature ends the block, and `data` is always whole."""
    if not (isinstance(last, dict) and isinstance(item, dict)) or last.get("signature") or last.get("data"):
        return False
    is_same = all(_finished(last.get(name)) == item.get(name) for name in ("type", "index"))
    has_other_id = last.get("id") and item.get("id") and _finished(last["id"]) != item["id"]
    return is_same and not has_other_id and ("index" in item or str(item.get("type")).startswith("reasoning."))


def _finished(whole: Any) -> Any:
    if isinstance(whole, _Fragments):
        return "".join(whole)
    if isinstance(whole, dict):
        return {name: _finished(value) for name, value in whole.items()}
    return list(map(_finished, whole)) if isinstance(whole, list) else whole


def of_message(extras: list[Json]) -> Json:
    """`extras` are the marks of that name on a choice's pieces."""
    return merged(extra["message"] for extra in extras if "message" in extra) or {}


def of_choice(extras: list[Json]) -> Json:
    return {name: value for extra in extras for name, value in extra.get("choice", {}).items()}


def of_reply(extras: list[Json]) -> Json:
    fields = {name: value for extra in extras for name, value in extra.get("reply", {}).items()}
    return {name: value for name, value in fields.items() if name not in _RESERVED}


class Carrier:
    """Gathers the parts of one reply, for an API that has a place only for citations and for a packed string."""

    def __init__(self) -> None:
        self.extras: list[Json] = []
        self._unpacked: list[Json] = []
        self._citations: list[Json] = []

    def add(self, extra: Json) -> None:
        self.extras.append(extra)
        fields = dict(extra.get("message", {}))
        if isinstance(annotations := fields.get("annotations"), list):
            self._citations += filter(_is_citation, annotations)
            fields["annotations"] = [each for each in annotations if not _is_citation(each)]
        if fields := {name: value for name, value in fields.items() if value != []}:
            self._unpacked.append(fields)

    def take_citations(self) -> list[Json]:
        """The citations that have come since the last call, each as the chat route's `url_citation`."""
        citations, self._citations = self._citations, []
        return [each["url_citation"] for each in citations]

    def take_packed(self, with_citations: bool = False) -> str | None:
        """What has come since the last call. Ask for the citations too if there is no text to put them on."""
        if with_citations and self._citations:
            self._unpacked.append({"annotations": self._citations})
            self._citations = []
        fragments, self._unpacked = self._unpacked, []
        return pack(merged(fragments)) if fragments else None

    def shown(self) -> Json:
        """The fields for the top of the reply."""
        if not self.extras:
            return {}
        fields = of_message(self.extras) | of_choice(self.extras) | of_reply(self.extras)
        return {name: value for name, value in fields.items() if name not in _RESERVED and name not in _ONLY_PACKED}


def _is_citation(annotation: Any) -> bool:
    return isinstance(annotation, dict) and isinstance(annotation.get("url_citation"), dict)


def pack(fields: Json) -> str:
    return PACKED + _encoded(fields)


def unpack(text: str, param: str) -> Json:
    if (fields := _decoded(text.removeprefix(PACKED))) is None:
        raise invalid(param, "is damaged. Send it back as it came")
    return fields


def in_reasoning(sent: Any, param: str, foreign: Json) -> Json:
    """The fields for a message whose thinking came back with this string. `foreign` is for one that is not ours."""
    if not (isinstance(sent, str) and sent):
        return {}
    return unpack(sent, param) if sent.startswith(PACKED) else {"reasoning_details": [foreign]}


def call_suffix(call: Json) -> str:
    """What follows a call's id. Opaque parts may name the upstream's own id for the call, so that goes with them."""
    fields = call.get("extra", {}) | ({"upstream_id": call["id"]} if "id" in call else {})
    return f"_{_encoded(fields)}" if fields else ""


def with_unpacked_id(call: Json) -> Json:
    """Adds what its id has to a call that a client has sent back. An id that the client has cut is only an id."""
    found = isinstance(call_id := call.get("id"), str) and _CALL_ID.match(call_id)
    if not (found and (fields := _decoded(call["id"][found.end() :]))):
        return call
    fields.setdefault("upstream_id", found[0].removesuffix("_"))  # Some upstreams refuse a long id.
    function = fields["function"] if isinstance(fields.get("function"), dict) else {}
    return fields | {name: value for name, value in call.items() if value} | {"function": function | call["function"]}


def _encoded(fields: Json) -> str:
    """Encodes the fields in only the characters that Anthropic allows in an id."""
    return base64.urlsafe_b64encode(json_text.dumps(fields).encode()).decode().rstrip("=")


def _decoded(text: str) -> Json | None:
    with suppress(ValueError):
        try:
            fields = decode(base64.urlsafe_b64decode(text + "=="))
        except ApiError as error:
            if error.code != "invalid_json":
                raise
            return None
        return fields if isinstance(fields, dict) else None
    return None
