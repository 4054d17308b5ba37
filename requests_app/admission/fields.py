"""Serializer parts that take JSON's types as they are: "false" is no boolean, and `true` is no number."""

from datetime import UTC, datetime
from typing import Any

from rest_framework import serializers

from requests_app.core.errors import ApiError, invalid, quoted, too_long


class StrictSerializer(serializers.Serializer):
    """Null means absent. The first fault is raised as an ApiError that names its field."""

    refuses_unknown_fields = False
    refuses_null: tuple[str, ...] = ()  # fields whose absence would make the call do more

    @classmethod
    def read(cls, body: Any) -> dict[str, Any]:
        if not isinstance(body, dict):
            raise ApiError("invalid_value", "The body must be a JSON object.")
        serializer = cls(data={name: value for name, value in body.items() if value is not None})
        unknown = [name for name in body if name not in serializer.fields]
        if unknown and cls.refuses_unknown_fields:
            message = f"There is no field {quoted(unknown[0])}. The fields are: {', '.join(serializer.fields)}."
            raise ApiError("unknown_field", message, unknown[0][:120])
        for name in cls.refuses_null:
            if name in body and body[name] is None:
                raise invalid(name, "is null. Give it a value, or leave it out")
        if not serializer.is_valid():  # the fields raise their own errors, so one is missing
            name = next(iter(serializer.errors))
            raise ApiError("missing_field", f"`{name}` is required.", name)
        return dict(serializer.validated_data)


class StrictField(serializers.Field):
    json_schema: Any = {}  # for OpenAPI

    def __init__(self, required: bool = False) -> None:
        super().__init__(required=required)

    def refusal(self, rule: str, value: Any) -> ApiError:
        return invalid(str(self.field_name), f"{rule}, not {quoted(value)}")


class Anything(StrictField):
    def to_internal_value(self, data: Any) -> Any:
        return data


class Boolean(StrictField):
    json_schema = {"type": "boolean"}

    def to_internal_value(self, data: Any) -> bool:
        if not isinstance(data, bool):
            raise self.refusal("must be true or false", data)
        return data


class Text(StrictField):
    def __init__(self, longest: int, required: bool = False) -> None:
        super().__init__(required)
        self.longest = longest
        self.json_schema = {"type": "string", "maxLength": longest}

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            raise self.refusal("must be a string", data)
        if len(data) > self.longest:
            raise too_long(str(self.field_name), data, self.longest)
        return data


class Name(Text):
    def __init__(self, longest: int, required: bool = False, plain: bool = True) -> None:
        """A `plain` one is for a column that takes only printable text."""
        super().__init__(longest, required)
        self.plain = plain
        self.json_schema["minLength"] = 1

    def to_internal_value(self, data: Any) -> str:
        if not super().to_internal_value(data) or (self.plain and not data.isprintable()):
            raise self.refusal("must be a name", data)
        return data


class Future(StrictField):
    json_schema = {"type": "string", "format": "date-time"}

    def to_internal_value(self, data: Any) -> datetime:
        try:
            moment = datetime.fromisoformat(data)
            moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        except (TypeError, ValueError, OverflowError):
            raise self.refusal("must be an ISO 8601 date or time", data) from None
        if moment <= datetime.now(UTC):
            raise self.refusal("must be in the future", data)
        return moment


class Number(StrictField):
    kind = "number"

    def __init__(self, lowest: float, highest: float) -> None:
        super().__init__()
        self.lowest, self.highest = lowest, highest
        self.json_schema = {"type": self.kind, "minimum": lowest, "maximum": highest}

    def to_internal_value(self, data: Any) -> float:
        if not is_number(data) or not self.lowest <= data <= self.highest:
            raise self.refusal(f"must be a number from {self.lowest} to {self.highest}", data)
        return float(data)


class Integer(Number):
    kind = "integer"

    def to_internal_value(self, data: Any) -> int:
        if not is_number(data) or not self.lowest <= data <= self.highest or data != int(data):
            raise self.refusal(f"must be an integer from {self.lowest} to {self.highest}", data)
        return int(data)


class Object(StrictField):
    json_schema: Any = {"type": "object"}

    def to_internal_value(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise self.refusal("must be an object", data)
        return data


class Strings(StrictField):
    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most
        self.json_schema = {"type": "array", "items": {"type": "string"}, "maxItems": most}

    def to_internal_value(self, data: Any) -> list[str]:
        if not isinstance(data, list) or not all(isinstance(each, str) for each in data):
            raise self.refusal("must be a list of strings", data)
        if len(data) > self.most:
            raise invalid(str(self.field_name), f"may have at most {self.most} strings, and has {len(data)}")
        return data


class TokenIds(StrictField):
    def __init__(self, most: int, required: bool = False) -> None:
        super().__init__(required)
        self.most = most
        self.json_schema = {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": most}

    def to_internal_value(self, data: Any) -> list[int]:
        if not isinstance(data, list) or len(data) > self.most or not all(type(each) is int for each in data):
            raise self.refusal(f"must be a list of at most {self.most} token ids", data)
        return data


def is_number(value: Any) -> bool:
    return type(value) in (int, float)
