"""Checks, renders and tokenizes bodies. Nothing here writes, so a bad item leaves nothing to clean up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from inference.interface.errors import PromptError, PromptTooLongError
from inference.interface.params import SamplingParams
from inference.text.prompts import PromptEncoder
from requests_app.admission import catalog, params, response_input
from requests_app.admission.bodies import ChatBody, CompletionBody, GenerationBody, ResponseBody
from requests_app.admission.context import RequestContext
from requests_app.admission.unsupported import refuse_unsupported
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, too_long
from requests_app.lifecycle.changes import PreparedRequest
from requests_app.models import Request

BODIES: dict[str, type[GenerationBody]] = {"chat": ChatBody, "completions": CompletionBody, "responses": ResponseBody}


def draft(
    body: Any, door: RequestContext, resolve: Callable[[str | None], catalog.ServedModel] = catalog.resolve
) -> PreparedRequest:
    if not isinstance(body, dict):
        raise ApiError("invalid_value", "The body must be a JSON object.")
    if door.endpoint is None and body.get("messages") is not None and body.get("prompt") is not None:
        raise invalid("prompt", "cannot be sent with `messages`")
    if door.endpoint is None and body.get("messages") is None and body.get("prompt") is None:
        raise ApiError("missing_field", "`messages` or `prompt` is required.", "messages")
    endpoint = door.endpoint_for(body)
    asked = BODIES[endpoint].read(body)
    refuse_unsupported(body, BODIES[endpoint])
    if responds := endpoint == Request.Endpoint.RESPONSES:
        if body.get("prompt") is not None:
            raise ApiError("unsupported_feature", "Stored prompts are not supported. Send `input`.", "prompt")
        asked = response_input.as_chat(asked, door.caller)
    label = asked.get("request_id") or door.label or None
    if label and len(label) > limits.NAME_LENGTH:
        raise too_long("X-Request-Id", label, limits.NAME_LENGTH)

    model = resolve(asked.get("model") or None)
    chosen = params.resolve(asked, endpoint, model.encoder.card)
    for name in ("logit_bias", "stop_token_ids"):
        with about(name):
            model.encoder.check_tokens(asked.get(name, ()))
    count = len(asked.get("prompt", ())) or 1
    _bound(count, count * chosen.n, "prompt" if count > 1 else "n")
    prompts = list(_prompts(asked, "input" if responds else "messages", chosen, model.encoder))
    return PreparedRequest(
        public_id=door.new_id(body),
        endpoint=endpoint,
        transport=door.transport_for(body),
        background=door.background,
        label=label,
        end_user=door.end_user(asked.get("user")),
        model=model.name,
        revision_id=model.revision_id,
        priority=_priority(asked, door),
        timeout=asked.get("timeout"),
        input=body,
        params=_fitted(chosen, asked, prompts[0], model.encoder),
        prompts=prompts,
        conversation=asked.get("conversation"),
    )


def draft_one(body: Any, door: RequestContext) -> list[PreparedRequest]:
    return [draft(body, door)]


def draft_one_or_list(bodies: Any, door: RequestContext) -> list[PreparedRequest]:
    if not isinstance(bodies, list):
        return draft_one(bodies, door)
    if not bodies:
        raise ApiError("invalid_value", "The list of bodies is empty.")
    _bound(len(bodies), len(bodies))
    resolve = cache(catalog.resolve)
    drafts: list[PreparedRequest] = []
    prompts = choices = 0
    for index, body in enumerate(bodies):
        try:
            drafts.append(draft(body, door, resolve))
        except ApiError as error:
            raise error.within(index) from None
        _bound(prompts := prompts + len(drafts[-1].prompts), choices := choices + drafts[-1].choice_count)
    return drafts


def _priority(asked: dict[str, Any], door: RequestContext) -> int:
    lowest = door.caller.key.min_priority if door.caller.key else None
    if lowest is None:
        return asked.get("priority", 0)
    if asked.get("priority", lowest) < lowest:
        raise invalid("priority", f"may be no lower than {lowest} with this key, and is {asked['priority']}")
    return asked.get("priority", max(0, lowest))


def _prompts(asked: dict[str, Any], param: str, chosen: SamplingParams, encoder: PromptEncoder) -> Iterator[list[int]]:
    if chosen.is_reply:
        with about(param):
            yield encoder.chat(asked["messages"], asked.get("chat_template_kwargs", {}), chosen.tools)
    for param, prompt in asked.get("prompt", {}).items():
        with about(param):
            yield encoder.text(prompt) if isinstance(prompt, str) else encoder.ids(prompt)


def _fitted(chosen: SamplingParams, asked: dict[str, Any], first: list[int], encoder: PromptEncoder) -> SamplingParams:
    """With what depends on the prompts."""
    if asked.get("echo"):
        return replace(
            chosen, echoes=[p if isinstance(p, str) else encoder.decode(p) for p in asked["prompt"].values()]
        )
    if chosen.is_reply and (chosen.schema is None or "thinking_before_schema" in encoder.card.features):
        return replace(chosen, thinking=encoder.thinking_after(first))
    return chosen


def _bound(prompts: int, choices: int, param: str | None = None) -> None:
    if prompts > limits.PROMPTS_PER_CALL:
        message = f"One call may hold at most {limits.PROMPTS_PER_CALL} prompts. Split it."
        raise ApiError("invalid_value", message, param)
    if choices > limits.CHOICES_PER_CALL:
        message = f"One call may ask for at most {limits.CHOICES_PER_CALL} outputs (prompts times `n`). Split it."
        raise ApiError("invalid_value", message, param)


@contextmanager
def about(param: str) -> Iterator[None]:
    try:
        yield
    except PromptError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else "invalid_value"
        raise ApiError(code, f"`{param}`: {error}", param) from None
