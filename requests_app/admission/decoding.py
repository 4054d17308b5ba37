"""JSON, read generously in its wrapping and strictly in its content."""

import json
import math
from typing import Any

from requests_app.core import limits
from requests_app.core.errors import ApiError


def decode(data: bytes | str, charset: str | None = None) -> Any:
    try:
        text = data if isinstance(data, str) else _text(data, charset)
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise _too_deep() from None
    except (ValueError, LookupError) as error:
        cause = str(error) if data.strip() else "it is empty"
        raise ApiError("invalid_json", f"The body is not valid JSON: {cause}.") from None
    if text.count("[") + text.count("{") > limits.JSON_DEPTH and _nests_too_deeply(value):
        raise _too_deep()
    return value


def _text(data: bytes, charset: str | None) -> str:
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError:
        if not charset:
            raise
        return data.decode(charset)  # second, because some clients send UTF-8 and call it Latin-1


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def _nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
    return True


def _too_deep() -> ApiError:
    return ApiError("invalid_json", f"The body nests more than {limits.JSON_DEPTH} levels deep.")
