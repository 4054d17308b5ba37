"""The fields of a body that limit a key or a team."""

import re
from decimal import Decimal
from functools import partial
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from requests_app.api.aborts import Name, NoteBody
from requests_app.api.validation import INT32, INT64
from requests_app.core import limits, money
from requests_app.core.errors import quoted
from requests_app.models.teams import LIMITS


def _read_amount(most: Decimal, sent: Any) -> Decimal:
    """A JSON number with a fraction is refused, since parsing it may already have changed it."""
    text = str(sent) if type(sent) is int else sent
    if not (isinstance(text, str) and re.fullmatch(r"[0-9]{1,20}(\.[0-9]{1,20})?", text)):
        raise ValueError(f'must be a decimal string such as "0.25", not {quoted(sent)}')
    if len(text.partition(".")[2].rstrip("0")) > money.PLACES or Decimal(text) > most:
        raise ValueError(f"may be at most {most}, with up to {money.PLACES} decimal places, not {quoted(sent)}")
    return money.from_micros(money.to_micros(Decimal(text)))


Budget = Annotated[Any, PlainValidator(partial(_read_amount, money.MOST_BUDGET), str)]
TokenPrice = Annotated[Any, PlainValidator(partial(_read_amount, money.MOST_PRICE), str)]


class LimitsBody(NoteBody):
    max_live_requests: int | None = Field(None, ge=0, le=INT32)
    requests_per_minute: int | None = Field(None, ge=0, le=INT32)
    tokens_per_minute: int | None = Field(None, ge=0, le=INT64)
    tokens_per_day: int | None = Field(None, ge=0, le=INT64)
    min_priority: int | None = Field(None, ge=-INT32, le=INT32)
    models: list[Name] | None = Field(None, max_length=limits.LISTED_MODELS, fail_fast=True)
    budget_per_month: Budget = None
    keep_texts_seconds: int | None = Field(None, ge=0, le=INT32)


def lifted_by(body: dict[str, Any]) -> dict[str, None]:
    """The limits that a body has. Those that it gives no value, but null, are to be lifted."""
    return {name: None for name in (*LIMITS, "expires_at") if name in body}
