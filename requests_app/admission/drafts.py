"""Checks, renders and tokenizes bodies. Nothing here writes, so a bad item leaves nothing to clean up."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from typing import Any

from inference.errors import PromptError, PromptTooLongError
from inference.params import SamplingParams
from inference.text.prompts import PromptEncoder
from requests_app import catalog, limits
from requests_app.admission.bodies import INT32, ChatBody, CompletionBody
from requests_app.admission.door import Door
from requests_app.admission.unsupported import refuse_unsupported
from requests_app.changes import Draft
from requests_app.errors import ApiError, invalid, too_long
from requests_app.models import Request

COMPLETION_TOKENS = 16  # OpenAI's default `max_tokens` for /v1/completions


def draft(body: Any, door: Door, resolve: Callable[[str | None], catalog.ServedModel] = catalog.resolve) -> Draft:
    if not isinstance(body, dict):
        raise ApiError("invalid_value", "The body must be a JSON object.")
    if door.endpoint is None and body.get("messages") is not None and body.get("prompt") is not None:
        raise invalid("prompt", "cannot be sent with `messages`")
    if door.endpoint is None and body.get("messages") is None and body.get("prompt") is None:
        raise ApiError("missing_field", "`messages` or `prompt` is required.", "messages")
    endpoint = door.endpoint_for(body)
    asked = (ChatBody if endpoint == Request.Endpoint.CHAT else CompletionBody).read(body)
    refuse_unsupported(body)
    label = asked.get("request_id") or door.label or None
    if label and len(label) > limits.NAME_LENGTH:
        raise too_long("X-Request-Id", label, limits.NAME_LENGTH)

    model = resolve(asked.get("model") or None)
    params = _params(asked, endpoint, model.encoder)
    prompts = len(asked.get("prompt", ())) or 1
    _bound(prompts, prompts * params.n, "prompt" if prompts > 1 else "n")
    return Draft(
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
        params=params,
        prompts=list(_prompts(asked, model.encoder)),
    )


def draft_one(body: Any, door: Door) -> list[Draft]:
    return [draft(body, door)]


def draft_one_or_list(bodies: Any, door: Door) -> list[Draft]:
    if not isinstance(bodies, list):
        return draft_one(bodies, door)
    if not bodies:
        raise ApiError("invalid_value", "The list of bodies is empty.")
    _bound(len(bodies), len(bodies))
    resolve = cache(catalog.resolve)
    drafts: list[Draft] = []
    prompts = choices = 0
    for index, body in enumerate(bodies):
        try:
            drafts.append(draft(body, door, resolve))
        except ApiError as error:
            raise error.within(index) from None
        _bound(prompts := prompts + len(drafts[-1].prompts), choices := choices + drafts[-1].choice_count)
    return drafts


def _priority(asked: dict[str, Any], door: Door) -> int:
    lowest = door.caller.key.min_priority if door.caller.key else None
    if lowest is None:
        return asked.get("priority", 0)
    if asked.get("priority", lowest) < lowest:
        raise invalid("priority", f"may be no lower than {lowest} with this key, and is {asked['priority']}")
    return asked.get("priority", max(0, lowest))


def _params(asked: dict[str, Any], endpoint: str, encoder: PromptEncoder) -> SamplingParams:
    """The caller's values, over the model's, over the API's."""
    values: dict[str, Any] = {"max_tokens": COMPLETION_TOKENS if endpoint == Request.Endpoint.COMPLETIONS else None}
    values |= encoder.card.defaults
    values |= {field.name: asked[field.name] for field in fields(SamplingParams) if field.name in asked}
    values["max_tokens"] = asked.get("max_completion_tokens", values["max_tokens"])
    values["top_k"] = min(values.get("top_k", 0), INT32)
    if values.get("seed", -1) == -1:
        values["seed"] = secrets.randbits(63)
    with _about("logit_bias"):
        for token in values.get("logit_bias", ()):
            encoder.check_token(token)
    return SamplingParams(**values)


def _prompts(asked: dict[str, Any], encoder: PromptEncoder) -> Iterator[list[int]]:
    if "messages" in asked:
        with _about("messages"):
            yield encoder.chat(asked["messages"], asked.get("chat_template_kwargs", {}))
    for param, prompt in asked.get("prompt", {}).items():
        with _about(param):
            yield encoder.text(prompt) if isinstance(prompt, str) else encoder.ids(prompt)


def _bound(prompts: int, choices: int, param: str | None = None) -> None:
    if prompts > limits.PROMPTS_PER_CALL:
        message = f"One call may hold at most {limits.PROMPTS_PER_CALL} prompts. Split it."
        raise ApiError("invalid_value", message, param)
    if choices > limits.CHOICES_PER_CALL:
        message = f"One call may ask for at most {limits.CHOICES_PER_CALL} outputs (prompts times `n`). Split it."
        raise ApiError("invalid_value", message, param)


@contextmanager
def _about(param: str) -> Iterator[None]:
    try:
        yield
    except PromptError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else "invalid_value"
        raise ApiError(code, f"`{param}`: {error}", param) from None
