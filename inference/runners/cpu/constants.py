"""Remembers how a trace computed its constants from the weights, so that new weights need no new trace."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves


class Derivations:
    """A list of steps that write into the same tensors again, in the order in which the trace ran them."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        # Holding a tensor keeps its address from being reused.
        self._derived = {each.untyped_storage().data_ptr(): each for each in weights if each.numel()}
        self._steps: list[Callable[[], Any]] = []
        self._is_valid = True

    def has(self, value: Any) -> bool:
        """Whether it is a weight, or has been computed from one."""
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._derived

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator that depends on no token."""
        if op.is_view or not any(map(self.has, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        if op._schema.is_mutable and not self.has(args[0]):
            self._steps.append(partial(args[0].copy_, args[0].clone()))
        results = tree_leaves(result := op(*args, **kwargs))
        self._steps.append(partial(self._repeat, op, args, kwargs, results))
        tensors = [each for each in results if isinstance(each, Tensor) and each.numel()]
        self._derived |= {each.untyped_storage().data_ptr(): each for each in tensors}
        return result

    def follow(self, inputs: Iterable[Any], update: Callable[[], Any]) -> None:
        """`update` writes a constant again, which has just been made from these tensors."""
        if any(map(self.has, inputs)):
            self._steps.append(update)

    def replay(self) -> bool:
        """Returns False if the model has read a weight as a Python number, which is now another."""
        for step in self._steps:
            step()
        return self._is_valid

    def _repeat(self, op: Any, args: Any, kwargs: Any, results: list[Any]) -> None:
        for old, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
            if isinstance(old, Tensor):
                old.copy_(new)
            else:
                self._is_valid &= old == new
