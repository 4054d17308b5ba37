"""What an engine process needs of an engine, whether the model runs here or upstream."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from tokenizers import Tokenizer

from inference.interface.card import ModelCard
from inference.interface.fairness import Capacity
from inference.interface.output import Output
from inference.interface.params import SamplingParams
from inference.scheduler.sequence import Sequence


class EngineBackend(Protocol):
    tokenizer: Tokenizer
    card: ModelCard
    is_able: bool

    @property
    def cache_tokens_used(self) -> int: ...

    @property
    def cache_tokens_total(self) -> int: ...

    def __len__(self) -> int:
        """Its unfinished sequences."""

    def room(self) -> Capacity: ...

    def add(
        self,
        key: Hashable,
        prompt: list[int],
        params: SamplingParams,
        past: Iterable[int | str],
        surplus: int,
        **more: Any,
    ) -> Sequence:
        """Start a sequence, or go on after its `past` pieces. `surplus` is as an Output has it."""

    def drop(self, sequence: Sequence) -> None: ...

    def step(self) -> list[Output]: ...

    def take_failed(self) -> list[Sequence]:
        """Those that could not go on, each for a `failure` of its own. They have been dropped."""

    def tend(self) -> None:
        """Called between steps, and now and then while idle."""


@dataclass(frozen=True)
class Loaded:
    engine: EngineBackend
    fingerprint: str  # of the weights
    device: str
    details: str
