"""The states of recurrent layers, and their two operators in plain torch, one token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from inference.kernels.interface import StateSpec
from inference.scheduler.metadata import NO_SAVE, BatchMetadata


class States:
    """float32 [slots, elements], where a slot has the state of every layer. The memory starts uninitialised."""

    def __init__(self, specs: list[StateSpec], slots: int, device: torch.device) -> None:
        sizes = [spec.elements for spec in specs]
        self.slots = torch.empty(slots, sum(sizes), device=device)
        self.layers = self.slots.split(sizes, dim=1) if specs else ()

    def restore(self, restores: list[tuple[int, int]]) -> None:
        for saved, own in restores:
            self.slots[own].copy_(self.slots[saved])


class PlainRecurrence:
    """Serves one step. Each call is for the model's next layer."""

    def __init__(self, states: States, batch: BatchMetadata) -> None:
        self._layers, self._batch = iter(states.layers), batch

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The state is the last few inputs."""
        out, taps = inputs.new_empty(inputs.shape), weight.float().T
        for row, state in self._walk(len(taps) - 1, inputs.shape[1]):
            window = torch.cat((state, inputs[row : row + 1]))
            out[row] = (window * taps).sum(dim=0) + (0 if bias is None else bias)
            state.copy_(window[1:])
        return out

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor, delta: bool) -> Tensor:
        """The state is a matrix for each head, which maps keys to values."""
        out, (_, heads, size), factors = values.new_empty(values.shape), values.shape, decays.exp()[:, :, None, None]
        queries, keys = (each.repeat_interleave(heads // keys.shape[1], dim=1)[:, :, None] for each in (queries, keys))
        for row, state in self._walk(heads, keys.shape[3], size):
            state *= factors[row]
            change = values[row, :, None].float() - (keys[row] @ state if delta else 0)
            state.baddbmm_(keys[row].mT, change * rates[row, :, None, None])
            out[row] = (queries[row] @ state)[:, 0]
        return out

    def _walk(self, *shape: int) -> Iterator[tuple[int, Tensor]]:
        """Gives each token's row, with the state before it."""
        slots, batch = next(self._layers)[:, : torch.Size(shape).numel()].unflatten(1, shape), self._batch
        for first, length, slot in batch.state_spans.tolist():
            state = slots[slot] if batch.positions[first] else slots[slot].zero_()
            for row in range(first, first + length):
                if batch.saves[row] != NO_SAVE:
                    slots[batch.saves[row]] = state
                yield row, state
