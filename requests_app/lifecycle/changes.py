"""The plain data that goes into the lifecycle's transitions, and comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from inference.interface.card import Limits
from inference.interface.output import EngineOutput
from inference.interface.params import SamplingParams
from requests_app.auth.callers import Actor, Caller
from requests_app.core import json_text
from requests_app.core.errors import ApiError
from requests_app.lifecycle.images import UsedImage
from requests_app.lifecycle.outputs import StoredChoice
from requests_app.lifecycle.passages import NewPassage
from requests_app.models import Process, Request

ANY_ENGINE = Limits(context=1, features=0)
CHOICE_SIZE, PIECE_SIZE = 1000, 20


class Resumed(NamedTuple):
    """The output of an aborted request, with a copy of which a new one starts."""

    request: int
    pieces: int
    tokens: int  # They were counted as output once, so the new request counts them as part of its prompt.


@dataclass
class PreparedRequest:
    """A body that has passed every check, and is ready to be admitted."""

    public_id: str
    endpoint: str
    transport: str
    background: bool
    label: str | None
    end_user: str | None
    model: str
    revision_id: int
    priority: int
    timeout: float | None
    input: dict[str, Any]
    params: SamplingParams
    prompts: list[list[int]]
    conversation: list[dict[str, Any]] | None = None
    passage: NewPassage | None = None
    weights: str | None = None
    needs: Limits = ANY_ENGINE  # what an engine must offer to claim it
    by_front_end: bool = False
    session: str | None = None
    conversation_id: str | None = None
    continues: str | None = None
    sources: tuple[int, ...] = ()  # the responses whose output items it refers to
    traceparent: str | None = None
    batch: int | None = None
    custom_id: str | None = None
    blank_after: int | None = None
    omitted_tools: tuple[str, ...] = ()
    fallbacks: list[str] | None = None
    estimated_tokens: int | None = None  # of a prompt that is forwarded as text
    resumed: Resumed | None = None
    adapter: int | None = None
    base: str | None = None  # the model whose engines run that adapter
    images: Sequence[UsedImage] = ()

    @property
    def size(self) -> int:
        """About how long it takes to store, counted in bytes of a body."""
        copied = PIECE_SIZE * self.resumed.pieces if self.resumed else 0
        choices, images = self.params.n * len(self.prompts), sum(len(each.file.data or b"") for each in self.images)
        return sum(len(column or "") for column in self.stored_body) + CHOICE_SIZE * choices + copied + images

    @property
    def model_columns(self) -> dict[str, Any]:
        """The columns of its row that depend on the weights that it was prepared for."""
        most = self.params.max_tokens
        return {
            "revision_id": self.revision_id,
            "adapter_id": self.adapter,
            "weights": self.weights,
            "context_needed": self.needs.context,
            "features_needed": self.needs.features,
            "prompt_tokens": self.estimated_tokens or sum(map(len, self.prompts)),
            "counts_estimated": self.estimated_tokens is not None,
            "output_limit": most and min(most, 2**31) * self.params.choice_count(len(self.prompts)),
        }

    @cached_property
    def stored_body(self) -> list[str | None]:
        """The columns of its Body, as JSON. Admission reads this before it writes, to keep the transaction short."""
        params = self.params.to_json() | {"forwarded": None}
        columns = self.input, params, self.params.forwarded or self.prompts, self.conversation
        return [None if value is None else json_text.dumps(value) for value in columns]


@dataclass(frozen=True)
class Refusal:
    """What is recorded of a body that was refused."""

    error: ApiError
    sent: Any
    columns: dict[str, Any]


@dataclass(frozen=True)
class Lease:
    """Ties a request to the call of a waiting client, whose disconnect then aborts it."""

    web: Process
    token: str


class Admission(NamedTuple):
    """The requests of one call, which are admitted together or not at all."""

    prepared: Sequence[PreparedRequest]
    caller: Caller
    lease: Lease | None

    @property
    def is_batch(self) -> bool:
        return not self.prepared or self.prepared[0].batch is not None

    @property
    def size(self) -> int:
        return sum(each.size for each in self.prepared)


class Claim:
    """One attempt at a request."""

    def __init__(self, request: Request, choices: list[StoredChoice], body: Sequence[str] | None = None) -> None:
        self.request = request  # as it was when it was claimed, but for its `attempts` and `weights`
        self.choices = choices  # those that were still open
        self.body = body  # its stored parameters and prompts, unless they are large
        self.key = f"{request.public_id}/{request.attempts}"  # the attempt's name in the engine
        self.choice_pks = {choice.number: choice.pk for choice in choices}

    @property
    def tokens(self) -> int:
        return self.request.prompt_tokens + self.request.completion_tokens


class Claimed(NamedTuple):
    claims: list[Claim]
    has_more: bool  # whether requests that the engine could serve may still be queued


@dataclass(slots=True, eq=False)
class Progress:
    """New output of one attempt. The counts are the request's totals, with that output included."""

    claim: Claim
    outputs: list[EngineOutput]  # at most one for each choice
    pieces: int
    completion_tokens: int
    cached_tokens: int
    complete: bool
    clears_failures: bool = False  # it shows that the request is not what brought its last engine down
    is_estimate: bool = False
    reasoning_tokens: int = 0
    drafts: tuple[int, int] = (0, 0)  # accepted, and rejected
    prompt_tokens: int | None = None  # an upstream's count, which replaces the estimate
    hidden_cached_tokens: int = 0
    new_tokens: int = 0  # how much `completion_tokens` has grown
    is_large: bool = False  # it is left out of the notice, and subscribers read it from the database
    serialized: dict[int, str] = field(default_factory=dict)  # any chunks that are JSON already, by their choice


@dataclass(frozen=True)
class AbortCause:
    """Why requests are aborted. With no actor, Reins itself does it."""

    reason: str
    actor: Actor | None = None
    audit_id: str | None = None


class EndedRequest(NamedTuple):
    """A request that an abort ended."""

    public_id: str
    completion_tokens: int
    choices: dict[int, int]  # the final token count of each choice that was still open, by index
