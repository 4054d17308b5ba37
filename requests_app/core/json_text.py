"""Reads and writes large JSON while other threads go on running.

One call of `json.loads` or `json.dumps` holds the GIL until it returns, so a large value would stall every stream.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

SMALL = 2**16  # characters that are read in about a millisecond
_RUN = 512  # numbers or strings that are written in one call
_LEVELS = 4
_COMPACT = json.JSONEncoder(separators=(",", ":"))
_CONTAINERS = frozenset([dict, list, tuple])


def loads(text: str, **hooks: Callable[[str], Any]) -> Any:
    """Parses JSON, and lets other threads run meanwhile.

    They can do so whenever the parser calls a Python function, so it is given one for numbers and objects.
    """
    if len(text) > SMALL:
        hooks = {"parse_int": lambda n: int(n), "parse_float": lambda n: float(n), "object_hook": lambda o: o} | hooks
    return json.loads(text, **hooks)  # type: ignore[arg-type]


def dumps(value: Any) -> str:
    """Compact JSON in ASCII."""
    return _COMPACT.encode(value) if _is_small(value) else "".join(pieces(value))


def is_longer(value: Any, most: int) -> bool:
    """Whether `dumps` would give more than `most` characters. It stops reading the value as soon as it knows."""
    return len(start(value, most + 1)) > most


def start(value: Any, length: int, style: json.JSONEncoder = _COMPACT) -> str:
    """The first `length` characters of the value's JSON."""
    found, left = [], length
    for piece in pieces(value, style):
        found.append(piece[:left])
        if (left := left - len(piece)) <= 0:
            break
    return "".join(found)


def pieces(value: Any, style: json.JSONEncoder = _COMPACT) -> Iterator[str]:
    """What `style.encode` gives, in parts that each take little time. Keys must be strings or integers."""
    # Nested generators would pass each piece up through every level, so the levels are kept on a stack.
    stack = [_parts(value, style)]
    while stack:
        if (part := next(stack[-1], None)) is None:
            stack.pop()
        elif isinstance(part, str):
            yield part
        else:
            stack.append(part)


def _parts(value: Any, style: json.JSONEncoder) -> Iterator[Any]:
    """Yields text, and an iterator like this one for each value inside."""
    if _is_small(value):
        yield style.encode(value)
    elif isinstance(value, dict):
        for index, key in enumerate(sorted(value) if style.sort_keys else value):
            yield (style.item_separator if index else "{") + style.encode(str(key)) + style.key_separator
            yield _parts(value[key], style)
        yield "}"
    else:
        for first in range(0, len(value), _RUN):
            if _is_small(run := value[first : first + _RUN]):
                yield (style.item_separator if first else "[") + style.encode(run)[1:-1]
                continue
            for index, item in enumerate(run, first):
                yield style.item_separator if index else "["
                yield _parts(item, style)
        yield "]"


def _is_small(value: Any) -> bool:
    """Whether the value holds at most one run of values.

    It looks only a few levels down, as it is asked again at each.
    """
    left, level = _RUN, [value] if isinstance(value, dict | list | tuple) else []
    for _ in range(_LEVELS):
        if not level:
            return True
        if (left := left - sum(map(len, level))) < 0:
            return False
        containers, level = level, []
        for container in containers:
            inside = container.values() if isinstance(container, dict) else container
            if not _CONTAINERS.isdisjoint(map(type, inside)):
                level += [each for each in inside if type(each) in _CONTAINERS and each]
    return not level
