"""Compiles a model one decoder layer at a time. Layers that differ only in their weights share the compiled code."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from inference.layers.model import Model

# The token count that the layers are compiled with, and that their kernels are tuned for. It is a prime that no model
# has as a width, so a dimension of this size is that of the tokens.
TRACED_TOKENS = 67
RECOMPILE_LIMIT = 256  # all kinds of layers of a family count as recompilations of one function
OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # a layer has few kernels, and a pool of workers would outlive a killed engine
    "split_reductions": False,  # a norm's sum is short, whatever the token count is
    "size_asserts": False,
}


def decoder_layers(model: Model) -> list[nn.Module]:
    lists = (each for each in model.body.modules() if isinstance(each, nn.ModuleList))
    return list(next((each for each in lists if len(each) == model.config.num_hidden_layers), ()))


def compile_layers(layers: list[nn.Module], run: Callable[[int], Any]) -> None:
    """`run` runs the model on this many tokens."""
    torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
    for layer in layers:
        layer.forward = torch.compile(layer.forward, dynamic=False, options=OPTIONS)
    with hooked(layers, before=_mark_tokens):
        run(TRACED_TOKENS)


@contextmanager
def hooked(
    layers: list[nn.Module], before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> Iterator[None]:
    """The hooks get the keyword arguments too, and run outside the compiled code."""
    with ExitStack() as stack:
        for layer in layers:
            if before:
                stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            if after:
                stack.enter_context(layer.register_forward_hook(after, with_kwargs=True))
        yield


def _mark_tokens(*values: Any) -> None:
    """It looks into mappings of any class, since layers that share keys and values pass those in one."""
    for value in values:
        if isinstance(value, Mapping | tuple | list):
            _mark_tokens(*(value.values() if isinstance(value, Mapping) else value))
        elif isinstance(value, Tensor) and TRACED_TOKENS in value.shape:
            torch._dynamo.maybe_mark_dynamic(value, value.shape.index(TRACED_TOKENS))
