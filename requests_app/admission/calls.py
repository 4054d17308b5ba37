"""A call that asks for generation, from its body to its rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from requests_app.admission import idempotency, refusals
from requests_app.admission.context import RequestContext
from requests_app.admission.idempotency import Retry
from requests_app.core import limits
from requests_app.core.errors import ApiError, too_long
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import Lease, PreparedRequest
from requests_app.models import Request


@dataclass(frozen=True)
class Call:
    door: RequestContext
    body: Any
    drafts: list[PreparedRequest]
    retry: Retry | None = None
    refusal: ApiError | None = None  # kept back: a retry can join a request whose model has since gone

    def enter(self, hold: Lease | None) -> list[Request]:
        """The write that admits it, or joins it to an earlier call."""
        if self.retry:
            return idempotency.admit_or_join(self.retry, self._good_drafts, self.door.caller, hold)
        return transitions.admit(self.drafts, self.door.caller, hold)

    def record_refusal(self, error: ApiError) -> None:
        refusals.record(self.door, self.body, error)

    def _good_drafts(self) -> list[PreparedRequest]:
        if self.refusal:
            raise self.refusal
        return self.drafts


def screen(
    door: RequestContext, read_body: Callable[[], Any], check: Callable[[Any, RequestContext], list[PreparedRequest]]
) -> Call:
    """Read and check a body. A refusal is recorded, then raised."""
    body = retry = None
    try:
        body = read_body()
        door = door.given(body)
        if key := door.idempotency_key:
            if len(key) > limits.NAME_LENGTH:
                raise too_long("Idempotency-Key", key, limits.NAME_LENGTH)
            retry = Retry.of(key, door.endpoint, body)
        return Call(door, body, check(body, door), retry)
    except ApiError as error:
        if retry:
            return Call(door, body, [], retry, error)
        refusals.record(door, body, error)
        raise
