"""What goes into an engine, and the methods through which an engine process drives one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tokenizers import Tokenizer

from inference.interface.card import ModelCard
from inference.interface.fairness import Capacity
from inference.interface.images import PromptImage
from inference.interface.output import EngineFailure, StepResult
from inference.interface.params import SamplingParams


@dataclass(frozen=True)
class OpenChoice:
    """A choice that is still to be generated, with what earlier attempts have stored of it."""

    index: int  # its prompt's index times `n`, plus its position among that prompt's choices
    pieces: Sequence[int | str] = ()  # as `EngineOutput.tokens` gave them
    token_count: int = 0


@dataclass(frozen=True)
class EngineRequest:
    key: str  # names the attempt in outputs, failures and `abort`, as "REQUEST/ATTEMPT"
    prompts: list[list[int]]
    params: SamplingParams
    choices: Sequence[OpenChoice] = (OpenChoice(0),)
    priority: int = 0
    owner: int | None = None  # the user, for fair queueing
    cache_scope: str = ""  # only requests with the same scope share cached prefixes
    may_be_billed: bool = False  # an earlier attempt was lost or stopped, and an upstream may have billed for it
    media: Sequence[PromptImage] = ()  # in the order of their places. A request that has any has one prompt
    adapter: str | None = None  # the key under which the engine has been given a LoRA adapter


class EngineBackend(Protocol):
    """Generates for many requests at once, here or on another server. Only one thread may call it."""

    card: ModelCard  # its `features` declare what the backend can do, and admission refuses the rest
    cache_tokens_total: int

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def cache_tokens_used(self) -> int: ...

    @property
    def fault(self) -> str | None:
        """What is wrong with its upstream, as a sentence for operators that quotes no request."""

    def __len__(self) -> int:
        """The number of unfinished choices."""

    def capacity(self) -> Capacity: ...

    def add(self, request: EngineRequest) -> EngineFailure | None:
        """Queues all of the request's choices, or returns why it queued none."""

    def abort(self, key: str) -> None:
        """Frees all that the request holds. No more of its output follows. An unknown key is ignored."""

    def step(self) -> StepResult:
        """Does a little work. It raises only if the backend is broken for good."""

    def interrupt(self) -> None:
        """Ends a step that is only waiting, since there is something to add or abort. Any thread may call it."""

    def check_health(self) -> bool:
        """Whether it can serve now. Call it after each step, and about once a second while it is idle."""


class Description(NamedTuple):
    """All that is stored about a model, so that requests for it can be admitted."""

    card: ModelCard
    tokenizer: str  # as JSON. It is empty if an upstream takes texts
    fingerprint: str
    commit: str | None = None
    quantization: str | None = None


@dataclass(frozen=True)
class Loaded:
    engine: EngineBackend
    fingerprint: str  # of the weights
    device: str
    details: str  # for the operator
    commit: str | None = None  # of the files that came from the hub. With an upstream, those are only the tokenizer's
    quantization: str | None = None

    @property
    def description(self) -> Description:
        tokenizer = self.engine.tokenizer.to_str() if self.engine.tokenizer else ""
        return Description(self.engine.card, tokenizer, self.fingerprint, self.commit, self.quantization)
