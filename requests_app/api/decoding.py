"""Parses the JSON that callers send. A quick scan comes first, and refuses what would cost too much to parse."""

import codecs
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from requests_app.core import json_text, limits
from requests_app.core.errors import ApiError

_SLICE = 2**18  # bytes that are decoded in one call
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, how each bracket changes the depth
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


@dataclass
class _Counts:
    values: int = 0
    keys: int = 0
    objects: int = 0  # strings, keys and lists too; unlike numbers, they are parsed without letting other threads run


_counts: ContextVar[_Counts | None] = ContextVar("counts", default=None)


@contextmanager
def one_call() -> Iterator[None]:
    """Makes the limits apply to all the JSON in the block together, as a body's strings may hold more of it."""
    token = _counts.set(_Counts())
    try:
        yield
    finally:
        _counts.reset(token)


def decode(data: bytes | str, charset: str | None = None, depth: float = limits.JSON_DEPTH) -> Any:
    """Parses JSON in the `charset`, or else in Unicode as `json.loads` does. NaN and deep nesting are refused."""
    try:
        text = (data if isinstance(data, str) else _text(data, charset)).removeprefix("\ufeff")
        _check_size(text, depth)
        return json_text.loads(text, parse_constant=_finite, parse_float=_finite)
    except (ValueError, LookupError) as error:
        cause = str(error) if data.strip() else "it is empty"
    raise ApiError("invalid_json", f"The body is not valid JSON: {cause}.")


def _check_size(text: str, depth: float) -> None:
    """It may misread what follows a syntax error, but the parser never gets that far."""
    counts = _counts.get() or _Counts()
    data = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    _add(counts, objects=data.count(b'"') // 2)
    outside_strings = b"".join(data.split(b'"')[::2])
    containers = outside_strings.count(b"[") + outside_strings.count(b"{")
    steps = outside_strings.translate(_STEPS, _NOT_BRACKETS)[: 2 * min(containers, limits.JSON_OBJECTS)]
    if containers > depth and max(accumulate(memoryview(steps).cast("b"))) > depth:
        raise ApiError("invalid_json", f"The body nests more than {depth} levels deep.")
    _add(counts, containers, keys=outside_strings.count(b":"), values=outside_strings.count(b",") + 1)
    if b"0" * (limits.JSON_DIGITS + 1) in outside_strings.translate(_ZEROS):
        raise ApiError("invalid_json", f"The body has a number of more than {limits.JSON_DIGITS} digits.")


def _add(counts: _Counts, objects: int, keys: int = 0, values: int = 0) -> None:
    counts.keys += keys
    counts.values += values
    counts.objects += objects
    if counts.objects > limits.JSON_OBJECTS:
        most = f"{limits.JSON_OBJECTS} strings, keys, lists and objects"
    elif counts.keys > limits.JSON_KEYS:
        most = f"{limits.JSON_KEYS} keys"
    elif counts.values > limits.JSON_VALUES:
        most = f"{limits.JSON_VALUES} values"
    else:
        return
    raise ApiError("body_too_large", f"The JSON of one call may hold at most {most}. Send less, or split the call.")


def _text(data: bytes, charset: str | None) -> str:
    """It decodes in slices, so that other threads can run."""
    encoding = charset or json.detect_encoding(data)
    "".encode(encoding)  # This raises for a codec that is not for text, such as `zlib`.
    if codecs.lookup(encoding).name in ("punycode", "idna", "utf-7", "unicode-escape"):  # These take quadratic time.
        raise LookupError(f"the charset {encoding} is not supported")
    slices = (data[start : start + _SLICE] for start in range(0, len(data), _SLICE))
    return "".join(codecs.iterdecode(slices, encoding, "surrogatepass"))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number
