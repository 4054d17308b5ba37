import re

_UNPRINTABLE = re.compile("[\0\ud800-\udfff]")


def printable(text: str | None) -> str | None:
    """A page or a spreadsheet cannot carry NUL or half a surrogate pair, so they are shown as escapes."""
    return text and _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
