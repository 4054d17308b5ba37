"""Reads a JSON body into a pydantic model, and reports its first fault as an error that names the field."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails, core_schema

from requests_app.core import json_text, limits
from requests_app.core.errors import ApiError, invalid, quoted

INT32 = 2**31 - 1
INT64 = 2**63 - 1


class Body(BaseModel):
    """Types are strict, so "false" is no boolean and `true` is no number. Null means that a field is absent.

    A validator may raise an ApiError of its own, to name a part of its field.
    """

    model_config = ConfigDict(strict=True, defer_build=True)

    refuses_unknown_fields: ClassVar[bool] = False
    refuses_null: ClassVar[tuple[str, ...]] = ()  # the fields whose absence would make the call do more

    @classmethod
    @cache
    def fields(cls) -> dict[str, Any]:
        """Pydantic's `model_fields` takes a microsecond each time."""
        return cls.model_fields

    @classmethod
    def read(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise ApiError("invalid_value", "The body must be a JSON object.")
        fields, given = cls.fields(), {}
        for name, value in body.items():
            if name not in fields:
                if cls.refuses_unknown_fields:
                    message = f"There is no field {quoted(name)}. The fields are: {', '.join(fields)}."
                    raise ApiError("unknown_field", message, name[:120])
            elif value is not None:  # JSON has only one kind of number, so 5.0 is an integer too
                given[name] = int(value) if type(value) is float and value.is_integer() else value
            elif name in cls.refuses_null:
                raise invalid(name, "is null. Give it a value, or leave it out")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = min(error.errors(), key=lambda fault: fault["type"] == "missing")
            raise _as_api_error(fault, fields[str(fault["loc"][0])].metadata) from None

    def given(self) -> dict[str, Any]:
        """The fields that the caller set, in the order of their declaration."""
        names = self.model_fields_set
        return {name: value for name, value in vars(self).items() if name in names}


@dataclass(frozen=True)
class Length:
    """Bounds a string's length. pydantic's own bound refuses half a surrogate pair, which JSON allows."""

    most: int
    least: int = 0

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"maxLength": self.most} | ({"minLength": self.least} if self.least else {})

    def _check(self, text: str) -> str:
        if len(text) > self.most:
            raise ValueError(f"may have at most {self.most} characters, and has {len(text)}")
        if len(text) < self.least:
            raise ValueError("is empty")
        return text


ShortText = Annotated[str, Length(limits.NAME_LENGTH)]
Note = Annotated[str, Length(limits.NOTE_LENGTH)]


def require_short(value: Any, most: int, param: str) -> None:
    if json_text.is_longer(value, most):
        raise invalid(param, f"may take at most {most} bytes as JSON")


def _as_api_error(fault: ErrorDetails, constraints: list[Any]) -> ApiError:
    param, details = str(fault["loc"][0]), fault.get("ctx", {})
    if fault["type"] == "missing":
        return ApiError("missing_field", f"`{param}` is required.", param)
    if fault["type"] == "value_error":
        return invalid(param, str(details["error"]))
    if fault["type"] == "too_long":
        items = "strings" if isinstance(fault["input"][0], str) else "items"
        return invalid(param, f"may have at most {details['max_length']} {items}, and has {len(fault['input'])}")
    bounds = [getattr(each, name) for each in constraints for name in ("ge", "le") if hasattr(each, name)]
    if len(bounds) == 2 and details.keys() & {"ge", "le"}:
        return invalid(param, f"must be from {bounds[0]} to {bounds[1]}, not {quoted(fault['input'])}")
    rule = fault["msg"].replace("Input should", "must").replace("a valid dictionary", "an object")
    subject = f"has an item, at {fault['loc'][1]}, that " if len(fault["loc"]) > 1 else ""
    return invalid(param, f"{subject}{rule}, not {quoted(fault['input'])}")
