"""The format and levels of the log."""

import logging
import re

_KEY = re.compile(r"reins_[A-Za-z0-9_-]{43}")
_QUOTED_ROW = re.compile(r"^(DETAIL|CONTEXT|LINE \d+): .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


class RedactingFormatter(logging.Formatter):
    """Keeps secrets out of the log: an API key that a client put in a path, or a row that PostgreSQL quotes."""

    def format(self, record: logging.LogRecord) -> str:
        return _QUOTED_ROW.sub(r"\1: …", _KEY.sub("reins_…", super().format(record)))


CONFIG = {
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
        "channels_redis": {"level": "CRITICAL"},  # it prints a traceback for each second of an outage
        "reins": {"level": "INFO"},
        "requests_app": {"level": "INFO"},
        "inference": {"level": "INFO"},
    },
}
