"""The requests that every protocol translates a body into."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from django.conf import settings

from inference.interface.card import GENERATE
from inference.text.templates import Ending
from requests_app.admission.tools import ToolChoice, ToolSet
from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.lifecycle.passages import NewPassage
from requests_app.models import Request

POLLING_SECONDS = 600  # for which a background request with `store: false` can be read after it has ended


def is_stored(body: Any) -> bool:
    """Whether a body's texts outlast its reply. A conversation's turns do, since they are its items."""
    declines = isinstance(body, dict) and body.get("store") is False and not body.get("conversation")
    return settings.REINS_ALWAYS_STORE or not declines


def end_user_in(body: Any) -> str | None:
    """OpenAI is replacing `user` with `safety_identifier`. The body may not have been validated."""
    fields = body if isinstance(body, dict) else {}
    user, identifier = (
        value if isinstance(value := fields.get(name), str) else "" for name in ("user", "safety_identifier")
    )
    return user or identifier[: limits.NAME_LENGTH] or None


@dataclass
class RequestContext:
    """What is recorded about a request whether it is admitted or refused."""

    caller: Caller
    transport: str = Request.Transport.HTTP
    background: bool = False
    label: str | None = None
    session: str | None = None
    named_end_user: str | None = None  # by REINS_END_USER_HEADER
    conversation: str | None = None  # its id
    continues: str | None = None  # the id of the previous response
    held: Container[str] = ()  # the ids of the responses with `store: false` that its websocket has created
    traceparent: str | None = None
    batch: int | None = None  # the primary key of the batch that it is a line of
    custom_id: str | None = None

    # `Protocol.identify` fills in the rest from a body that has not been validated yet.
    body: Any = None
    public_id: str = ""
    endpoint: str = ""
    model: str | None = None
    claimed_end_user: str | None = None

    def with_body(self, body: Any, public_id: str, endpoint: str) -> "RequestContext":
        fields = body if isinstance(body, dict) else {}
        names = {name: value for name in ("model", "request_id") if isinstance(value := fields.get(name), str)}
        is_sse = self.transport == Request.Transport.HTTP and not self.background and fields.get("stream") is True
        return replace(
            self,
            body=body,
            public_id=public_id,
            endpoint=endpoint,
            transport=Request.Transport.SSE if is_sse else self.transport,
            label=names.get("request_id") or self.label,
            model=names.get("model") or None,
            claimed_end_user=end_user_in(body),
        )

    @property
    def end_user(self) -> str | None:
        return self.fixed_end_user or self.claimed_end_user

    @property
    def fixed_end_user(self) -> str | None:
        """The end user whatever the body says, which a page's visitor or a front end's user may have written."""
        return self.caller.token.end_user if self.caller.token else self.named_end_user

    @property
    def blank_after(self) -> int | None:
        if is_stored(self.body):
            return None
        return POLLING_SECONDS if self.background and not self.batch else 0


@dataclass
class Chat:
    """A conversation in the form that chat templates expect, and the tools that the reply may call."""

    messages: list[dict[str, Any]]
    template_variables: dict[str, Any] = field(default_factory=dict)
    tools: ToolSet = field(default_factory=ToolSet)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    ending: Ending = "reply"
    param: str = "messages"  # the field that an error about the messages names


@dataclass
class GenerationRequest:
    """What a body asks for. It has either a chat or at least one prompt."""

    context: RequestContext
    sampling: dict[str, Any]  # the SamplingParams fields that the caller set
    chat: Chat | None = None
    prompts: dict[str, str | list[int]] = field(default_factory=dict)  # by the field that an error about each names
    suffix: str = ""  # The output fills in the middle, between each prompt and this.
    echo: bool = False
    prediction: str = ""  # text that the output is expected to repeat
    schema: dict[str, Any] | None = None  # the answer must match it. It has passed `schemas.checked`
    sent_format: dict[str, Any] | None = None  # the same as the caller wrote it, as a chat's `response_format`
    schema_param: str = "response_format"
    default_max_tokens: int | None = None  # applies when neither the caller nor the model sets a limit
    priority: int | None = None
    timeout: float | None = None
    conversation: list[dict[str, Any]] | None = None  # stored, so that a later request can continue it
    passage: NewPassage | None = None  # the start of that, if it has messages of earlier requests
    sources: tuple[int, ...] = ()  # the primary keys of the responses whose output items it refers to
    understood: frozenset[str] = frozenset()  # the body's other fields go to a chat upstream as they are
    sent_fields: dict[str, Any] = field(default_factory=dict)  # more for that upstream, as its chat route names them
    task = GENERATE

    @property
    def is_verbatim(self) -> bool:
        """Whether a reply's thinking and tool calls stay in its text, as scripts that were written for vLLM expect."""
        return self.context.transport == Request.Transport.LIBRARY

    @property
    def prompt_count(self) -> int:
        return len(self.prompts) or 1

    @property
    def choice_count(self) -> int:
        return self.prompt_count * self.sampling.get("n", 1)


@dataclass
class PoolingRequest:
    """Texts to embed, or documents to score against a query."""

    context: RequestContext
    task: str
    inputs: list[Any]  # all texts, or all lists of token ids
    param: str  # the field that has the inputs
    query: str = ""
    dimensions: int | None = None
    prompt_name: str | None = None  # one of the model's prompts
    input_type: str | None = None  # "query" or "document", which chooses a prompt if the model has one for that
    truncates: bool = False
    most_tokens: int | None = None  # to truncate to, if fewer than the model takes
    document_tokens: int | None = None  # to cut each document to
    priority: int | None = None
    timeout: float | None = None
    understood: frozenset[str] = frozenset()
    prompt_count = choice_count = 1  # one choice has all of the results


AnyRequest = GenerationRequest | PoolingRequest
