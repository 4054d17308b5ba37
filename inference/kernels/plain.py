from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.batch import Batch
from inference.cache import LayerCache
from inference.kernels import attention
from inference.kernels.attention import AttentionRule

Linear = Callable[[Tensor], Tensor]


class TorchKernels:
    """The fused model's operations in plain torch. They run on any device, and tuned kernels are tested against them.

    Activations have the model's dtype. The residual stream, norm weights and rotary angles are float32.
    """

    name = "torch kernels"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return partial(F.linear, weight=weight, bias=bias)

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum's RMS norm."""
        return F.rms_norm(residual.add_(update), weight.shape, weight, eps).to(update.dtype)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache, slots: Tensor) -> Tensor:
        """qkv: [tokens, query + key + value heads, size]; cos, sin: [tokens, size / 2]. Returns the queries."""
        key_heads = cache.keys.shape[0]
        low, high = qkv[:, :-key_heads].chunk(2, dim=2)
        cos, sin = cos[:, None], sin[:, None]
        rotated = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=2).to(qkv.dtype)
        cache.store(slots, rotated[:, -key_heads:], qkv[:, -key_heads:])
        return rotated[:, :-key_heads]

    def attend(self, queries: Tensor, cache: LayerCache, batch: Batch, rule: AttentionRule) -> Tensor:
        return attention.attend(queries, cache, batch, rule)
