"""Streams weights into a skeleton, one layer at a time, so that a quantized model is never held in 16 bits."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from inference.interface.errors import ModelError
from inference.kernels.interface import Kernels
from inference.kernels.quantized import GROUP, Parts
from inference.layers.experts import Experts, GroupedLinear, is_experts, matrix_names
from inference.layers.linear import Linear, MergedLinear, MergedPart, swap_embedding
from inference.layers.reading import BITS, Filled, PackedLayer, StoredMatrix, WeightReader, forms_of
from inference.weights.source import Tensors

HEAD_METHOD = "int8"  # an error in the head goes straight into the logits, so it keeps more bits
# The linear layers of one module that usually read the same input.
SIBLINGS = (
    *(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("query", "key", "value")),
    *(("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)
# These small matrices give a delta net's decays and rates. An error there would build up in its state.
UNQUANTIZED = re.compile(r"\.in_proj_(a|b|ba)\.weight$")
# A router is small, and rounding it would change which experts run. Models also read its weight directly.
ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate)(\.|$)")


def keep(module: nn.Module) -> None:
    """Marks a linear layer or a table to stay transformers' own, unquantized, as when the model reads its weight."""
    module.is_kept = True  # type: ignore[assignment]


def fill(model: Any, tensors: Tensors, kernels: Kernels, method: str | None = None) -> Filled:
    """Swaps our layers into the skeleton. `method` is a key of BITS, or None to keep the weights as they are stored."""
    return _Filler(model, tensors, kernels, method).fill()


def quantized_bytes(model: Any, method: str, dtype: torch.dtype) -> int:
    """What the skeleton's weights take once they are quantized. Refuses a matrix that cannot be."""
    head, total = getattr(model.get_output_embeddings(), "weight", None), model.num_parameters() * dtype.itemsize
    for weight, (name, inputs) in {weight: (name, inputs) for name, weight, inputs in _matrices(model)}.items():
        if inputs % GROUP:
            raise ModelError(f"--quantize needs widths that {GROUP} divides, but {name} is {inputs} wide")
        total += weight.numel() * (BITS[HEAD_METHOD if weight is head else method] / 8 + 2 / GROUP - dtype.itemsize)
    return int(total)


def working_bytes(model: Any) -> int:
    """What loading holds for a while beside the packed weights: the largest matrix as it is read, and as it is cut."""
    return 4 * max(map(Tensor.numel, model.parameters()))


def _matrices(model: Any) -> Iterator[tuple[str, Tensor, int]]:
    """The weights that kernels hold, each with its name and its number of inputs."""
    for path, module in model.named_modules():
        if is_experts(module):
            for name in matrix_names(module):
                weight = getattr(module, name)
                yield f"{path}.{name}", weight, weight.shape[1 if module.is_transposed else 2]
        elif _is_linear(path, module) or _is_table(module):
            yield f"{path}.weight", module.weight, module.weight.shape[not isinstance(module, Conv1D)]


def _is_linear(path: str, module: nn.Module | None) -> bool:
    return type(module) in (nn.Linear, Conv1D) and not ROUTER.search(path) and not hasattr(module, "is_kept")


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and not hasattr(module, "is_kept")


class _Filler:
    def __init__(self, model: Any, tensors: Tensors, kernels: Kernels, method: str | None) -> None:
        self._model, self._tensors, self._kernels, self._method = model, tensors, kernels, method
        self._head, self._reader = model.get_output_embeddings(), WeightReader(tensors, kernels)
        self._filled = Filled(set(tensors))
        self._tables: dict[Tensor, Linear] = {}  # by the skeleton's parameter, which tied modules share
        # Of the names of a tied parameter, only one need be stored.
        self._stored_as = {each: name for name, each in model.state_dict(keep_vars=True).items() if name in tensors}
        self._in_float32 = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        if kernels.activations == torch.float16:
            self._in_float32 += getattr(model, "_keep_in_fp32_modules", None) or ()

    def fill(self) -> Filled:
        modules = list(self._model.named_modules())
        for path, module in modules:
            if _is_table(module):
                self._swap_embedding(path, module)
        for path, module in modules:
            if self._model.get_submodule(path) is not module or _is_table(module):
                continue  # the module has been swapped, or merged with a sibling
            if _is_linear(path, module):
                self._model.set_submodule(path, self._linear(path, module))
                continue
            self._merge_siblings(path, module)
            if is_experts(module):
                experts = Experts(module, *(self._grouped(path, module, name) for name in matrix_names(module)))
                for inner, each in module.named_modules(prefix=path):
                    self._fill_plain(inner, each)
                for name, child in module.named_children():  # so that the paths in `modules` still lead somewhere
                    experts.add_module(name, child)
                self._model.set_submodule(path, experts)
            else:
                self._fill_plain(path, module)
        return self._filled

    def _swap_embedding(self, path: str, module: nn.Embedding) -> None:
        name, weight = f"{path}.weight", module.weight
        is_head = weight is getattr(self._head, "weight", None) and self._stored_as[weight] == name
        method = self._method and (HEAD_METHOD if is_head or self._method == "fp8" else self._method)
        parts, matrices = self._read([name if name in self._tensors else self._stored_as[weight]], method)
        table = Linear(self._kernels, parts, None, torch.float32, is_table=True)
        self._filled.layers.append(PackedLayer(table, matrices, is_table=True))
        if is_head:
            self._tables[weight] = table
        swap_embedding(module, table)
        self._fill_plain(path, module, skipped="weight")

    def _linear(self, path: str, module: Any) -> Linear:
        name, is_head = f"{path}.weight", module is self._head
        if module.weight in self._tables and module.bias is None:
            return self._tables[module.weight]
        method = self._method and (HEAD_METHOD if is_head else self._method)
        name = name if name in self._tensors else self._stored_as[module.weight]
        return self._pack({path: module}, [name], method, torch.float32 if is_head else None)

    def _pack(
        self, modules: dict[str, Any], names: list[str], method: str | None, dtype: torch.dtype | None = None
    ) -> Linear:
        """One product for these linear layers, which are given by their paths, and whose weights have these names."""
        parts, matrices = self._read(names, method, any(isinstance(each, Conv1D) for each in modules.values()))
        biases = [self._bias(path, each) for path, each in modules.items() if each.bias is not None]
        linear = Linear(self._kernels, parts, torch.cat(biases) if biases else None, dtype)
        self._filled.layers.append(PackedLayer(linear, matrices, biases))
        return linear

    def _merge_siblings(self, path: str, module: nn.Module) -> None:
        for names in SIBLINGS:
            found = {f"{path}.{name}": getattr(module, name, None) for name in names}
            own: dict[str, Any] = {
                name: each for name, each in found.items() if type(each) is nn.Linear and _is_linear(name, each)
            }
            if len(own) < 2 or len({(each.in_features, each.bias is None) for each in own.values()}) > 1:
                continue
            linear = self._pack(own, [f"{name}.weight" for name in own], self._method)
            merged = MergedLinear(linear, [each.out_features for each in own.values()])
            for index, name in enumerate(own):
                self._model.set_submodule(name, MergedPart(merged, index))

    def _grouped(self, path: str, module: Any, name: str) -> GroupedLinear:
        experts, bias = len(getattr(module, name)), None
        delattr(module, name)
        if module.has_bias:
            bias = self._plain(f"{path}.{name}_bias", self._kernels.activations)
            delattr(module, f"{name}_bias")
        parts, matrices = self._read([f"{path}.{name}"], self._method, module.is_transposed)
        grouped = GroupedLinear(self._kernels, parts, bias, experts)
        self._filled.layers.append(PackedLayer(grouped, matrices, () if bias is None else [bias], experts))
        return grouped

    def _bias(self, path: str, module: Any) -> Tensor:
        name = f"{path}.bias"
        return self._plain(name if name in self._tensors else self._stored_as[module.bias], self._kernels.activations)

    def _fill_plain(self, path: str, module: nn.Module, skipped: str | None = None) -> None:
        """Reads the parameters and buffers that stay in transformers' module."""
        for own, empty in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            name = f"{path}.{own}".lstrip(".")
            if own == skipped:
                continue
            if name in self._tensors or empty in self._stored_as:
                is_exact = any(re.search(pattern, name) for pattern in self._in_float32)
                stored_as = name if name in self._tensors else self._stored_as[empty]
                value = self._plain(stored_as, torch.float32 if is_exact else empty.dtype).view(empty.shape)
            else:
                value = empty.to(self._kernels.device)
            setattr(module, own, nn.Parameter(value, False) if isinstance(empty, nn.Parameter) else value)

    def _plain(self, name: str, dtype: torch.dtype) -> Tensor:
        self._filled.tensors.append((name, value := self._reader.plain(name, dtype)))
        return value

    def _read(
        self, names: list[str], method: str | None, is_transposed: bool = False
    ) -> tuple[Parts, list[StoredMatrix]]:
        parts: Parts = ()
        matrices = []
        for name in names:
            own_method = None if UNQUANTIZED.search(name) else method
            parts += (own := self._reader.parts(name, own_method, is_transposed))
            matrices.append(StoredMatrix(name, own_method, is_transposed, forms_of(own, own_method)))
        return parts, matrices
