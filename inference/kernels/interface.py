"""What the layers of a model ask of a device's kernels."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from inference.kernels.quantized import Parts

NO_WINDOW = 2**30
STATE_ALIGNMENT = 16  # a recurrent state has room for its rows to be whole vectors of a CPU


@dataclass(frozen=True)
class CacheSpec:
    """What one layer keeps in the KV cache for each token."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None  # a token sees this many tokens, itself included. Such a layer uses the window blocks

    @property
    def elements_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size)


@dataclass(frozen=True)
class AttentionSpec:
    """The causal attention of one layer."""

    heads: int  # of queries
    cache: CacheSpec
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = field(default=None, compare=False)  # float32 [heads]: a score that joins each softmax
    shares: int | None = None  # the earlier layer whose keys and values it reads. It then stores none of its own
    looks_ahead: bool = False  # an image's tokens also attend to the later ones that their marks count


class ConvolutionSpec(NamedTuple):
    """A causal convolution of each channel on its own. Its state is the inputs before the newest."""

    channels: int
    width: int

    @property
    def elements(self) -> int:
        return (self.width - 1) * _padded(self.channels)


class ScanSpec(NamedTuple):
    """Linear attention. Its state is a matrix for each head. Neighbouring heads may share their queries and keys."""

    key_heads: int
    key_size: int
    heads: int
    value_size: int

    @property
    def elements(self) -> int:
        return self.heads * self.key_size * _padded(self.value_size)


StateSpec = ConvolutionSpec | ScanSpec  # what a recurrent layer keeps for each sequence, in float32


def _padded(size: int) -> int:
    return -(-size // STATE_ALIGNMENT) * STATE_ALIGNMENT


class Product(Protocol):
    """A linear layer's weights, packed for a device."""

    def multiply(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes [tokens, inputs], and returns a new, contiguous [tokens, outputs] in `dtype`."""

    def look_up(self, rows: Tensor) -> Tensor:
        """These rows of a matrix that was packed with `is_table`, as [rows, inputs]."""


class GroupedProduct(Protocol):
    """The same linear layer of each expert."""

    def multiply(self, inputs: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        """Multiplies each token by each of its `chosen` [tokens, top] experts, and returns [tokens, top, outputs].

        inputs: [tokens, top, inputs], or [tokens, 1, inputs] if a token's experts all read the same.
        is_routed: the previous grouped product had the same `chosen`, so its sorting of the tokens can be reused.
        """


class Kernels(Protocol):
    """Packs weights. The parts and biases are on `device`, and no part has an `order`."""

    @property
    def description(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """That of the KV cache and of unquantized matrices."""

    @property
    def activations(self) -> torch.dtype:
        """The dtype of the tensors that pass between modules."""

    def pack(self, parts: Parts, bias: Tensor | None, is_table: bool = False) -> Product:
        """`is_table` means that it is used as embeddings, and perhaps as the head too."""

    def pack_experts(self, parts: Parts, bias: Tensor | None, experts: int) -> GroupedProduct:
        """Each part is [experts * its outputs, inputs]. bias: [experts, all outputs]."""
