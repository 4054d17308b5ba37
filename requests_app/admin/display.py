"""Shows callers' text and exact times in the admin."""

import re
from datetime import datetime

_UNPRINTABLE = re.compile("[\0\ud800-\udfff]")


def printable(text: str | None) -> str | None:
    """A page cannot carry NUL or half a surrogate pair, so they are shown as escapes."""
    return text and _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def moment(at: datetime | None) -> str | None:
    return at.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3] + " UTC" if at else None


def interval(start: datetime | None, end: datetime | None) -> str | None:
    if start is None or end is None:
        return None
    seconds = (end - start).total_seconds()
    return f"{1000 * seconds:.0f}\xa0ms" if seconds < 1 else f"{seconds:.1f}\xa0s"
