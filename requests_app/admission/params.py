"""Resolves a body's fields, the model's defaults and the API's into SamplingParams."""

import secrets
from dataclasses import fields
from typing import Any

from inference.interface.card import ModelCard
from inference.interface.params import SamplingParams
from requests_app.admission import tools
from requests_app.admission.bodies import INT32
from requests_app.core.errors import ApiError, invalid
from requests_app.models import Request

COMPLETION_TOKENS = 16  # OpenAI's default `max_tokens` for /v1/completions

_AS_SENT = {field.name for field in fields(SamplingParams)} - {"tools", "top_logprobs"}


def resolve(asked: dict[str, Any], endpoint: str, card: ModelCard) -> SamplingParams:
    """The caller's values, over the model's, over the API's."""
    completes = endpoint == Request.Endpoint.COMPLETIONS
    values: dict[str, Any] = {"max_tokens": COMPLETION_TOKENS if completes else None, "is_reply": not completes}
    values |= card.defaults
    values |= {name: asked[name] for name in _AS_SENT if name in asked} | tools.resolve(asked)
    values["max_tokens"] = asked.get("max_completion_tokens", values["max_tokens"])
    values["top_k"] = min(values.get("top_k", 0), INT32)
    values["top_logprobs"] = asked.get("logprobs") if completes else _top_logprobs(asked)
    if values.get("seed", -1) == -1:
        values["seed"] = secrets.randbits(63)
    params = SamplingParams(**values)

    if params.max_tokens == 0 and not asked.get("echo"):
        name = "max_completion_tokens" if "max_completion_tokens" in asked else "max_tokens"
        raise invalid(name, "may be 0 only with `echo`")
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise invalid("min_tokens", f"is {params.min_tokens}, and the output may have only {params.max_tokens} tokens")
    needs = {name: name for name in ("min_tokens", "stop_token_ids", "return_token_ids") if asked.get(name)}
    needs |= {"prompt_logprobs": "echo"} if asked.get("echo") and params.top_logprobs is not None else {}
    for feature, param in needs.items():
        if feature not in card.features:
            message = f"`{param}` is not supported here: this model's upstream has no {feature}."
            raise ApiError("unsupported_feature", message, param)
    return params


def _top_logprobs(asked: dict[str, Any]) -> int | None:
    if asked.get("top_logprobs") and not asked.get("logprobs"):
        raise invalid("top_logprobs", "needs `logprobs: true`")
    return asked.get("top_logprobs", 0) if asked.get("logprobs") else None
