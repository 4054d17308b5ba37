"""The fields of a chat, completion or response body."""

import re
from typing import Any

from inference.text.template import RESERVED_VARIABLES
from requests_app.admission.fields import (
    Boolean,
    Integer,
    Number,
    Object,
    StrictField,
    StrictSerializer,
    Strings,
    Text,
    TokenIds,
    is_number,
)
from requests_app.admission.messages import Messages
from requests_app.admission.tools import ResponseFormat, TextOptions, ToolChoice, Tools
from requests_app.core import limits
from requests_app.core.errors import invalid, quoted

INT32 = 2**31 - 1
INT64 = 2**63 - 1


class Stops(Strings):
    def __init__(self, most: int) -> None:
        super().__init__(most)
        self.json_schema = {"anyOf": [{"type": "string"}, self.json_schema]}

    def to_internal_value(self, data: Any) -> list[str]:
        stops = super().to_internal_value([data] if isinstance(data, str) else data)
        if any(len(stop) > limits.STOP_LENGTH for stop in stops):
            raise invalid("stop", f"may hold strings of at most {limits.STOP_LENGTH} characters")
        return [stop for stop in stops if stop]


class TokenLimit(Integer):
    """-1 is read as None: no limit."""

    def __init__(self, least: int) -> None:
        super().__init__(least, INT32)
        self.json_schema = {"type": "integer", "minimum": -1}

    def to_internal_value(self, data: Any) -> Any:
        if not is_number(data) or data != int(data) or not (data >= self.lowest or data == -1):
            raise self.refusal("must be an integer of at least 1, or -1 for no limit", data)
        return None if data == -1 else min(int(data), INT32)


class LogitBias(Object):
    json_schema = {"type": "object", "additionalProperties": {"type": "number", "minimum": -100, "maximum": 100}}

    def to_internal_value(self, data: Any) -> Any:
        for token, bias in super().to_internal_value(data).items():
            if not re.fullmatch("-?[0-9]{1,18}", token):
                raise self.refusal("must have token ids as its keys", token)
            if not is_number(bias) or not -100 <= bias <= 100:
                raise self.refusal("must have numbers from -100 to 100 as its values", bias)
        return {int(token): float(bias) for token, bias in data.items()}


class StreamOptions(Object):
    json_schema = {"type": "object", "properties": {"include_usage": {"type": "boolean", "nullable": True}}}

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

    _one = [{"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}]
    json_schema = {"anyOf": [*_one, {"type": "array", "items": {"anyOf": _one}}]}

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


class CompletionLogprobs(Integer):
    """False is read as None: no logprobs."""

    def to_internal_value(self, data: Any) -> Any:
        return None if data is False else super().to_internal_value(data)


class Input(StrictField):
    json_schema = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "object"}}]}

    def to_internal_value(self, data: Any) -> str | list[Any]:
        if not isinstance(data, str | list):
            raise self.refusal("must be a string or a list of items", data)
        return data


class GenerationBody(StrictSerializer):
    model = Text(limits.NAME_LENGTH)
    request_id = Text(limits.NAME_LENGTH)
    user = Text(limits.NAME_LENGTH)
    stream = Boolean()
    timeout = Number(0.001, limits.TIMEOUT_SECONDS)
    priority = Integer(-INT32, INT32)
    cache_salt = Text(limits.NAME_LENGTH)

    temperature = Number(0, 2)
    top_k = Integer(-1, INT64)
    top_p = Number(0, 1)
    min_p = Number(0, 1)
    repetition_penalty = Number(0.01, 100)
    frequency_penalty = Number(-2, 2)
    presence_penalty = Number(-2, 2)
    logit_bias = LogitBias()
    stop = Stops(limits.STOP_STRINGS)
    stop_token_ids = TokenIds(limits.STOP_TOKENS)
    min_tokens = Integer(0, INT32)
    ignore_eos = Boolean()
    seed = Integer(-INT64 - 1, 2**64 - 1)


class ChoicesBody(GenerationBody):
    stream_options = StreamOptions()
    max_tokens = TokenLimit(0)
    max_completion_tokens = TokenLimit(0)
    n = Integer(1, limits.CHOICES_PER_PROMPT)
    response_format = ResponseFormat()
    return_token_ids = Boolean()


class TurnBody(StrictSerializer):
    chat_template_kwargs = TemplateVariables()
    tools = Tools()
    tool_choice = ToolChoice()
    parallel_tool_calls = Boolean()
    top_logprobs = Integer(0, limits.TOP_LOGPROBS)


class ChatBody(ChoicesBody, TurnBody):
    messages = Messages(required=True)
    logprobs = Boolean()


class CompletionBody(ChoicesBody):
    prompt = Prompts(required=True)
    echo = Boolean()
    logprobs = CompletionLogprobs(0, limits.TOP_LOGPROBS)


class ResponseBody(GenerationBody, TurnBody):
    input = Input()
    instructions = Text(limits.BODY_BYTES)
    previous_response_id = Text(limits.NAME_LENGTH)
    max_output_tokens = TokenLimit(1)
    text = TextOptions()
    background = Boolean()
    include = Strings(100)
    reasoning = Object()
    metadata = Object()
