"""Finds where each of transformers' linear layers lies among the products that have taken their place."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor, nn

from inference.kernels.adapters import LowRank, Segment
from inference.layers.linear import Linear, MergedPart


class Site(NamedTuple):
    """A product that adapters can add to."""

    run: Any  # the module that has the product
    segments: range  # their numbers
    widest: int  # of those segments


class _Place(NamedTuple):
    """The part of a layer that one product computes."""

    number: int
    run: Any
    outputs: range  # among the product's
    first: int  # the layer's output that it starts with


class Sites:
    """`body` is the decoder of a filled model, and `name` is its path."""

    def __init__(self, name: str, body: nn.Module) -> None:
        self.shapes: dict[str, tuple[int, int]] = {}  # each layer's outputs and inputs, by its path
        self.by_handle: dict[int, Site] = {}
        self.runs: list[Any] = []  # the module of each segment
        self._places: dict[str, list[_Place]] = {}
        for linear, layers in _linears(name, body).items():
            self.shapes |= {path: (len(outputs), linear.inputs) for path, outputs in layers.items()}
            runs: list[Any] = list(linear.runs)
            for run, start in zip(runs, accumulate((run.outputs for run in runs), initial=0), strict=False):
                self._add(run, start, layers)

    def place(self, pairs: Mapping[str, LowRank]) -> list[Segment]:
        """Cuts an adapter's layers into segments, whose inputs are in the order in which their product reads them."""
        segments = []
        for path, (down, up) in pairs.items():
            for number, run, outputs, first in self._places[path]:
                ordered = down if run.order is None else down[:, run.order[0].cpu()]
                segments.append(Segment(number, outputs, LowRank(ordered, up[first : first + len(outputs)])))
        return sorted(segments, key=lambda segment: segment.number)

    def at(self, handle: int, inputs: Tensor, tokens: int) -> Site:
        """The product that a step of this many tokens is computing."""
        if len(inputs) != tokens:
            raise ValueError("a linear layer takes several rows of each token, so its adapters cannot be told apart")
        return self.by_handle[handle]

    def _add(self, run: Any, start: int, layers: dict[str, range]) -> None:
        """The product computes the outputs of its Linear from `start` on."""
        first, widest = len(self.runs), 0
        for path, outputs in layers.items():
            if own := range(max(outputs.start - start, 0), min(outputs.stop - start, run.outputs)):
                place = _Place(len(self.runs), run, own, start + own.start - outputs.start)
                self._places.setdefault(path, []).append(place)
                self.runs.append(run)
                widest = max(widest, len(own))
        self.by_handle[int(run.handle)] = Site(run, range(first, len(self.runs)), widest)


def _linears(name: str, body: nn.Module) -> dict[Linear, dict[str, range]]:
    """The outputs that each layer has in the Linear that computes it."""
    found: dict[Linear, dict[str, range]] = {}
    for path, module in _layers(name, body):
        if isinstance(module, MergedPart):
            start, size = sum(module.merged.sizes[: module.index]), module.merged.sizes[module.index]
            found.setdefault(module.merged.linear, {})[path] = range(start, start + size)
        else:
            found[module] = {path: range(sum(run.outputs for run in module.runs))}
    return found


def _layers(path: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    if isinstance(module, Linear | MergedPart):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _layers(f"{path}.{name}", child)
