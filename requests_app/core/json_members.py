"""Reads some members of a stored JSON object, without building the others."""

import json
import re
from collections.abc import Collection
from typing import Any

from requests_app.core import json_text

_parse_at = json.JSONDecoder().raw_decode
# A bracket, or a bounded run of what does not change the depth, so that other threads can run between two matches.
_STEP = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"|\[\]|\{\}|[^"\[\]{}]++){1,1000}+|([\[{])|([\]}])')


def members(text: str, names: Collection[str]) -> dict[str, Any]:
    """Finds the named members in `text`, which is compact JSON. Anything but an object has no members."""
    found, at = {}, 1
    while text.startswith("{") and text.startswith('"', at):
        name, start = _parse_at(text, at)
        end = _end_of_value(text, start + len(":"))
        if name in names:
            found[name] = json_text.loads(text[start + len(":") : end])
        at = end + len(",")
    return found


def _end_of_value(text: str, start: int) -> int:
    if text[start] not in "[{":
        return _parse_at(text, start)[1]
    depth = 1
    for step in _STEP.finditer(text, start + 1):
        if not (depth := depth + bool(step[1]) - bool(step[2])):
            return step.end()
    raise ValueError("The JSON ends inside a list or an object.")
