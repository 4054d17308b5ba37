"""Amounts of money. They are stored as integers, because SQLite has no exact decimal type.

A price has up to six decimal places and is for a million tokens, so every cost is a whole number of *picos*, which are
trillionths of the currency. A sum of picos could overflow 64 bits, so totals keep their millionths apart.
"""

from decimal import Decimal

MILLION = 10**6
PLACES = 6  # of a price or a budget
MOST_PRICE = Decimal(MILLION)
MOST_BUDGET = Decimal(10**12)


def to_micros(amount: Decimal) -> int:
    """For a price per million tokens, this is also the picos that one token costs."""
    return int(amount.scaleb(PLACES))


def from_micros(micros: int) -> Decimal:
    return Decimal(_text(micros, PLACES))


def as_text(picos: int) -> str:
    """An exact decimal string, with no exponent and no trailing zeros."""
    return _text(picos, 2 * PLACES)


def _text(count: int, places: int) -> str:
    whole, fraction = divmod(count, 10**places)
    return f"{whole}.{fraction:0{places}}".rstrip("0").removesuffix(".")
