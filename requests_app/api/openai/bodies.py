"""The bodies of chat and completion calls, and the fields that they share with the Responses API."""

import re
from dataclasses import fields, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from inference.interface.params import SamplingParams
from inference.text.prompts import reserved_variables
from inference.text.templates import Ending
from requests_app.admission.requests import Chat, GenerationRequest, RequestContext
from requests_app.admission.tools import ToolChoice, ToolSet
from requests_app.api.openai.formats import ResponseFormat, StructuredOutputs, in_chat_form
from requests_app.api.openai.messages import Messages, Prediction
from requests_app.api.openai.tools import Choice, FunctionChoice, Functions, Tools
from requests_app.api.validation import INT32, INT64, Body, ShortText, require_short
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default `max_tokens` for /v1/completions

# Fields that a route may lack, each with the values that ask for nothing. Any other value is refused, because
# ignoring it would give a wrong answer that looks right.
HARMLESS: dict[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}, {}],
    "top_logprobs": [0],
    "prompt_logprobs": [],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
    "n": [1],
    "conversation": [],
    "modalities": [["text"], []],
    "audio": [],
    "web_search_options": [],
    "chat_template": [],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "structured_outputs": [],
    "guided_json": [],
    "guided_regex": [],
    "guided_choice": [],
    "guided_grammar": [],
    "grammar": [""],
    "json_schema": [],
}

# The same, for the routes that generate. These fields do not change a prompt's tokens, so /tokenize ignores them.
HARMLESS_TO_GENERATE: dict[str, list[Any]] = {
    # those of our other routes
    **{name: [-1] for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")},
    **{name: [""] for name in ("prompt", "instructions", "previous_response_id")},
    **{name: [[], ""] for name in ("messages", "input")},
    **{name: [False] for name in ("logprobs", "return_token_ids")},
    "text": [{}, {"format": {"type": "text"}}],
    # vLLM's
    **{name: [[]] for name in ("documents", "logits_processors", "logprob_token_ids")},
    **{name: [] for name in ("prompt_embeds", "structural_tag")},
    "thinking_token_budget": [-1],
    "return_tokens_as_token_ids": [False],
    "include_reasoning": [True],
    # SGLang's
    **{name: ["", []] for name in ("regex", "ebnf", "stop_regex", "lora_path", "custom_logit_processor")},
    "no_stop_trim": [False],
    # llama.cpp's
    **{name: [1] for name in ("typical_p", "repeat_penalty")},
    **{name: [0] for name in ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs")},
    "top_n_sigma": [-1, 0],
    "n_predict": [-1],
    "lora": [[]],
}

# The body's fields that have the same name and meaning in SamplingParams.
_TRANSLATED_FIELDS = {"tools", "parallel_tool_calls", "top_logprobs", "prediction"}
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} - _TRANSLATED_FIELDS


def _check_stops(stops: list[str]) -> list[str]:
    if any(len(stop) > limits.STOP_LENGTH for stop in stops):
        raise ValueError(f"may hold strings of at most {limits.STOP_LENGTH} characters")
    return [stop for stop in stops if stop]


def _require_some(tokens: list[int]) -> list[int]:
    if not tokens:
        raise ValueError("is empty. To allow every token, leave it out")
    return tokens


def _read_biases(biases: Any) -> dict[int, float]:
    if not isinstance(biases, dict):
        raise ValueError(f"must be an object, not {quoted(biases)}")
    for token, bias in biases.items():
        if not re.fullmatch("-?[0-9]{1,18}", token):
            raise ValueError(f"must have token ids as its keys, not {quoted(token)}")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise ValueError(f"must have numbers from -100 to 100 as its values, not {quoted(bias)}")
    return {int(token): float(bias) for token, bias in biases.items()}


def _check_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if reserved := reserved_variables() & variables.keys():
        raise ValueError(f"may not set {quoted(min(reserved))}")
    require_short(variables, limits.PASSED_ON_BYTES, "chat_template_kwargs")
    return variables


def _check_stream_options(options: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(options.get("include_usage"), bool | None):
        raise invalid("stream_options.include_usage", "must be true or false")
    return options


def _read_prompts(sent: Any) -> dict[str, str | list[int]]:
    """Returns each prompt under the name that an error about it should give."""
    if _is_prompt(sent):
        return {"prompt": sent}
    if not isinstance(sent, list):
        raise ValueError(f"must be a string, a list of token ids, or a list of either, not {quoted(sent)}")
    for index, item in enumerate(sent):
        if not _is_prompt(item):
            raise invalid(f"prompt[{index}]", f"must be a string or a list of token ids, not {quoted(item)}")
    return {f"prompt[{index}]": item for index, item in enumerate(sent)}


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


StopList = Annotated[list[str], Field(max_length=limits.STOP_STRINGS, fail_fast=True), AfterValidator(_check_stops)]
Stops = Annotated[StopList, BeforeValidator(lambda sent: [sent] if isinstance(sent, str) else sent, str | StopList)]
Biases = Annotated[Any, PlainValidator(_read_biases, dict[str, Annotated[float, Field(ge=-100, le=100)]])]
Prompts = Annotated[Any, PlainValidator(_read_prompts, str | list[int] | list[str | list[int]])]
TemplateVariables = Annotated[dict[str, Any], AfterValidator(_check_variables)]
TokenLimit = Annotated[int, Field(ge=-1), AfterValidator(lambda limit: None if limit == -1 else min(limit, INT32))]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
StreamOptions = Annotated[
    dict[str, Any],
    AfterValidator(_check_stream_options),
    WithJsonSchema({"type": "object", "properties": {"include_usage": {"type": "boolean", "nullable": True}}}),
]


def _is_same(sent: Any, value: Any) -> bool:
    """Python takes 0 and False to be equal, and JSON does not."""
    return sent == value and isinstance(sent, bool) == isinstance(value, bool)


class OpenAIBody(Body):
    """A body whose unknown fields, except those in `harmless`, go to a chat upstream. Other models ignore them."""

    harmless: ClassVar[dict[str, list[Any]]] = HARMLESS
    without_effect: ClassVar[tuple[str, ...]] = ()  # fields of its API that an upstream's chat route has no use for

    @classmethod
    @cache
    def understood(cls) -> frozenset[str]:
        return frozenset({*cls.model_fields, *cls.harmless, *cls.without_effect})

    @classmethod
    def read(cls, body: Any) -> Self:
        validated = super().read(body)
        for name in sorted((cls.harmless.keys() & body).difference(cls.fields())):
            if body[name] is not None and not any(_is_same(body[name], each) for each in cls.harmless[name]):
                raise ApiError("unsupported_feature", f"`{name}` is not supported on this route. Leave it out.", name)
        return validated


class GenerationBody(OpenAIBody):
    # A chat template writes the special tokens itself.
    harmless = HARMLESS | HARMLESS_TO_GENERATE | {"add_special_tokens": [False]}

    model: ShortText = ""
    request_id: ShortText = ""
    user: ShortText = ""
    store: bool = True
    timeout: float | None = Field(None, ge=0.001, le=limits.TIMEOUT_SECONDS)
    priority: int | None = Field(None, ge=-INT32, le=INT32)
    cache_salt: ShortText = ""

    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, le=INT64)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Biases = None
    stop: Stops | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=limits.STOP_TOKENS, fail_fast=True)
    min_tokens: int | None = Field(None, ge=0, le=INT32)
    ignore_eos: bool = False
    seed: int | None = Field(None, ge=-INT64 - 1, le=2**64 - 1)

    def request(
        self, context: RequestContext, limit_field: str, top_logprobs: int | None, **parts: Any
    ) -> GenerationRequest:
        """`limit_field` names the field that limits the output. `parts` are the route's own parts of the request."""
        given = self.given()
        sampling = {name: given[name] for name in _SAMPLING_FIELDS & given.keys()} | {"top_logprobs": top_logprobs}
        if limit_field in given:
            sampling["max_tokens"] = given[limit_field]
            if given[limit_field] == 0 and not parts.get("echo"):
                raise invalid(limit_field, "must be at least 1, or -1 for no limit. It may be 0 only with `echo`")
        parts |= {"priority": self.priority, "timeout": self.timeout, "understood": self.understood()}
        return GenerationRequest(context, sampling, **parts)


def template_variables(effort: Any, given: dict[str, Any]) -> dict[str, Any]:
    variables: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
    return variables | ({"enable_thinking": False, "thinking": False} if effort == "none" else {}) | given


class ChatFields(Body):
    """What chat completions and responses share."""

    chat_template_kwargs: TemplateVariables = {}
    tools: Tools = Field(default_factory=ToolSet)
    tool_choice: Choice = ToolChoice()
    parallel_tool_calls: bool = True
    top_logprobs: TopLogprobs = 0

    def chat(self, messages: list[dict[str, Any]], param: str, effort: Any, ending: Ending = "reply") -> Chat:
        variables = template_variables(effort, self.chat_template_kwargs)
        choice = self.tool_choice if self.parallel_tool_calls else replace(self.tool_choice, is_single=True)
        return Chat(messages, variables, self.tools, choice, ending, param)


class EndingFields(Body):
    """vLLM's fields for how a chat's prompt ends."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def ending(self, last_sent: dict[str, Any]) -> Ending:
        """Mistral's and DeepSeek's clients mark a message to continue with `prefix`."""
        if not (self.continue_final_message or last_sent.get("prefix")):
            return "closed" if self.add_generation_prompt is False else "reply"
        if self.add_generation_prompt:
            raise invalid("add_generation_prompt", "cannot be true when the last message is continued")
        return "continue"


class ReplyOptions(Body):
    """The fields that shape a reply. They can be read alone, as a retry gets its reply even if the rest is refused."""

    stream: bool = False
    stream_options: StreamOptions = {}
    return_token_ids: bool = False


class ChatOptions(ReplyOptions):
    logprobs: bool = False
    prompt_logprobs: TopLogprobs | None = None


class CompletionOptions(ReplyOptions):
    # It is the number of alternatives for each token, so 0 asks for the chosen token's alone, and false for none.
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda sent: None if sent is False else sent)] = None
    prompt_logprobs: TopLogprobs | None = None


class ChoicesBody(GenerationBody):
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n: int = Field(1, ge=1, le=limits.CHOICES_PER_PROMPT)
    response_format: ResponseFormat = None
    prediction: Prediction = ""
    structured_outputs: StructuredOutputs = None
    allowed_token_ids: Annotated[list[int], Field(fail_fast=True), AfterValidator(_require_some)] | None = None
    return_tokens_as_token_ids: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def completed(self, context: RequestContext, top_logprobs: int | None, **parts: Any) -> GenerationRequest:
        """As `request`, with the parts that these fields give."""
        limit_field = "max_completion_tokens" if "max_completion_tokens" in self.model_fields_set else "max_tokens"
        request = self.request(context, limit_field, top_logprobs, prediction=self.prediction, **parts)
        if self.structured_outputs is None:
            request.schema = self.response_format
        elif self.response_format is not None:
            raise invalid("structured_outputs", "cannot be sent with a `response_format`")
        else:
            (kind, value), request.schema_param = self.structured_outputs, "structured_outputs"
            if kind == "json":
                request.schema, request.sent_format = value, in_chat_form({"type": "json_schema", "schema": value})
            else:
                request.sampling["constraint"] = kind, value
        return request


class ChatBody(ChatOptions, ChatFields, EndingFields, ChoicesBody):
    messages: Messages
    reasoning_effort: ShortText = ""
    functions: Functions = Field(default_factory=ToolSet)
    function_call: FunctionChoice = ToolChoice()

    def translate(self, context: RequestContext) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs: true`")
        chat = self.chat(self.messages, "messages", self.reasoning_effort, self.ending(context.body["messages"][-1]))
        if self.functions.by_name or self.function_call.mode == "required":
            if self.tools.by_name or self.tools.omitted:
                raise invalid("functions", "and `function_call` cannot be sent with `tools`")
            chat = replace(chat, tools=self.functions, tool_choice=replace(self.function_call, is_single=True))
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self.completed(
            context,
            top_logprobs,
            chat=chat,
            sent_format=None if self.response_format is None else in_chat_form(context.body["response_format"]),
            sent_fields={"prediction": context.body.get("prediction")},
        )


class CompletionBody(CompletionOptions, ChoicesBody):
    harmless = GenerationBody.harmless | {"add_special_tokens": [True]}

    prompt: Prompts
    suffix: str = ""
    echo: bool = False

    def translate(self, context: RequestContext) -> GenerationRequest:
        parts = {"prompts": self.prompt, "suffix": self.suffix, "echo": self.echo}
        return self.completed(context, self.logprobs, default_max_tokens=DEFAULT_COMPLETION_TOKENS, **parts)
