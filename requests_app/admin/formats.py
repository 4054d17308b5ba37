"""How the console writes numbers, money, times and lists."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from requests_app.core import money


def format_time(at: datetime | None) -> str | None:
    return at.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3] + " UTC" if at else None


def format_second(at: datetime | None) -> str | None:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC" if at else None


def format_interval(start: datetime | None, end: datetime | None) -> str | None:
    return format_seconds((end - start).total_seconds()) if start and end else None


def format_seconds(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 1:
        return f"{1000 * seconds:.0f}\xa0ms"
    if seconds < 100:
        return f"{seconds:.1f}\xa0s"
    return f"{seconds / 60:.0f}\xa0min" if seconds < 6000 else f"{seconds / 3600:.1f}\xa0h"


def format_share(share: float | None) -> str | None:
    return None if share is None else f"{share:.{1 if 0 < share < 0.1 else 0}%}"


def format_cost(picos: int | None) -> str | None:
    return None if picos is None else format_amount(Decimal(money.as_text(picos)))


def format_amount(amount: Decimal) -> str:
    """Rounded to two places, or to three significant digits if it is less than one."""
    return f"{amount:,.{max(2, 2 - amount.adjusted()) if amount else 2}f}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)
