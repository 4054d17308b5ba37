"""The operators through which layers reach kernels. To torch.compile and to a trace, each is one opaque step.

An operator gets a handle in place of its weights. So layers that differ only in their weights, or in how those are
packed, share one compiled function.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

# Computes the attention of the model's next layer. Queries, keys, values and the result are [tokens, heads, size].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
ATTEND: ContextVar[Attend] = ContextVar("attend")
# Adds each token's LoRA adapter to a product's result. It takes the number of the handle, the inputs and that result.
Adapt = Callable[[int, Tensor, Tensor], None]
_ADAPT: ContextVar[Adapt | None] = ContextVar("adapt", default=None)


class Recurrence(Protocol):
    """Computes a step's recurrent layers in their order, and keeps each sequence's state. See StateSpec."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """inputs: [tokens, channels]. weight: [channels, width], of which the last is for the newest input."""

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor, delta: bool) -> Tensor:
        """For each token, a head's state S becomes `S * exp(decay)`, and then gains `key * rate * value`. With `delta`,
        the value is first reduced by `key @ S`. The result is `query @ S`.

        Queries, keys, values and the result are [tokens, heads, size], and the others [tokens, heads]. All are float32,
        except for the values and the result.
        """


_RECURRENCE: ContextVar[Recurrence] = ContextVar("recurrence")
_LIBRARY = torch.library.Library("reins", "DEF")
_PRODUCTS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_NUMBERS = count()


def make_handle(product: Any) -> Tensor:
    """The caller keeps the product alive. A handle is a tensor, since torch.compile would compile again for an int."""
    _PRODUCTS[number := next(_NUMBERS)] = product
    return torch.tensor([number], device="cpu")


def product_of(handle: Tensor) -> Any:
    return _PRODUCTS[int(handle.item())]


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    earlier = variable.set(value)
    try:
        yield
    finally:
        variable.reset(earlier)


def recurring(recurrence: Recurrence) -> AbstractContextManager[None]:
    """A model with recurrent layers has to be called in this context."""
    return _setting(_RECURRENCE, recurrence)


def adapting(adapt: Adapt) -> AbstractContextManager[None]:
    return _setting(_ADAPT, adapt)


def _multiply(inputs: Tensor, handle: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    """Adapters are added inside the operator, so that a compiled layer is the same with them and without."""
    inputs = inputs.contiguous()
    out = product_of(handle).multiply(inputs, dtype)
    if adapt := _ADAPT.get():
        adapt(int(handle.item()), inputs, out)
    return out


def _define(schema: str, run: Callable[..., Tensor], allocate: Callable[..., Tensor]) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"reins::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.reins, name).default


linear = _define(
    "linear(Tensor inputs, Tensor handle, int outputs, ScalarType dtype) -> Tensor",
    _multiply,
    lambda inputs, handle, outputs, dtype: inputs.new_empty(inputs.shape[0], outputs, dtype=dtype),
)
look_up = _define(
    "look_up(Tensor rows, Tensor handle, int width, ScalarType dtype) -> Tensor",
    lambda rows, handle, width, dtype: product_of(handle).look_up(rows.contiguous()).to(dtype),
    lambda rows, handle, width, dtype: rows.new_empty(rows.shape[0], width, dtype=dtype),
)
grouped_linear = _define(
    "grouped_linear(Tensor inputs, Tensor chosen, Tensor handle, int outputs, bool is_routed) -> Tensor",
    lambda inputs, chosen, handle, outputs, is_routed: product_of(handle).multiply(
        inputs.contiguous(), chosen.contiguous(), is_routed
    ),
    lambda inputs, chosen, handle, outputs, is_routed: inputs.new_empty(*chosen.shape, outputs),
)
attend = _define(
    "attend(Tensor queries, Tensor keys, Tensor values) -> Tensor",
    lambda queries, keys, values: ATTEND.get()(queries, keys, values),
    lambda queries, keys, values: values.new_empty(*queries.shape[:2], values.shape[2]),
)
convolve = _define(
    "convolve(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor",
    lambda *arguments: _RECURRENCE.get().convolve(*arguments),
    lambda inputs, weight, bias: inputs.new_empty(inputs.shape),
)
scan = _define(
    "scan(Tensor queries, Tensor keys, Tensor values, Tensor decays, Tensor rates, bool delta) -> Tensor",
    lambda *arguments: _RECURRENCE.get().scan(*arguments),
    lambda queries, keys, values, *others: values.new_empty(values.shape),
)
