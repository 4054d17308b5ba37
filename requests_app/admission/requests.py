"""The plain data that every protocol translates a body into."""

from dataclasses import dataclass, field
from typing import Any

from requests_app.auth.callers import Caller
from requests_app.models import Request


@dataclass(frozen=True)
class RequestContext:
    """What is recorded about a request whether it is admitted or refused."""

    caller: Caller
    transport: str = Request.Transport.HTTP
    background: bool = False
    label: str | None = None

    # `Protocol.identify` fills in the rest from a body that has not been validated yet.
    body: Any = None
    public_id: str = ""
    endpoint: str = ""
    model: str | None = None
    claimed_end_user: str | None = None

    @property
    def end_user(self) -> str | None:
        """A browser token always acts for its own end user, whatever the body says."""
        return self.caller.token.end_user if self.caller.token else self.claimed_end_user


@dataclass(frozen=True)
class Chat:
    """A conversation in the form that chat templates expect, and the tools that the reply may call."""

    messages: list[dict[str, Any]]
    template_variables: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, str] = "auto"  # "auto", "none", "required" or {"name": …}
    parallel_tool_calls: bool = True
    param: str = "messages"  # the field that an error about the messages names


@dataclass(frozen=True)
class GenerationRequest:
    """What a body asks for. It has either a chat or at least one prompt."""

    context: RequestContext
    sampling: dict[str, Any]  # the SamplingParams fields that the caller set
    chat: Chat | None = None
    prompts: dict[str, str | list[int]] = field(default_factory=dict)  # by the field that an error about each names
    echo: bool = False
    schema: dict[str, Any] | None = None  # the answer must match it. It has passed `schemas.checked`
    default_max_tokens: int | None = None  # applies when neither the caller nor the model sets a limit
    priority: int | None = None
    timeout: float | None = None
    conversation: list[dict[str, Any]] | None = None  # stored, so that a later request can continue it

    @property
    def prompt_count(self) -> int:
        return len(self.prompts) or 1

    @property
    def choice_count(self) -> int:
        return self.prompt_count * self.sampling.get("n", 1)
