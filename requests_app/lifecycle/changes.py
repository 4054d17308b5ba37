"""The plain data that goes into the lifecycle's transitions, and comes out."""

from dataclasses import dataclass, field
from typing import Any

from inference.interface.output import Marks
from inference.interface.params import SamplingParams
from requests_app.auth.callers import Actor
from requests_app.models import Process, Request


@dataclass(frozen=True)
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

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.params.n


@dataclass(frozen=True)
class Lease:
    """A waiting client's hold on a request."""

    web: Process
    token: str


@dataclass(frozen=True)
class OpenChoice:
    pk: int
    index: int
    generated: list[int | str]  # its pieces, to replay
    surplus: int = 0  # its tokens, less its pieces


@dataclass(frozen=True)
class Claim:
    """One attempt at a request: all that an engine needs to start it, or to go on with it."""

    request: Request
    params: SamplingParams
    prompts: list[list[int]]
    choices: list[OpenChoice]


@dataclass
class Run:
    """New pieces of one choice. `inference.output.Output` says what the fields are."""

    choice: OpenChoice
    first: int
    ids: list[int | str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    held: str = ""
    finish_reason: str | None = None
    marks: list[Marks | None] = field(default_factory=list)
    held_part: str = "content"
    surplus: int = 0

    @property
    def end(self) -> int:
        return self.first + len(self.ids)


@dataclass(frozen=True, eq=False)
class Progress:
    """New pieces of one attempt. The counts are the request's totals with them."""

    request: Request  # as it was claimed
    runs: list[Run]
    pieces: int
    cached_tokens: int
    complete: bool
    clears_failures: bool = False  # it shows that the request is not what brought its last engine down
    surplus: int = 0
    is_estimate: bool = False
    new_tokens: int = 0

    @property
    def completion_tokens(self) -> int:
        return self.pieces + self.surplus


@dataclass(frozen=True)
class AbortCause:
    """Why requests are aborted. With no actor, Reins itself does it."""

    reason: str
    actor: Actor | None = None
    audit_id: str | None = None


@dataclass(frozen=True)
class EndedRequest:
    """A request that an abort ended."""

    public_id: str
    completion_tokens: int
    choices: dict[int, int]  # the final token count of each choice that was still open, by index
