"""Keeps API keys and browser tokens out of logs and error messages."""

import re

_SECRET_LENGTH = 43


def _or_escaped(text: str) -> str:
    """A pattern for the text, in which any character may be percent-encoded, even several times over."""
    return "".join(f"(?:{character}|%(?:25)*(?i:{ord(character):02x}))" for character in text)


# A secret that has lost a few characters is nearly as good as the whole, so half of one is enough to match.
_SECRET = re.compile(
    f"{_or_escaped('reins')}(?P<token>{_or_escaped('token')})?{_or_escaped('_')}"
    f"(?:[A-Za-z0-9_-]|%[0-9A-Fa-f]{{2}}){{{_SECRET_LENGTH // 2},}}+"
)


def mask_secrets(text: str) -> str:
    return _SECRET.sub(_shorten, text) if "reins" in text or "%" in text else text


def _shorten(found: re.Match[str]) -> str:
    if re.fullmatch("[a-z_]+", found[0]) and len(found[0]) < _SECRET_LENGTH:  # a name, such as a metric's
        return found[0]
    return "reinstoken_…" if found["token"] else "reins_…"
