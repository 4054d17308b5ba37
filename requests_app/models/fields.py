"""Fields that store exactly what they are given, on both databases.

PostgreSQL refuses NUL, no driver takes half a surrogate pair, and SQLite keeps a decimal as a float.
"""

import json
import re
from decimal import Decimal
from typing import Any

from django import forms
from django.db import models

from requests_app.core import money

_ESCAPE = "\uffff"  # Unicode reserves this character for a program's internal use.
_UNSTORABLE = re.compile(f"[\0\ud800-\udfff{_ESCAPE}]")
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]{{4}})")
_UNPRINTABLE = re.compile("[\0\ud800-\udfff]")

compact_json = json.JSONEncoder(separators=(",", ":")).encode


def printable(text: str | None) -> str | None:
    """Shows NUL and half surrogate pairs as escapes, because a web page or a spreadsheet cannot hold them."""
    return text and _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def escaped(text: str) -> str:
    """The text that an AnyTextField stores for a value."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub(lambda found: f"{_ESCAPE}{ord(found[0]):04x}", text)


def unescaped(stored: str) -> str:
    """The value of an AnyTextField, from the text in its column."""
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), stored) if _ESCAPE in stored else stored


class AnyTextField(models.TextField):
    """Escapes only the characters that cannot be stored, so SQL can still read and index ordinary text."""

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else escaped(str(value))

    def from_db_value(self, value: str | None, *context: Any) -> str | None:
        return value and unescaped(value)


class JsonTextField(models.Field):
    """JSON as ASCII text. Unlike `jsonb`, it keeps NUL and the order of keys."""

    def get_internal_type(self) -> str:
        return "TextField"

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else compact_json(value)

    def from_db_value(self, value: str | None, *context: Any) -> Any:
        return self.to_python(value)

    def to_python(self, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    def value_to_string(self, obj: models.Model) -> Any:
        return self.get_prep_value(self.value_from_object(obj))


class MoneyField(models.Field):
    """A Decimal with up to six places, stored as a whole number of millionths."""

    def get_internal_type(self) -> str:
        return "BigIntegerField"

    def get_prep_value(self, value: Any) -> int | None:
        return None if value is None else money.to_micros(Decimal(value))

    def from_db_value(self, value: int | None, *context: Any) -> Decimal | None:
        return None if value is None else money.from_micros(value)

    def formfield(self, *args: Any, **options: Any) -> Any:
        bounds: dict[str, Any] = {"min_value": 0, "max_value": money.MOST_BUDGET, "decimal_places": money.PLACES}
        return super().formfield(form_class=forms.DecimalField, **bounds | options)
