from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from inference.kernels.adapters import LowRank
from inference.kernels.interface import CacheSpec, StateSpec
from inference.layers.model import Model
from inference.scheduler.plan import Plan
from inference.scheduler.sequence import Adapter


@dataclass(frozen=True)
class Sizes:
    max_length: int
    max_sequences: int
    step_tokens: int
    cache_tokens: int
    window_tokens: int  # the size of the cache of each layer that has a window
    idle_tokens: int | None = None  # how much of the cache may hold prefixes that no sequence is using
    indivisible_tokens: int = 0  # of an image, which no chunk may cut. They can come on top of `step_tokens`
    saved_states: int = 0  # of recurrent layers, while `max_sequences` run
    idle_states: int | None = None  # how many it may keep while fewer run

    @property
    def state_slots(self) -> int:
        return self.max_sequences + self.saved_states


class Adapters(Protocol):
    """Prepares LoRA adapters for a runner. A step that has none runs as if none had been added."""

    shapes: dict[str, tuple[int, int]]  # the outputs and inputs of each layer that can be adapted, by its path

    def pack(self, pairs: Mapping[str, LowRank]) -> Any:
        """The slow part. Another thread may call it while steps run."""

    def add(self, packed: Any) -> Adapter:
        """Call it between two steps. The result is for sequences, and its memory is freed with the last reference."""


class ModelRunner(Protocol):
    """Executes plans, on a KV cache that it owns."""

    model: Model
    description: str
    dtype: torch.dtype
    device: torch.device
    cache_specs: list[CacheSpec]  # of the layers that store keys and values
    state_specs: list[StateSpec]

    @property
    def adapters(self) -> Adapters: ...

    def refresh(self) -> None:
        """Call it after the model's weights have been overwritten. The KV cache stays as it is."""

    def check(self, plans: list[Plan], sizes: Sizes) -> None:
        """Runs these steps in a cache of these sizes. Raises a ModelError if it disagrees with the model's modules."""

    def allocate(self, sizes: Sizes) -> None:
        """Allocates a new, empty KV cache, and any buffers that a step needs."""

    def run(self, plan: Plan, drawn: Tensor | None = None) -> Tensor:
        """Returns float32 logits for the plan's sampled rows (see BatchMetadata). The next run may overwrite them.

        `drawn` holds the previous step's tokens on the device, if this plan was made before they reached the host.
        """
