from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LayerShape:
    heads: int
    key_size: int
    value_size: int

    @property
    def numbers_per_token(self) -> int:
        return self.heads * (self.key_size + self.value_size)


@dataclass(frozen=True)
class LayerCache:
    """One layer's paged keys and values: [heads, slots, size], where slot = block * BLOCK_SIZE + offset.

    The memory starts uninitialised, so a slot must never be read before it is written, not even under a mask.
    """

    keys: Tensor
    values: Tensor

    @classmethod
    def allocate(cls, shape: LayerShape, slots: int, dtype: torch.dtype, device: torch.device) -> "LayerCache":
        return cls(
            torch.empty(shape.heads, slots, shape.key_size, dtype=dtype, device=device),
            torch.empty(shape.heads, slots, shape.value_size, dtype=dtype, device=device),
        )

    def store(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """keys, values: [tokens, heads, size]."""
        self.keys.index_copy_(1, slots, keys.transpose(0, 1).to(self.keys.dtype))
        self.values.index_copy_(1, slots, values.transpose(0, 1).to(self.values.dtype))
