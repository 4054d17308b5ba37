"""Linear layers and embeddings, whose weights a device's kernels hold."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from inference.kernels.interface import Kernels, Product
from inference.kernels.quantized import FP8_MAX, Parts
from inference.layers import ops


class Run(NamedTuple):
    """Neighbouring parts that read their inputs in the same order, and so can share a product."""

    parts: Parts
    bias: Tensor | None
    outputs: int
    order: Tensor | None


def split_by_order(parts: Parts, bias: Tensor | None, experts: int = 1) -> Iterator[Run]:
    orders, first, start = [getattr(part, "order", None) for part in parts], 0, 0
    for end in range(1, len(parts) + 1):
        if end < len(parts) and _is_same_order(orders[first], orders[end]):
            continue
        own = tuple(part if isinstance(part, Tensor) else replace(part, order=None) for part in parts[first:end])
        outputs = sum(part.shape[0] for part in own) // experts
        yield Run(own, None if bias is None else bias[..., start : start + outputs], outputs, orders[first])
        first, start = end, start + outputs


def _is_same_order(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and torch.equal(one, other))


class Linear(nn.Module):
    """A linear layer whose weights a kernel holds. Its result has the input's dtype, unless `dtype` is given."""

    def __init__(
        self,
        kernels: Kernels,
        parts: Parts,
        bias: Tensor | None,
        dtype: torch.dtype | None = None,
        is_table: bool = False,
    ) -> None:
        super().__init__()
        self.runs = nn.ModuleList(
            _Multiply(kernels.pack(run.parts, run.bias, is_table), run) for run in split_by_order(parts, bias)
        )
        self.dtype, self.inputs = dtype, parts[0].shape[1]
        self.weight = torch.empty(0, dtype=kernels.activations, device=kernels.device)  # models ask for its dtype

    def forward(self, x: Tensor) -> Tensor:
        results = [run(x.reshape(-1, x.shape[-1]), self.dtype or x.dtype) for run in self.runs]
        out = torch.cat(results, dim=1) if len(results) > 1 else results[0]
        return out.view(*x.shape[:-1], out.shape[1])


class _Multiply(nn.Module):
    def __init__(self, product: Product, run: Run) -> None:
        super().__init__()
        self.product, self.handle, self.outputs, self.order = product, ops.make_handle(product), run.outputs, run.order
        # A product that has row scales takes FP8 inputs, and leaves its scales and bias for torch.compile to fuse.
        self.row_scales: Tensor | None = getattr(product, "row_scales", None)
        self.bias = None if self.row_scales is None else run.bias

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        x = x if self.order is None else x.index_select(1, self.order[0])
        if self.row_scales is None:
            return ops.linear(x, self.handle, self.outputs, dtype)
        # Each token has its own scale, so that one user's tokens never change another's.
        scales = x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
        rounded = (x.float() / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
        unscaled = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32  # unscaled sums would overflow float16
        out = ops.linear(rounded, self.handle, self.outputs, unscaled) * scales * self.row_scales
        return (out if self.bias is None else out + self.bias).to(dtype)


class MergedLinear(nn.Module):
    """Computes several linear layers in one product, when the first of them is called with a new input."""

    def __init__(self, linear: Linear, sizes: list[int]) -> None:
        super().__init__()
        self.linear, self.sizes = linear, sizes
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}  # the input and result of each layer that is yet to ask

    def forward(self, x: Tensor, index: int) -> Tensor:
        if index not in self.waiting or self.waiting[index][0] is not x:
            for each, result in enumerate(self.linear(x).split(self.sizes, dim=-1)):
                self.waiting[each] = x, result
        return self.waiting.pop(index)[1]


class MergedPart(nn.Module):
    def __init__(self, merged: MergedLinear, index: int) -> None:
        super().__init__()
        self.merged, self.index, self.weight = merged, index, merged.linear.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.merged(x, self.index)


class Embedding(nn.Embedding):
    table: Any

    def forward(self, ids: Tensor) -> Tensor:
        rows = ops.look_up(ids.reshape(-1), self.table.handle, self.embedding_dim, self.weight.dtype)
        return rows.view(*ids.shape, self.embedding_dim)


def swap_embedding(module: nn.Embedding, table: Linear) -> None:
    """Changes the module in place, because a family's subclass may scale what `nn.Embedding` returns."""
    kind = type(module)
    module.__class__ = Embedding if kind is nn.Embedding else type(kind.__name__, (kind, Embedding), {})
    module.weight, module.table = nn.Parameter(table.weight, requires_grad=False), table.runs[0]
