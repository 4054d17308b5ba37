"""Requests that only read their prompt into the prefix cache."""

from dataclasses import replace

from requests_app.admission import catalog
from requests_app.admission.requests import GenerationRequest


def as_warm_up(request: GenerationRequest) -> GenerationRequest:
    """A chat upstream must be asked for at least one token, which the protocol leaves out of its reply."""
    limit = 1 if catalog.resolve(request.context.model).card.forwards else 0
    sampling = {name: value for name, value in request.sampling.items() if name != "min_tokens"}
    return replace(request, sampling=sampling | {"max_tokens": limit, "top_logprobs": None})
