import re
from argparse import ArgumentTypeError
from datetime import timedelta

from requests_app.core import limits

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def duration(text: str, needs_unit: bool = False) -> timedelta:
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd]?)", text)
    seconds = float(found[1]) * _UNITS[found[2]] if found else -1
    if not 0 <= seconds <= limits.AGE_SECONDS or (found and needs_unit and seconds and not found[2]):
        raise ArgumentTypeError(f"must be a time of up to 100 years, such as 90s, 15m, 12h or 30d, not {text!r}")
    return timedelta(seconds=seconds)
