"""The fields of a chat or completion body."""

import re
from typing import Any

from inference.text.template import RESERVED_VARIABLES
from requests_app import limits
from requests_app.admission.fields import (
    Boolean,
    Integer,
    Number,
    Object,
    StrictField,
    StrictSerializer,
    Strings,
    Text,
    is_number,
)
from requests_app.admission.messages import Messages
from requests_app.errors import invalid, quoted

INT32 = 2**31 - 1
INT64 = 2**63 - 1


class Stops(Strings):
    def to_internal_value(self, data: Any) -> list[str]:
        stops = super().to_internal_value([data] if isinstance(data, str) else data)
        if any(len(stop) > limits.STOP_LENGTH for stop in stops):
            raise invalid("stop", f"may hold strings of at most {limits.STOP_LENGTH} characters")
        return [stop for stop in stops if stop]


class TokenLimit(Integer):
    """-1 is read as None: no limit."""

    def to_internal_value(self, data: Any) -> Any:
        if not is_number(data) or data != int(data) or not (data >= 1 or data == -1):
            raise self.refusal("must be an integer of at least 1, or -1 for no limit", data)
        return None if data == -1 else min(int(data), int(self.highest))


class LogitBias(Object):
    def to_internal_value(self, data: Any) -> Any:
        for token, bias in super().to_internal_value(data).items():
            if not re.fullmatch("-?[0-9]{1,18}", token):
                raise self.refusal("must have token ids as its keys", token)
            if not is_number(bias) or not -100 <= bias <= 100:
                raise self.refusal("must have numbers from -100 to 100 as its values", bias)
        return {int(token): float(bias) for token, bias in data.items()}


class StreamOptions(Object):
    def to_internal_value(self, data: Any) -> dict[str, Any]:
        if not isinstance(super().to_internal_value(data).get("include_usage"), bool | None):
            raise invalid("stream_options.include_usage", "must be true or false")
        return data


class TemplateVariables(Object):
    def to_internal_value(self, data: Any) -> dict[str, Any]:
        if reserved := RESERVED_VARIABLES & super().to_internal_value(data).keys():
            raise invalid("chat_template_kwargs", f"may not set {quoted(min(reserved))}")
        return data


class Prompts(StrictField):
    """Read as {param: prompt}, so that an error can name the item."""

    def to_internal_value(self, data: Any) -> dict[str, str | list[int]]:
        if _is_prompt(data):
            return {"prompt": data}
        if not isinstance(data, list):
            raise self.refusal("must be a string, a list of token ids, or a list of either", data)
        for index, item in enumerate(data):
            if not _is_prompt(item):
                raise invalid(f"prompt[{index}]", f"must be a string or a list of token ids, not {quoted(item)}")
        return {f"prompt[{index}]": item for index, item in enumerate(data)}


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


class GenerationBody(StrictSerializer):
    model = Text(limits.NAME_LENGTH)
    request_id = Text(limits.NAME_LENGTH)
    user = Text(limits.NAME_LENGTH)
    stream = Boolean()
    stream_options = StreamOptions()
    timeout = Number(0.001, limits.TIMEOUT_SECONDS)
    priority = Integer(-INT32, INT32)

    max_tokens = TokenLimit(1, INT32)
    max_completion_tokens = TokenLimit(1, INT32)
    n = Integer(1, limits.CHOICES_PER_PROMPT)
    temperature = Number(0, 2)
    top_k = Integer(-1, INT64)
    top_p = Number(0, 1)
    min_p = Number(0, 1)
    repetition_penalty = Number(0.01, 100)
    frequency_penalty = Number(-2, 2)
    presence_penalty = Number(-2, 2)
    logit_bias = LogitBias()
    stop = Stops(limits.STOP_STRINGS)
    ignore_eos = Boolean()
    seed = Integer(-INT64 - 1, 2**64 - 1)


class ChatBody(GenerationBody):
    messages = Messages(required=True)
    chat_template_kwargs = TemplateVariables()


class CompletionBody(GenerationBody):
    prompt = Prompts(required=True)
