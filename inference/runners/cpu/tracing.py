"""Runs a model on two tokens, and records each operator that depends on them.

Beside the memory of each such tensor lies a shadow, with an id for each element: twice its ref in the graph, plus the
token that it belongs to. A view needs no handling, since it views the shadow alike. An operator must treat both tokens
the same and keep them apart, or the model cannot be traced. What depends on neither token is simply computed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from inference.kernels.cpu.rows import Code
from inference.kernels.interface import AttentionSpec
from inference.runners.cpu.constants import Derivations
from inference.runners.cpu.graph import GIVEN, Graph, UntraceableError

TOKENS = 2
EXACT_TYPES = torch.float32, torch.int64, torch.int32, torch.bool  # those that float32 stands in for
# Takes the tracer and the operator's arguments, and returns the ids of its result, or of each of its results.
Translation = Callable[..., Any]
_MIXING = "an operator that mixes tokens, or treats them differently"


class Tracer(TorchDispatchMode):
    def __init__(
        self, translations: dict[str, Translation], attention: list[AttentionSpec], weights: Derivations
    ) -> None:
        super().__init__()
        self.derivations = weights
        self.graph, self.layers, self._translations = Graph(), enumerate(attention), translations
        self.state_offset = 0  # where the next recurrent layer's part of a sequence's state begins
        self._shadows: dict[int, tuple[Tensor, ndarray]] = {}  # holding the tensor keeps its address from being reused

    def input(self, code: Code) -> Tensor:
        tensor = torch.zeros(TOKENS, dtype=torch.int64)
        self._assign(tensor, self.by_token(self.graph.add(code, [], 1, width=1)))
        return tensor

    def given(self, name: str, width: int, dtype: torch.dtype) -> Tensor:
        """A [tokens, width] input, which a lowered program has under this name. It is copied, as any node may be."""
        tensor, refs = torch.zeros(TOKENS, width, dtype=dtype), self.graph.add(GIVEN, [], width, name)
        self._assign(tensor, self.by_token(self.graph.map(Code.MULTIPLY, refs)))
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op._schema.name.split("::")[1], kwargs or {}
        listed = (each if isinstance(each, list) else [each] for each in (*args, *kwargs.values()))
        if not any(self.is_traced(each) for own in listed for each in own):
            return self.derivations.run(op, args, kwargs)
        if op.namespace == "reins":  # its result's values do not matter, so it need not read its weights
            result, ids = self._translations[name](self, *args)
            self._assign(result, ids)
            return result
        if op.is_view or name == "_unsafe_view":
            result = op(*args, **kwargs)
            if all(self.is_traced(each) and each.dtype == args[0].dtype for each in _listed(result)):
                return result
        elif name.endswith("_like") or name.startswith("new_"):
            return op(*args, **kwargs)
        elif translate := self._translations.get(name.removesuffix("_")):
            try:
                ids = translate(self, *args, **kwargs)
            except TypeError as error:
                raise UntraceableError(f"{op} with these arguments") from error
            result = op(*args, **kwargs)
            for tensor, own in zip(_listed(result), _listed(ids), strict=True):
                self._assign(tensor, own)
            return result
        raise UntraceableError(str(op))

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._shadows

    def ids(self, tensor: Tensor) -> ndarray:
        if not self.is_traced(tensor):
            raise UntraceableError("a constant where a token's numbers are expected")
        shadow, strides = self._shadows[tensor.untyped_storage().data_ptr()][1], [8 * n for n in tensor.stride()]
        return np.ndarray(tensor.shape, np.int64, shadow, 8 * int(tensor.storage_offset()), strides)

    def elementwise(self, operands: Sequence[Any], function: Callable[..., ndarray]) -> ndarray:
        """Broadcasts tensors, ids and numbers together, and calls the function with their refs for one token."""
        arrays = [self.ids(each) if self.is_traced(each) else each for each in operands]
        shape = np.broadcast_shapes(*(each.shape for each in arrays if isinstance(each, ndarray | Tensor)))
        owners = np.broadcast_to(next(each for each in arrays if isinstance(each, ndarray)) & 1, shape).astype(bool)
        return self.spread(function(*(self._refs(each, owners) for each in arrays)), owners)

    def along(self, ids: ndarray, dim: int, outputs: int, function: Callable[[ndarray, int], ndarray]) -> ndarray:
        """Calls the function with one token's refs and their length along `dim`, where its result has `outputs`."""
        ids = np.moveaxis(ids, dim, -1)
        owners = (ids[..., :1] & 1).astype(bool)
        refs = function(self._refs(ids, np.broadcast_to(owners, ids.shape)), ids.shape[-1])  # type: ignore[arg-type]
        return np.moveaxis(self.spread(refs, np.broadcast_to(owners, (*ids.shape[:-1], outputs))), -1, dim)

    def row(self, tensor: Tensor) -> ndarray:
        """The refs of a tensor whose first index is the token."""
        if len(tensor) != TOKENS:
            raise UntraceableError("a layer that takes several rows of each token")
        ids = self.ids(tensor).reshape(TOKENS, -1)
        return self._refs(ids, np.broadcast_to(np.array([[False], [True]]), ids.shape))  # type: ignore[return-value]

    @staticmethod
    def by_token(refs: ndarray) -> ndarray:
        return 2 * refs + np.arange(TOKENS)[:, None]

    @staticmethod
    def spread(refs: ndarray, owners: ndarray) -> ndarray:
        """The ids of a result. `owners` has its shape, and says which elements are the second token's."""
        ids = np.empty(owners.shape, np.int64)
        ids[~owners], ids[owners] = 2 * refs, 2 * refs + 1
        return ids

    def _refs(self, operand: Any, owners: ndarray) -> ndarray | float:
        if self.derivations.has(operand):
            return self._weight(operand, owners)
        if isinstance(operand, Tensor) and operand.numel() == 1:
            operand = operand.item()
        if not isinstance(operand, ndarray | Tensor):
            return float(operand)
        if isinstance(operand, Tensor):
            return self.graph.constant(_for_one_token(operand, owners))
        whole = np.broadcast_to(operand, owners.shape)
        if not np.array_equal((first := whole[~owners]) ^ 1, whole[owners]) or (first & 1).any():
            raise UntraceableError(_MIXING)
        return first >> 1

    def _weight(self, operand: Tensor, owners: ndarray) -> ndarray:
        """A constant that new weights change."""

        def values() -> ndarray:
            return operand.detach().float().numpy().ravel() if operand.numel() == 1 else _for_one_token(operand, owners)

        refs, numbers = self.graph.constant(values().copy()), self.graph.nodes[-1].detail
        self.derivations.follow([operand], lambda: np.copyto(numbers, values()))
        return refs

    def _assign(self, tensor: Tensor, ids: ndarray) -> None:
        if tensor.dtype not in EXACT_TYPES:
            raise UntraceableError(f"activations in {tensor.dtype}")
        if not self.is_traced(tensor):
            storage = tensor.untyped_storage()
            if not storage.nbytes():
                raise UntraceableError("an empty tensor")
            # An element that is never written keeps an id that `_refs` refuses.
            self._shadows[storage.data_ptr()] = tensor, np.full(storage.nbytes() // tensor.itemsize, -1)
        self.ids(tensor)[...] = ids.reshape(tensor.shape)


def _for_one_token(constant: Tensor, owners: ndarray) -> ndarray:
    whole = np.broadcast_to(constant.detach().float().numpy(), owners.shape)
    if not np.array_equal(first := whole[~owners], whole[owners]):
        raise UntraceableError(_MIXING)
    return first


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]
