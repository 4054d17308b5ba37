"""Finds each of a skeleton's parameters among a checkpoint's tensors, by the conversions that transformers declares."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from inference.interface.errors import ModelError
from inference.kernels.quantized import Matrix, Parts
from inference.weights import checks, layouts
from inference.weights.files import Entry, Reader
from inference.weights.layouts import Fields
from inference.weights.quantization import USE_ANOTHER, Quantization
from inference.weights.source import StoredTensor

# For each of a converter's patterns, in their order, the weights that match it.
Sources = dict[str, list[Fields]]


class Matcher:
    """`weights` are by their names in the checkpoint of a text model."""

    def __init__(
        self, skeleton: Any, weights: dict[str, Fields], reader: Reader, quantization: Quantization | None
    ) -> None:
        self._skeleton, self._reader, self._quantization = skeleton, reader, quantization
        self._wanted: dict[str, Tensor] = skeleton.state_dict(keep_vars=True)
        self._direct: dict[str, Fields] = {}
        self.tensors: dict[str, StoredTensor] = {}
        self.unused: dict[str, Fields] = {}  # by their names after renaming
        self._match(weights)
        self._tie()

    def find_missing(self, optional: Iterable[str]) -> list[str]:
        """A parameter that the model or `optional` declares to be needless gets the values of a new model."""
        patterns = [*optional, *(self._skeleton._keys_to_ignore_on_load_missing or ())]
        found = {self._wanted[name] for name in self.tensors}
        head = getattr(self._skeleton.get_output_embeddings(), "weight", None)
        missing = []
        for name, empty in self._wanted.items():
            if empty in found:
                continue
            if empty is head or not any(re.search(pattern, name) for pattern in patterns):
                missing.append(name)
            elif empty.is_meta:
                self.tensors[name] = StoredTensor(tuple(empty.shape), partial(self._initial(name).to, copy=True))
        return missing

    def _initial(self, name: str) -> Tensor:
        path, _, own = name.rpartition(".")
        module = deepcopy(self._skeleton.get_submodule(path)).to_empty(device="cpu")
        self._skeleton._init_weights(module)
        return getattr(module, own).detach()

    def _match(self, weights: dict[str, Fields]) -> None:
        transforms = [*get_model_conversion_mapping(self._skeleton), *_expert_converters(self._skeleton)]
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in reversed(converters) for pattern in each.source_patterns}
        converted: dict[str, Sources] = defaultdict(lambda: defaultdict(list))
        for stored in sorted(weights, key=dot_natural_key):
            fields, prefix = weights[stored], self._skeleton.base_model_prefix
            name, pattern = rename_source_key(stored, renamings, converters, prefix, self._wanted)
            if name not in self._wanted and stored in self._wanted:
                name, pattern = stored, None
            if name not in self._wanted or name in self._direct:
                self.unused[name] = fields
            elif pattern:
                converted[name][pattern].append(fields)
            else:
                self._direct[name], self.tensors[name] = fields, self._whole(name, fields)
        for name, found in converted.items():
            converter = by_pattern[next(iter(found))]
            if name in self.tensors:
                raise ModelError(f"its files hold {name} both whole and in pieces. {checks.WRONG_CONFIG}")
            sources = {pattern: found[pattern] for pattern in converter.source_patterns if pattern in found}
            if _stacks_experts(converter) and not self._is_transposed(name):
                self.tensors[name] = self._experts(name, list(sources.values()))
            else:
                self.tensors |= self._converted(name, converter, sources)

    def _tie(self) -> None:
        """A tied parameter goes under its first name. Another name stays only if it is stored with other values."""
        firsts: dict[Tensor, str] = {}
        for name, empty in self._wanted.items():
            if (first := firsts.setdefault(empty, name)) == name or name not in self._direct:
                continue
            if first not in self.tensors:
                self._direct[first], self.tensors[first] = self._direct.pop(name), self.tensors.pop(name)
                continue
            own, other = self._direct[name], self._direct.get(first, {})
            if own.keys() == other.keys() and all(self._reader.are_equal(own[key], other[key]) for key in own):
                del self.tensors[name]

    def _whole(self, name: str, fields: Fields) -> StoredTensor:
        if entry := self._plain(fields):
            return StoredTensor(entry.shape, partial(self._reader.read, entry))
        layout = self._layout(fields)
        *experts, outputs, inputs = layout.shape
        if (is_transposed := self._is_transposed(name)) and not layout.has_own_axes:
            raise ModelError(f"{name} is quantized as a transpose, which Reins cannot read. {USE_ANOTHER}")
        shape = (*experts, inputs, outputs) if is_transposed else layout.shape
        return StoredTensor(shape, partial(self._read_parts, name, [[fields]]))

    def _experts(self, name: str, parts: list[list[Fields]]) -> StoredTensor:
        """Each part, such as the gate, has a weight for each expert."""
        shapes = [(len(part), *(self._plain(part[0]) or self._layout(part[0])).shape) for part in parts]
        is_alike = all(fields.keys() == part[0].keys() for part in parts for fields in part)
        if not is_alike or len({(shape[0], *shape[2:]) for shape in shapes}) > 1:
            raise ModelError(f"the experts of {name} are not all there, or not all stored alike. {USE_ANOTHER}")
        shape = shapes[0][0], sum(shape[1] for shape in shapes), *shapes[0][2:]
        return StoredTensor(shape, partial(self._read_parts, name, parts))

    def _read_parts(self, name: str, parts: list[list[Fields]], device: torch.device) -> Parts:
        return tuple(self._read_rows(name, part, device) for part in parts)

    def _read_rows(self, name: str, weights: list[Fields], device: torch.device) -> Matrix:
        names = weights[0].keys() - {"shape"}
        stacks = {field: self._reader.stack([each[field] for each in weights], device) for field in names}
        if self._quantization is None or self._plain(weights[0]):
            return stacks["weight"].flatten(0, 1)
        return layouts.decode(name, self._layout(weights[0]), stacks, self._quantization)

    def _converted(self, name: str, converter: Any, sources: Sources) -> Iterator[tuple[str, StoredTensor]]:
        """Runs the converter without values to learn its results, and again whenever one of them is read."""
        weights = [fields for each in sources.values() for fields in each]
        if not all(map(self._plain, weights)):
            yield from self._split(name, converter, sources)
            return

        def run(read: Any) -> dict[str, Tensor]:
            inputs = {pattern: [read(fields["weight"]) for fields in each] for pattern, each in sources.items()}
            return self._convert(name, converter, inputs)

        def read(target: str, device: torch.device) -> Tensor:
            return run(partial(self._reader.read, device=device))[target].clone()

        for target, empty in run(lambda entry: torch.empty(entry.shape, dtype=entry.dtype, device="meta")).items():
            yield target, StoredTensor(tuple(empty.shape), partial(read, target))

    def _split(self, name: str, converter: Any, sources: Sources) -> Iterator[tuple[str, StoredTensor]]:
        """A quantized matrix can only be cut between its rows.

        The converter is run on the rows' numbers, to find the cuts.
        """
        [(pattern, weights), *others], [operation, *later] = sources.items(), converter.operations
        is_cut = isinstance(operation, Chunk) or type(operation).__name__ == "Split"  # older releases lack Split
        if others or later or len(weights) > 1 or not is_cut or operation.dim:
            raise ModelError(f"{name} is quantized, and stored in an order that Reins cannot read. {USE_ANOTHER}")
        outputs, inputs = self._layout(weights[0]).shape

        def read(rows: Tensor, device: torch.device) -> Parts:
            return (self._read_rows(name, weights, device)[rows.to(device)],)

        for target, rows in self._convert(name, converter, {pattern: [torch.arange(outputs)]}).items():
            yield target, StoredTensor((len(rows), inputs), partial(read, rows))

    def _convert(self, name: str, converter: Any, inputs: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        converter = deepcopy(converter)
        converter.collected_tensors.update(inputs)
        results = converter.convert(name, model=self._skeleton, config=self._skeleton.config)
        return {target: each[0] if isinstance(each, list) else each for target, each in results.items()}

    def _plain(self, fields: Fields) -> Entry | None:
        """The tensor of a weight that is not quantized."""
        if fields.keys() != {"weight"}:
            return None
        if checks.is_packed(entry := fields["weight"]):
            raise ModelError(f"{entry.name} is stored as {checks.dtype_name(entry.dtype)}, but has no scales")
        return entry

    def _layout(self, fields: Fields) -> layouts.Layout:
        assert self._quantization is not None
        return layouts.find_layout(fields, self._quantization, self._reader)

    def _is_transposed(self, name: str) -> bool:
        module = self._skeleton.get_submodule(name.rpartition(".")[0])
        return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def _expert_converters(skeleton: Any) -> list[WeightConverter]:
    """Quantizers store each expert apart, also in the families whose own checkpoints stack them."""
    experts = [module for module in skeleton.modules() if hasattr(module, "is_transposed")]
    if not experts or any(each.is_transposed or not each.is_concatenated for each in experts):
        return []
    gate, up, down = (rf"\.experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(), Concatenate(dim=1)]),
        WeightConverter(down, ".experts.down_proj", [MergeModulelist()]),
    ]
