"""A mixture's experts, as two grouped products. The routing and the activation stay the model's own."""

from typing import Any

import torch
from torch import Tensor, nn

from inference.kernels.interface import Kernels
from inference.kernels.quantized import Parts
from inference.layers import ops
from inference.layers.linear import Run, split_by_order


def is_experts(module: nn.Module) -> bool:
    """Whether the module implements transformers' ExpertsInterface."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class GroupedLinear(nn.Module):
    def __init__(self, kernels: Kernels, parts: Parts, bias: Tensor | None, experts: int) -> None:
        super().__init__()
        self.runs = nn.ModuleList(_Multiply(kernels, run, experts) for run in split_by_order(parts, bias, experts))

    def forward(self, x: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        results = [run(x, chosen, is_routed) for run in self.runs]
        return torch.cat(results, dim=2) if len(results) > 1 else results[0]


class _Multiply(nn.Module):
    def __init__(self, kernels: Kernels, run: Run, experts: int) -> None:
        super().__init__()
        self.product = kernels.pack_experts(run.parts, run.bias, experts)
        self.handle, self.outputs, self.order = ops.make_handle(self.product), run.outputs, run.order

    def forward(self, x: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        if self.order is not None:
            x = x.expand(*chosen.shape, -1).gather(2, self.order[chosen])
        return ops.grouped_linear(x, chosen, self.handle, self.outputs, is_routed)


class Experts(nn.Module):
    """`original` is transformers' module, without its matrices."""

    def __init__(self, original: Any, up: GroupedLinear, down: GroupedLinear) -> None:
        super().__init__()
        self.original, self.up, self.down = original, up, down
        self.has_post_norm = getattr(original, "has_post_expert_norm", False)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes [tokens, hidden], and each token's experts and their weights: [tokens, top]."""
        pairs, original = top_k_index.shape, self.original
        inner = self.up(hidden_states[:, None], top_k_index, False).flatten(0, 1)
        inner = original._apply_gate(inner) if original.has_gate else original.act_fn(inner)
        out = self.down(inner.unflatten(0, pairs), top_k_index, True)
        if self.has_post_norm:
            out = original._apply_post_expert_norm(out.flatten(0, 1), top_k_index.flatten()).unflatten(0, pairs)
        return (out.float() * top_k_weights[:, :, None]).sum(dim=1).to(hidden_states.dtype)
