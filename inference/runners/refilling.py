"""Writes other weights over a model's. Every tensor keeps its address, so programs and graphs stay valid."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from inference.interface.control import Tick
from inference.interface.errors import ModelError
from inference.kernels.cpu.kernels import CpuGroupedProduct, CpuKernels, CpuProduct
from inference.kernels.interface import Kernels
from inference.kernels.quantized import Matrix, Parts, QuantizedMatrix
from inference.layers.linear import Run, split_by_order
from inference.layers.reading import Filled, PackedLayer, WeightReader, forms_of, stored_parts
from inference.models.hardware import free_memory
from inference.runners.offloading import discard
from inference.weights.checks import dtype_name
from inference.weights.files import CPU
from inference.weights.source import Tensors

SAVE_ALIKE = "Save it in the form that the model was started from"
KEPT_SHARE = 0.25  # of the host's free memory


@torch.inference_mode()
def check(filled: Filled, kernels: Kernels, tensors: Tensors) -> Tensors:
    """Raises a ModelError unless `refill` could write all of them. It reads every value, and uses no device.

    In the result, those that the host has room for need not be read again.
    """
    if others := sorted(tensors.keys() ^ filled.names):
        has = "has" if others[0] in tensors else "lacks"
        raise ModelError(f"it {has} a weight of its own for {others[0]}, unlike the running model. {SAVE_ALIKE}")
    checked, room = dict(tensors), free_memory(CPU) * KEPT_SHARE

    def read(name: str) -> Tensor | Parts:
        nonlocal room
        if isinstance(stored := checked[name].read(CPU), Tensor) and (room := room - stored.nbytes) > 0:
            checked[name] = checked[name]._replace(read=stored.to)
        return stored

    for name, tensor in filled.tensors:
        for part in [stored] if isinstance(stored := read(name), Tensor) else stored:
            _require_in_range(name, part, tensor.dtype)
    for packed in filled.layers:
        parts: list[Matrix] = []
        for name, method, is_transposed, forms in packed.matrices:
            parts += (own := stored_parts(read(name), is_transposed))
            if forms_of(own, method) != forms:
                raise ModelError(f"{name} is stored in other pieces or types than the running model's. {SAVE_ALIKE}")
            for part in own:  # The scales of a matrix that is quantized as it loads are float16.
                _require_in_range(name, part, torch.float16 if method else kernels.dtype)
        orders = [run.order for run in split_by_order(tuple(parts), None, packed.experts or 1)]
        if _listed(orders) != _listed([run.order for run in packed.layer.runs]):
            raise ModelError(f"{name} has its inputs in another order than the running model's. {SAVE_ALIKE}")
    return checked


@torch.inference_mode()
def refill(filled: Filled, kernels: Kernels, tensors: Tensors, tick: Tick) -> None:
    """The tensors must have passed `check`. Call the runner's `refresh` afterwards."""
    reader = WeightReader(tensors, kernels, is_checked=True)
    for name, tensor in filled.tensors:
        tensor.copy_(reader.plain(name, tensor.dtype).view(tensor.shape))
    for copy, original in filled.copies:
        copy.copy_(original)
    for packed in filled.layers:
        parts = [part for each in packed.matrices for part in reader.parts(each.name, each.method, each.is_transposed)]
        bias = torch.cat(list(packed.biases)) if packed.biases else None
        runs = split_by_order(tuple(parts), bias, packed.experts or 1)
        for multiply, run in zip(packed.layer.runs, runs, strict=True):
            _repack(kernels, packed, multiply.product, run)
            if getattr(multiply, "bias", None) is not None:
                multiply.bias.copy_(run.bias)
        tick()


def packed_tensors(filled: Filled) -> list[Tensor]:
    """The memory of the model's matrices."""
    return [each for packed in filled.layers for run in packed.layer.runs for each in _tensors_of(run.product)]


def _repack(kernels: Kernels, packed: PackedLayer, product: Any, run: Run) -> None:
    if isinstance(kernels, CpuKernels):
        before = product.packed.weights.data
        kernels.repack(product.packed, run.parts, run.bias, packed.is_table)
        if product.packed.weights.data is not before:  # Its slab stays, for the sake of other arrays.
            discard(torch.from_numpy(before).untyped_storage())
        return
    if packed.experts:
        new: Any = kernels.pack_experts(run.parts, run.bias, packed.experts)
    else:
        new = kernels.pack(run.parts, run.bias, packed.is_table)
    for own, other in zip(_tensors_of(product), _tensors_of(new), strict=True):
        own.copy_(other)


def _tensors_of(value: Any) -> Iterator[Tensor]:
    """Those of a product, in an order that depends only on its type. It skips what products share, such as a router."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, CpuProduct | CpuGroupedProduct):
        yield torch.from_numpy(value.packed.weights.data)
    elif isinstance(value, nn.Module):
        yield from (*value.parameters(), *value.buffers())
    elif isinstance(value, tuple | list):
        yield from (tensor for each in value for tensor in _tensors_of(each))
    elif isinstance(value, QuantizedMatrix):
        yield from value.tensors.values()
    elif hasattr(value, "multiply"):
        yield from _tensors_of(list(vars(value).values()))


def _require_in_range(name: str, matrix: Matrix, dtype: torch.dtype) -> None:
    is_plain = isinstance(matrix, Tensor)
    for tensor in [matrix] if isinstance(matrix, Tensor) else matrix.tensors.values():
        if tensor.is_floating_point() and tensor.numel():
            least, most = (each.item() for each in (tensor.float() if tensor.itemsize == 1 else tensor).aminmax())
            if not -torch.inf < least <= most < torch.inf:
                raise ModelError(f"{name} has values that are not finite")
            if is_plain and dtype.is_floating_point and max(-least, most) > torch.finfo(dtype).max:
                raise ModelError(f"{name} has values that are too large for {dtype_name(dtype)}")


def _listed(orders: list[Tensor | None]) -> list[Any]:
    return [None if order is None else order.tolist() for order in orders]
