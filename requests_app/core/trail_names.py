"""Finds the names in an audit entry. It goes by the fields that Reins itself writes, and never reads a free text.

A migration uses this too, so it must go on understanding the entries of every release.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

# A "request" is named by its id, its label or its session. A "search" may be a name of any kind.
Kind = Literal["account", "end_user", "request", "key", "batch", "search"]
Path = list[str | int]

ACCOUNT_FIELDS = frozenset(["user", "username", "members", "admins"])
_KINDS: dict[str, Kind] = {
    "user": "account",
    "end_user": "end_user",
    "label": "request",
    "session": "request",
    "q": "search",
}
_NARROW = frozenset(["req_ids", "label", "session", "conversation", "q"])


class Name(NamedTuple):
    kind: Kind
    name: str
    path: Path | None  # where the entry has a text that belongs to whatever is named, if it has one
    is_subject: bool = True  # whether the entry, and so its note, is about them


def names_in(selector: Mapping[str, Any], result: Mapping[str, Any], has_note: bool) -> list[Name]:
    chosen, start = (
        (selector["filters"], ["selector", "filters"]) if "filters" in selector else (selector, ["selector"])
    )
    found = [*_in_selector(chosen, [*start], result), *_in_result(selector, result)]
    return [each for each in found if each.path or has_note]


def _in_selector(selector: Mapping[str, Any], start: Path, result: Mapping[str, Any]) -> Iterator[Name]:
    for field, value in selector.items():
        if field in _KINDS:
            yield Name(_KINDS[field], value, [*start, field])
        elif field in ("key", "batch"):
            yield Name("key" if field == "key" else "batch", value, None)
    stopped = {each["id"] for each in result.get("stopped", ())}
    for index, name in enumerate(selector.get("req_ids", ())):
        if name not in stopped:
            yield Name("request", name, [*start, "req_ids", index])
    if not _NARROW.isdisjoint(selector):
        yield from (Name("request", public_id, None) for public_id in stopped)


def _in_result(selector: Mapping[str, Any], result: Mapping[str, Any]) -> Iterator[Name]:
    before, after = (result.get(when) or {} for when in ("before", "after"))
    parts: list[tuple[Path, Mapping[str, Any], Mapping[str, Any]]] = [
        (["result"], result, {}),
        (["result", "before"], before, after),
        (["result", "after"], after, before),
    ]
    for start, values, other in parts:
        if "name" in values and "key" in selector:
            yield Name("key", selector["key"], [*start, "name"])
        for field in values.keys() & {"username", "host"}:
            yield Name("account", selector["user"], [*start, field])
        for field in values.keys() & {"members", "admins"}:
            unchanged = set(other.get(field, ()))
            for index, name in enumerate(values[field]):
                yield Name("account", name, [*start, field, index], is_subject=name not in unchanged)
