"""Chooses the model that answers in the place of one that cannot.

A request's `fallbacks` end with the model that it asked for, so that it goes back there if none of the others answers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from requests_app.admission import catalog
from requests_app.admission.fetching import Unfetched
from requests_app.admission.requests import AnyRequest, PoolingRequest
from requests_app.core.errors import ApiError
from requests_app.lifecycle import spending
from requests_app.lifecycle.changes import PreparedRequest

Prepare = Callable[[catalog.ServedModel], PreparedRequest]

_CANNOT_ANSWER = ("model_unavailable", "context_length_exceeded")  # Any other refusal is the caller's to mend.


def prepare_for_first(request: AnyRequest, model: str, fallbacks: Sequence[str], prepare: Prepare) -> PreparedRequest:
    """Prepares a new request for its own model or, if that is known not to answer, for a fallback."""
    caller = request.context.caller
    catalog.require_allowed(caller, model)
    fallbacks = [] if has_token_ids(request) else [name for name in fallbacks if catalog.is_allowed(caller, name)]
    fallbacks = [*fallbacks, model] if fallbacks else []
    if not catalog.can_answer(model) and (prepared := prepare_for_next(request, model, fallbacks, prepare)):
        return prepared
    try:
        return _with_fallbacks(prepare(catalog.resolve(model, request.task)), fallbacks)
    except ApiError as error:
        if error.code in _CANNOT_ANSWER and (prepared := prepare_for_next(request, model, fallbacks, prepare)):
            return prepared
        raise


def prepare_for_next(
    request: AnyRequest, current: str, fallbacks: Sequence[str], prepare: Prepare
) -> PreparedRequest | None:
    """Prepares it for the first of these models, other than its current one, that it may use and that can take it."""
    caller = request.context.caller
    for place, name in enumerate(fallbacks):
        if name != current and catalog.can_answer(name) and catalog.is_allowed(caller, name):
            try:
                spending.require_price(caller, name)
                return _with_fallbacks(prepare(catalog.resolve(name, request.task)), fallbacks[place + 1 :])
            except Unfetched:
                raise
            except ApiError:
                continue
    return None


def has_token_ids(request: AnyRequest) -> bool:
    """Such a request would mean something else to a model with another tokenizer."""
    if isinstance(request, PoolingRequest):
        return not isinstance(request.inputs[0], str)
    in_prompts = any(not isinstance(prompt, str) for prompt in request.prompts.values())
    return in_prompts or any(map(request.sampling.get, ("logit_bias", "stop_token_ids", "allowed_token_ids")))


def _with_fallbacks(prepared: PreparedRequest, fallbacks: Sequence[str]) -> PreparedRequest:
    changed = replace(prepared, fallbacks=list(fallbacks) or None)
    vars(changed)["stored_body"] = prepared.stored_body  # which is not serialized again
    return changed
