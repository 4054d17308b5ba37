"""The request that every protocol translates a body into, and how it is prepared for the queue.

Preparing resolves its parameters and tokenizes its prompts. It writes nothing, so a refusal needs no undoing.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from inference.interface.card import ModelCard
from inference.interface.errors import PromptError, PromptTooLongError
from inference.interface.features import unsupported_setting
from inference.interface.params import SamplingParams
from inference.text.prompts import PromptEncoder
from requests_app.admission import schemas
from requests_app.admission.catalog import ServedModel
from requests_app.admission.costs import PROMPT_TOKENS, STORED_BYTES, CallCosts
from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted, too_long
from requests_app.lifecycle.changes import PreparedRequest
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


def prepare(request: GenerationRequest, model: ServedModel, costs: CallCosts) -> PreparedRequest:
    context, encoder = request.context, model.encoder
    if context.label and len(context.label) > limits.NAME_LENGTH:  # a label in the body has been checked already
        raise too_long("X-Request-Id", context.label, limits.NAME_LENGTH)

    params = _resolve_params(request, encoder.card)
    for name in ("logit_bias", "stop_token_ids"):
        with prompt_errors(name):
            encoder.check_tokens(getattr(params, name))
    format_param = "text.format" if context.endpoint == Request.Endpoint.RESPONSES else "response_format"
    costs.add_choices(params, request.choice_count, "tools" if request.schema is None else format_param)
    prompts = []
    for tokens in _tokenize(request, params, encoder):
        costs.add(PROMPT_TOKENS, len(tokens), request.chat.param if request.chat else "prompt")
        prompts.append(tokens)
    if request.echo:
        echoes = []
        for sent, tokens in zip(request.prompts.values(), prompts, strict=True):
            echoes.append(sent if isinstance(sent, str) else encoder.decode(sent))
            costs.add_echo(params, echoes[-1], len(tokens))
        params = replace(params, echoes=echoes)
    elif request.chat and (params.schema is None or "thinking_before_schema" in encoder.card.features):
        params = replace(params, thinking=encoder.thinking_after(prompts[0]))
    costs.compiling.check(request.schema, format_param)
    costs.compiling.check(params.schema, "tools")

    prepared = PreparedRequest(
        public_id=context.public_id,
        endpoint=context.endpoint,
        transport=context.transport,
        background=context.background,
        label=context.label,
        end_user=context.end_user,
        model=model.name,
        revision_id=model.revision_id,
        priority=_priority(request),
        timeout=request.timeout,
        input=context.body,
        params=params,
        prompts=prompts,
        conversation=request.conversation,
        weights=model.weights,
        needs=model.needs(params, prompts),
    )
    costs.add(STORED_BYTES, sum(len(column or "") for column in prepared.stored_body), None)
    return prepared


@contextmanager
def prompt_errors(param: str) -> Iterator[None]:
    """Reports a PromptError as the caller's mistake in this field."""
    try:
        yield
    except PromptError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else "invalid_value"
        raise ApiError(code, f"`{param}`: {error}", param) from None


def _resolve_params(request: GenerationRequest, card: ModelCard) -> SamplingParams:
    """The caller's values override the model's defaults, which override the protocol's."""
    values: dict[str, Any] = {"max_tokens": request.default_max_tokens, "schema": request.schema}
    values |= card.defaults | request.sampling
    if request.chat:
        values |= {"is_reply": True} | _tool_params(request.chat, request.schema)
    values["top_k"] = min(values.get("top_k", 0), 2**31 - 1)
    if values.get("seed", -1) == -1:
        values["seed"] = secrets.randbits(63)
    params = SamplingParams(**values)

    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise invalid("min_tokens", f"is {params.min_tokens}, and the output may have only {params.max_tokens} tokens")
    needed = {name: name for name in ("min_tokens", "stop_token_ids", "return_token_ids") if getattr(params, name)}
    if request.echo and params.top_logprobs is not None:
        needed["prompt_logprobs"] = "echo"
    for feature, param in needed.items():
        if feature not in card.features:
            message = f"`{param}` is not supported here: this model's upstream has no {feature}."
            raise ApiError("unsupported_feature", message, param)
    if unsupported := unsupported_setting(params, card.features):
        raise ApiError("unsupported_feature", unsupported[1], unsupported[0])
    return params


def _tool_params(chat: Chat, answer_schema: schemas.Schema | None) -> dict[str, Any]:
    """When a call is required, or the answer has a schema, the output is constrained to one schema for both."""
    choice, allowed, is_parallel = chat.tool_choice, chat.tools, chat.parallel_tool_calls
    if choice not in ("auto", "none") and not chat.tools:
        raise invalid("tool_choice", "asks for a call, and there are no `tools`")
    if choice == "none" or not chat.tools:
        return {}
    if isinstance(choice, dict):
        allowed, is_parallel = [tool for tool in chat.tools if tool["function"]["name"] == choice["name"]], False
        if not allowed:
            raise invalid("tool_choice", f"names {quoted(choice['name'])}, which is not among the `tools`")
    params = {"tools": chat.tools, "parallel_tool_calls": is_parallel, "must_call": choice != "auto"}
    if choice == "auto" and answer_schema is None:
        return params
    calls = schemas.for_tool_calls(allowed, None if is_parallel else 1, answer_schema if choice == "auto" else None)
    return params | {"schema": schemas.checked(calls, "tools")}


def _tokenize(request: GenerationRequest, params: SamplingParams, encoder: PromptEncoder) -> Iterator[list[int]]:
    if chat := request.chat:
        with prompt_errors(chat.param):
            yield encoder.chat(chat.messages, chat.template_variables, params.tools)
    for param, prompt in request.prompts.items():
        with prompt_errors(param):
            yield encoder.text(prompt) if isinstance(prompt, str) else encoder.ids(prompt)


def _priority(request: GenerationRequest) -> int:
    caller = request.context.caller
    # With no key, only a login that could give a key the right has it. `can` is false for a browser token.
    lowest = caller.key.min_priority if caller.key else None if caller.can("change_apikey") else 0
    if request.priority is None:
        return max(0, lowest or 0)
    if lowest is not None and request.priority < lowest:
        rule = f"may be no lower than {lowest} for this caller, and is {request.priority}"
        raise invalid("priority", f"{rule}. An operator can allow it, by lowering a key's `min_priority`")
    return request.priority
