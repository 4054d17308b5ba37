"""Shows exact times in the admin."""

from datetime import datetime


def moment(at: datetime | None) -> str | None:
    return at.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3] + " UTC" if at else None


def interval(start: datetime | None, end: datetime | None) -> str | None:
    if start is None or end is None:
        return None
    seconds = (end - start).total_seconds()
    return f"{1000 * seconds:.0f}\xa0ms" if seconds < 1 else f"{seconds:.1f}\xa0s"
