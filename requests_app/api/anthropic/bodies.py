"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator

from requests_app.admission import schemas
from requests_app.admission.requests import Chat, GenerationRequest, RequestContext
from requests_app.admission.unknown_fields import unknown
from requests_app.admission.warm_ups import as_warm_up
from requests_app.api.anthropic.conversation import read_messages, read_system
from requests_app.api.anthropic.tools import read_choice, read_tools
from requests_app.api.openai.bodies import (
    HARMLESS,
    HARMLESS_TO_GENERATE,
    GenerationBody,
    OpenAIBody,
    StopList,
    TemplateVariables,
    template_variables,
)
from requests_app.api.openai.formats import in_chat_form
from requests_app.api.validation import INT32, Body, ShortText
from requests_app.core.errors import invalid, quoted

THINKING = {"enabled": True, "adaptive": True, "between_tools": True, "disabled": False}
_UNSUPPORTED: dict[str, list[Any]] = {"container": [], "mcp_servers": [[]]}


def _some_messages(sent: Any) -> list[Any]:
    if not isinstance(sent, list) or not sent:
        raise ValueError(f"must be a list of at least one message, not {quoted(sent)}")
    return sent


def _as_sent(sent: Any) -> Any:
    return sent


class CountTokensBody(OpenAIBody):
    """The fields that make the prompt."""

    harmless = HARMLESS | _UNSUPPORTED

    model: ShortText = ""
    messages: Annotated[Any, PlainValidator(_some_messages, Annotated[list[dict[str, Any]], Field(min_length=1)])]
    system: Annotated[Any, PlainValidator(_as_sent, str | list[dict[str, Any]])] = ""
    tools: Annotated[Any, PlainValidator(_as_sent, list[dict[str, Any]])] = []
    tool_choice: dict[str, Any] = {"type": "auto"}
    thinking: dict[str, Any] = {"type": "disabled"}
    output_config: dict[str, Any] = {}
    output_format: dict[str, Any] | None = None  # the earlier name of `output_config.format`
    chat_template_kwargs: TemplateVariables = {}

    def chat(self) -> Chat:
        if not isinstance(kind := self.thinking.get("type"), str) or kind not in THINKING:
            raise invalid("thinking.type", f"must be one of {', '.join(THINKING)}, not {quoted(kind)}")
        if not isinstance(effort := self.output_config.get("effort"), str | None):
            raise invalid("output_config.effort", "must be a string")
        switches = dict.fromkeys(["enable_thinking", "thinking"], THINKING[kind])
        variables = template_variables(effort if THINKING[kind] else "none", switches | self.chat_template_kwargs)
        tools = read_tools(self.tools)
        messages = read_system(self.system) + read_messages(self.messages, tools)
        if not messages:
            raise invalid("messages", "has no content")
        ending: Any = "continue" if messages[-1]["role"] == "assistant" else "reply"
        return Chat(messages, variables, tools, read_choice(self.tool_choice), ending=ending)

    @property
    def _format(self) -> Any:
        return self.output_config.get("format") or self.output_format

    def answer_schema(self) -> schemas.Schema | None:
        if (sent := self._format) is None:
            return None
        if not isinstance(sent, dict) or sent.get("type") != "json_schema":
            raise invalid("output_config.format", "must have the `type` json_schema")
        return schemas.read(sent.get("schema"), "output_config.format")


class MessageOptions(Body):
    """The fields that shape a reply. They can be read alone, as a retry gets its reply even if the rest is refused."""

    stream: bool = False


class MessageBody(MessageOptions, CountTokensBody, GenerationBody):
    harmless = CountTokensBody.harmless | HARMLESS_TO_GENERATE

    max_tokens: Annotated[int, Field(ge=0), AfterValidator(lambda limit: min(limit, INT32))]
    stop_sequences: StopList = []
    metadata: dict[str, Any] = {}

    def translate(self, context: RequestContext) -> GenerationRequest:
        tier = context.body.get("service_tier")
        request = self.request(
            context,
            "max_tokens" if self.max_tokens else "",
            None,
            chat=self.chat(),
            schema=self.answer_schema(),
            sent_format=self._format and in_chat_form({"type": "json_schema", "schema": self._format["schema"]}),
            schema_param="output_config.format",
            sent_fields={
                "output_config": unknown(self.output_config, frozenset({"effort", "format"})),
                "metadata": unknown(self.metadata, frozenset({"user_id"})),
                "service_tier": "default" if tier == "standard_only" else tier,
            },
        )
        if self.stop_sequences:
            request.sampling["stop"] = self.stop_sequences
        return request if self.max_tokens else as_warm_up(request)
