"""The bodies of /api/chat, /api/generate and /api/embed."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from inference.interface.card import EMBED, ModelCard
from inference.text.templates import EFFORTS
from requests_app.admission import catalog, schemas
from requests_app.admission.requests import Chat, GenerationRequest, PoolingRequest, RequestContext
from requests_app.admission.tools import ToolSet
from requests_app.admission.warm_ups import as_warm_up
from requests_app.api.ollama import contexts
from requests_app.api.ollama.messages import read_messages, with_images
from requests_app.api.openai.bodies import GenerationBody, Stops, TemplateVariables, TopLogprobs, template_variables
from requests_app.api.openai.formats import in_chat_form
from requests_app.api.openai.tools import Tools
from requests_app.api.pooling.bodies import PoolingBody, require_some
from requests_app.api.validation import INT32, INT64, Body
from requests_app.core.errors import ApiError, invalid, quoted

LOADING_TEXT = "."  # An engine loads its model for a request, so a call that only loads it makes one with this input.
_PLAIN_TEMPLATE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")  # Editors send it in place of `raw`.
_AT_ONCE = re.compile(r"\+?0*\.?0+(ns|us|µs|ms|s|m|h)?")


class Options(Body):
    """Those that change the output. The others say how to load a model, which is the operator's to decide."""

    num_predict: int | None = Field(None, ge=-2, le=INT64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, le=INT64)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float = 1
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int = -1
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    stop: Stops | None = None
    seed: int | None = Field(None, ge=-INT64 - 1, le=2**64 - 1)

    def sampling(self) -> dict[str, Any]:
        """Under the names that SamplingParams has."""
        if 0 < self.typical_p < 1:
            raise ApiError("unsupported_feature", "`typical_p` is not supported. Leave it out.", "typical_p")
        values = {name: value for name, value in self.given().items() if name not in ("typical_p", "repeat_last_n")}
        if (limit := values.pop("num_predict", None)) is not None:
            values["max_tokens"] = None if limit < 0 else min(limit, INT32)
        if (penalty := values.pop("repeat_penalty", None)) is not None:
            values["repetition_penalty"] = penalty if self.repeat_last_n else 1.0
        return values


def _read_options(sent: Any) -> dict[str, Any]:
    if not isinstance(sent, dict):
        raise ValueError(f"must be an object, not {quoted(sent)}")
    try:
        return Options.read(sent).sampling()
    except ApiError as error:
        raise ApiError(error.code, error.message.replace("`", "`options.", 1), f"options.{error.param}") from None


def _read_format(sent: Any) -> dict[str, Any] | None:
    """As a chat's `response_format`."""
    if sent in ("json", {}):
        return {"type": "json_object"}
    if sent != "" and not isinstance(sent, dict):
        raise ValueError(f'must be "json" or a JSON schema, not {quoted(sent)}')
    return in_chat_form({"type": "json_schema", "schema": sent}) if sent else None


def _read_think(sent: Any) -> bool | str:
    if not isinstance(sent, bool) and sent not in EFFORTS[1:]:
        raise ValueError(f"must be true, false or one of {', '.join(EFFORTS[1:])}, not {quoted(sent)}")
    return sent


def _read_keep_alive(sent: Any) -> bool:
    """Whether it is more than no time at all."""
    if type(sent) not in (int, float, str):
        raise ValueError(f'must be a number of seconds, or a duration such as "5m", not {quoted(sent)}')
    return not (_AT_ONCE.fullmatch(sent[:20]) if isinstance(sent, str) else sent == 0)


def _read_texts(sent: Any) -> list[str]:
    texts = [sent] if isinstance(sent, str) else sent
    if sent in ("", []):
        return []
    require_some(texts, "a string, or a list of them")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise invalid(f"input[{index}]", f"must be a string, not {quoted(text)}")
    return texts


def _card_for(context: RequestContext, task: str) -> ModelCard | None:
    """None if the model cannot be called just now. Admission then says why, or finds a fallback."""
    with suppress(ApiError):
        return catalog.resolve(context.model, task).card
    return None


KeepAlive = Annotated[Any, PlainValidator(_read_keep_alive, float | str)]


class ReplyOptions(Body):
    """The fields that shape a reply. They can be read alone, as a retry gets its reply even if the rest is refused."""

    stream: bool = True
    logprobs: bool = False


class OllamaBody(ReplyOptions, GenerationBody):
    """Ollama ignores the fields that it does not know, so none is refused, and none goes to a chat upstream."""

    harmless = {}

    options: Annotated[Any, PlainValidator(_read_options, dict[str, Any])] = {}
    format: Annotated[Any, PlainValidator(_read_format, str | dict[str, Any])] = None
    think: Annotated[Any, PlainValidator(_read_think, bool | Literal["low", "medium", "high", "max"])] = None
    keep_alive: KeepAlive = True
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: TemplateVariables = {}

    @property
    def only_loads(self) -> bool:
        raise NotImplementedError

    def inputs(self, context: RequestContext) -> dict[str, Any]:
        """The fields of the request that make its prompt."""
        raise NotImplementedError

    def translate(self, context: RequestContext) -> GenerationRequest:
        understood = frozenset(context.body)
        if self.only_loads:
            # With the other route's input, an empty reply would look like the model's.
            for name, route in ("prompt", "/api/generate"), ("messages", "/api/chat"):
                if context.body.get(name):
                    raise invalid(name, f"is not a field of this route. Send it to {route}")
            return GenerationRequest(context, {"max_tokens": 0}, prompts={"prompt": LOADING_TEXT})
        request = self.request(
            context,
            "",
            self.top_logprobs if self.logprobs else None,
            schema=self._schema(),
            sent_format=self.format,
            schema_param="format",
            **self.inputs(context),
        )
        request = replace(request, sampling=request.sampling | self.options, understood=understood)
        return as_warm_up(request) if self.options.get("max_tokens") == 0 else request

    def chat(self, messages: list[dict[str, Any]], **more: Any) -> Chat:
        switches = {} if self.think is None else dict.fromkeys(["enable_thinking", "thinking"], bool(self.think))
        effort = "none" if self.think is False else None if self.think is True else self.think
        return Chat(messages, template_variables(effort, switches | self.chat_template_kwargs), **more)

    def _schema(self) -> schemas.Schema | None:
        if self.format is None:
            return None
        return schemas.read(self.format.get("json_schema", {}).get("schema", {"type": "object"}), "format")


class OllamaChatBody(OllamaBody):
    messages: list[Any] = []
    tools: Tools = Field(default_factory=ToolSet)

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def inputs(self, context: RequestContext) -> dict[str, Any]:
        """A last turn of the assistant's is continued. Some front ends leave an empty one where the reply will go."""
        messages = read_messages(self.messages)
        if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        ending = "continue" if messages[-1]["role"] == "assistant" else "reply"
        return {"chat": self.chat(messages, tools=self.tools, ending=ending)}


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: list[str] = Field([], fail_fast=True)
    context: list[int] = Field([], fail_fast=True)

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.template or self.suffix)

    @cached_property
    def turns(self) -> list[str]:
        """The conversation so far, which ends with the prompt."""
        return [*contexts.unpack(self.context), self.prompt]

    def inputs(self, context: RequestContext) -> dict[str, Any]:
        if self.template and not _PLAIN_TEMPLATE.fullmatch(self.template):
            message = "`template` may only be {{ .Prompt }}, as Reins runs no Go templates. Send a `raw` prompt."
            raise ApiError("unsupported_feature", message, "template")
        if self.is_chat:
            card = _card_for(context, GenerationRequest.task)
            if self.system or self.context or self.images or not card or card.chat_template or card.forwards:
                return {"chat": self.chat(self._messages(), param="prompt")}
        mode = "raw" if self.raw else "template" if self.template else "suffix"
        # Ollama refuses a raw call's `system`, and passes over that of the others.
        for name in "suffix", "images", "context", *["system"] * self.raw:
            if name != mode and getattr(self, name):
                raise invalid(name, f"cannot be sent with `{mode}`")
        return {"prompts": {"prompt": self.prompt}, "suffix": self.suffix}

    def _messages(self) -> list[dict[str, Any]]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        *earlier, last = contexts.as_messages(self.turns)
        return [*system, *earlier, with_images(last, self.images, "images")]


class OllamaEmbedBody(PoolingBody):
    harmless = {}

    input: Annotated[Any, PlainValidator(_read_texts, str | list[str])] = []
    prompt: str = ""  # the one input of /api/embeddings
    dimensions: int = Field(0, ge=0, le=INT32)
    keep_alive: KeepAlive = True

    @property
    def texts(self) -> list[str]:
        return self.input or [*filter(None, [self.prompt])]

    @property
    def only_loads(self) -> bool:
        return not self.texts

    def translate(self, context: RequestContext) -> PoolingRequest:
        # Ollama cuts a long input unless it is told not to. Hosted APIs have no such field, and refuse it.
        card = None if "truncate" in self.model_fields_set else _card_for(context, EMBED)
        request = self.request(
            context,
            EMBED,
            bool(card and not card.forwards),
            inputs=self.texts or [LOADING_TEXT],
            param="input" if self.input else "prompt",
            dimensions=self.dimensions or None,
        )
        return replace(request, understood=frozenset(context.body))
