"""The one way to admit a call, whichever route or socket it came by."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import cache, partial

from requests_app.admission import catalog, fallbacks, fetching, idempotency, refusals
from requests_app.admission.costs import CallCosts
from requests_app.admission.forwarding import prepare_forwarded
from requests_app.admission.pooling import prepare_pooling
from requests_app.admission.prepare import prepare_generation
from requests_app.admission.requests import AnyRequest, GenerationRequest, RequestContext
from requests_app.core import limits, threads
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer
from requests_app.lifecycle import spending, transitions
from requests_app.lifecycle.changes import Admission, Lease, PreparedRequest
from requests_app.lifecycle.housekeeping import LoadError
from requests_app.models import Request


@dataclass
class Call:
    """One HTTP call or websocket frame. Its requests are admitted together or not at all."""

    context: RequestContext
    requests: list[AnyRequest] = field(default_factory=list)
    retry: idempotency.Retry | None = None
    # An error waits here until `admit`, because a retry may join an earlier request even if its body is now refused.
    error: ApiError | None = None
    prepared: list[PreparedRequest] = field(init=False)  # `prepare_all` sets it
    wanted: dict[str, fetching.Wanted] = field(default_factory=dict)  # the URLs to fetch before it can be prepared
    _prompts: int = 0
    _choices: int = 0

    @property
    def is_list(self) -> bool:
        return isinstance(self.context.body, list)

    def add(self, request: AnyRequest) -> None:
        self._prompts += request.prompt_count
        self._choices += request.choice_count
        param = None if self.is_list else "prompt" if request.prompt_count > 1 else "n"
        check_size(self._prompts, self._choices, param)
        self.requests.append(request)


def check_size(prompts: int, choices: int, param: str | None = None) -> None:
    if prompts > limits.PROMPTS_PER_CALL:
        message = f"One call may hold at most {limits.PROMPTS_PER_CALL} prompts. Split it."
        raise ApiError("invalid_value", message, param)
    if choices > limits.CHOICES_PER_CALL:
        message = f"One call may ask for at most {limits.CHOICES_PER_CALL} outputs (prompts times `n`). Split it."
        raise ApiError("invalid_value", message, param)


async def admit(call: Call, lease: Lease | None = None) -> list[Request]:
    """Queue a prepared call's requests, or join the earlier ones that it repeats. A refusal is recorded, then raised.

    If the task is cancelled, it ends only once its write has been withdrawn or committed. The caller can then abort
    what the lease covers, and miss nothing.
    """
    try:
        if call.wanted:
            await fetch_and_prepare(call)
        if call.error and not call.retry:  # a retry may still join an earlier request
            raise call.error
        if not call.retry:
            admission = Admission(call.prepared, call.context.caller, lease)
            return await writer.write_together(transitions.admit_all, admission, admission.size)
        write = writer.submit(_admit_or_join, call, call.retry, lease)
        try:
            return await asyncio.wrap_future(write)
        except asyncio.CancelledError:
            if not write.cancel():
                await asyncio.gather(asyncio.wrap_future(write), return_exceptions=True)
            raise
    except ApiError as error:
        await refusals.record(call.context, error)
        raise


async def fetch_and_prepare(call: Call) -> None:
    """It goes round again only if a model of the call has meanwhile become a chat upstream."""
    fetched: dict[str, str] = {}
    while wanted := call.wanted:
        call.wanted = {}
        try:
            if not fetched:
                await _require_admissible(call, wanted)
            fetched |= await fetching.fetch(wanted)
        except ApiError as error:
            call.error = error.detached()
        else:
            await threads.admission.run(prepare_all, call, fetched)


async def _require_admissible(call: Call, wanted: dict[str, fetching.Wanted]) -> None:
    """Nothing is fetched for a caller who is paused, or past a quota or a budget. It tries with empty files."""
    trial = await threads.admission.run(prepare_all, replace(call, wanted={}), dict.fromkeys(wanted, fetching.EMPTY))
    if trial.error:
        raise trial.error
    admission = Admission(trial.prepared, call.context.caller, None)
    [outcome] = await asyncio.wrap_future(writer.submit(partial(transitions.admit_all, [admission], dry_run=True)))
    if isinstance(outcome, ApiError):
        raise outcome


def prepare_all(call: Call, fetched: fetching.Fetched | None = None) -> Call:
    """Call it on the admission thread that has read the call. It leaves a refusal in the call's `error`."""
    prepared, resolve_model = [], cache(catalog.resolve) if call.is_list else catalog.resolve
    costs = CallCosts(call.context.caller.user.pk)
    for index, request in enumerate(call.requests):
        try:
            if route := catalog.fallbacks_of(request.context.model, request.task):
                prepare_for = partial(_prepare, request, costs=costs, fetched=fetched)
                prepared.append(fallbacks.prepare_for_first(request, *route, prepare_for))
            else:
                prepared.append(_prepare(request, resolve_model(request.context.model, request.task), costs, fetched))
        except fetching.Unfetched as error:
            place = f"[{index}]." * call.is_list
            for url, each in error.wanted.items():
                call.wanted.setdefault(url, each._replace(param=place + each.param))
        except ApiError as error:
            seen = error.as_seen_by(call.context.caller) if isinstance(error, LoadError) else error
            call.error = seen.within(index) if call.is_list else seen.detached()
            break
    if call.error:
        call.wanted = {}
    call.prepared = prepared
    return call


def _prepare(
    request: AnyRequest, model: catalog.ServedModel, costs: CallCosts, fetched: fetching.Fetched | None
) -> PreparedRequest:
    catalog.require_allowed(request.context.caller, model.name)
    if request.context.batch:  # A line is refused by itself. For a call, the check in its commit is enough.
        spending.require_price(request.context.caller, model.name)
    return prepare(request, model, costs, fetched)


def prepare(
    request: AnyRequest, model: catalog.ServedModel, costs: CallCosts, fetched: fetching.Fetched | None = None
) -> PreparedRequest:
    model.require_task(request.task)
    if model.card.forwards:
        return prepare_forwarded(request, model, costs, fetched or {})
    if isinstance(request, GenerationRequest):
        return prepare_generation(request, model, costs, fetched or {})
    return prepare_pooling(request, model, costs)


def _admit_or_join(call: Call, retry: idempotency.Retry, lease: Lease | None) -> list[Request]:
    def unless_refused() -> list[PreparedRequest]:
        if call.error:
            raise call.error
        return call.prepared

    return idempotency.admit_or_join(retry, unless_refused, call.context.caller, lease)
