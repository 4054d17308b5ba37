"""The format and levels of the log."""

import logging
import re
from typing import Any

from django.conf import settings

from requests_app.core.masking import mask_secrets

SHORTEST_SECRET = 8  # a shorter upstream key is a placeholder, and may be an ordinary word
_QUOTED_ROW = re.compile(r"^(DETAIL|CONTEXT|LINE \d+): .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


class RedactingFormatter(logging.Formatter):
    """Keeps secrets out of the log, and rows that PostgreSQL quotes.

    What a user wrote stays text: it can neither start a line of its own nor send a terminal a command.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escaped(_without_rows(super().formatMessage(record)))

    def format(self, record: logging.LogRecord) -> str:
        text = "\n  ".join(map(_escaped, _without_rows(super().format(record)).split("\n")))  # indent a traceback
        if len(key := settings.REINS_UPSTREAM_KEY) >= SHORTEST_SECRET:
            text = text.replace(key, "…")
        return mask_secrets(text)


def _without_rows(text: str) -> str:
    return _QUOTED_ROW.sub(r"\1: …", text) if ": " in text else text


def _escaped(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "line": {
            "class": "reins.logs.RedactingFormatter",
            "format": "%(asctime)s %(levelname)s %(message)s",
            "datefmt": "%Y-%m-%d %H:%M:%S",
        }
    },
    "filters": {"exceptions": {"()": "django.utils.log.CallbackFilter", "callback": lambda record: record.exc_info}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "WARNING"},
        # The access log already has a line for each reply.
        "django.request": {"level": "ERROR", "filters": ["exceptions"]},
        "django.security.DisallowedHost": {"level": "CRITICAL"},
        "reins": {"level": "INFO"},
        "requests_app": {"level": "INFO"},
        "inference": {"level": "INFO"},
    },
}
