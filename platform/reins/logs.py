import logging
import re

_KEY = re.compile(r"reins_[A-Za-z0-9_-]{43}")
_QUOTED_ROW = re.compile(r"^(DETAIL|CONTEXT|LINE \d+): .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


class DiscreetFormatter(logging.Formatter):
    """Blanks what can slip into a line: a key that was put in a path, or a row that PostgreSQL quotes in an error."""

    def format(self, record: logging.LogRecord) -> str:
        return _QUOTED_ROW.sub(r"\1: …", _KEY.sub("reins_…", super().format(record)))
