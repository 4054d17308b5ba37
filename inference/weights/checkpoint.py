"""A folder of safetensors or PyTorch files, as transformers and the quantizers save it."""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer

from inference.interface.card import GENERATE
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.models import checkpoint
from inference.models.fingerprints import Stamps
from inference.models.vision import Vision, read_vision
from inference.weights import checks, layouts, updates, wrappers
from inference.weights.files import Entry, Reader, read_entries
from inference.weights.matching import Matcher
from inference.weights.source import Identity, Tensors, WeightSource

DESCRIBING_FILES = ("config.json", "tokenizer.json")  # the small files that the fingerprint covers


class _Files(NamedTuple):
    entries: list[Entry]
    stamps: Stamps
    fingerprint: str


class Checkpoint(WeightSource):
    def __init__(self, folder: Path, options: EngineOptions, task: str = GENERATE) -> None:
        self._folder, self._options, self._task = folder, options, task
        self._small_files = Stamps(folder / name for name in DESCRIBING_FILES)
        self._whole = whole = checkpoint.read_config(folder, options)
        wrappers.require_text(whole)
        self._format = checks.check_description(folder, whole, options.trust_remote_code)
        self.quantization = self._format.name if self._format else None
        self.config, self.generation_config = whole, None
        if task == GENERATE:
            self.config = wrappers.find_text_config(whole, checks.read_index(folder))
            self.generation_config = checkpoint.read_generation_config(folder, whole)
        for config in (self.config, self.config.get_text_config()):
            vars(config).pop("quantization_config", None)

    def read_tokenizer(self, **settings: Any) -> Any:
        tokenizer = checkpoint.read_tokenizer(self._folder, self._options, **settings)
        self._small_files.check()
        return tokenizer

    def identify(self) -> Identity:
        commit = checkpoint.commit_of(self._options.model, self._folder)
        return Identity(self._files.fingerprint, commit, self.quantization)

    def count_bytes(self, skeleton: Any, dtype: torch.dtype) -> int:
        return self._format.count_bytes(skeleton, dtype) if self._format else super().count_bytes(skeleton, dtype)

    def tensors(self, skeleton: Any, needless: Iterable[str] = (), extra: Iterable[str] = ()) -> Tensors:
        """The checkpoint may lack the weights that match `needless`, and may hold others that match `extra`."""
        is_wrapped, reader = self.config is not self._whole, Reader(self._files.stamps)
        weights = self._weights()
        if is_wrapped:
            weights = {wrappers.text_name(name): fields for name, fields in weights.items()}
        matcher = Matcher(skeleton, weights, reader, self._format)
        missing = matcher.find_missing(needless)
        ignored = [*extra, *(skeleton._keys_to_ignore_on_load_unexpected or ())]
        unused = [
            name
            for name, fields in matcher.unused.items()
            if not any(re.search(pattern, name) for pattern in ignored)
            and not (is_wrapped and _is_beside_text(name, next(iter(fields.values()))))
            and not (self._format and _is_empty_bias(name, fields, reader))
        ]
        return self._checked(skeleton, matcher, unused, missing)

    def read_vision(self, tokenizer: Tokenizer) -> Vision | None:
        """Some checkpoints that were tuned on text keep the wrapper's config, and leave out its tower."""
        vision = read_vision(self._folder, self._whole, tokenizer)
        return vision if vision and self.has_tower else None

    @property
    def has_tower(self) -> bool:
        return any(wrappers.TOWER.search(each.name) for each in self._files.entries)

    def with_weights_in(self, folder: Path | None) -> "Checkpoint":
        if folder is None:
            return self
        updates.require_same_model(folder, (self._whole, self.config), self._format)
        other, loaded = copy.copy(self), _loaded_files(folder, None)
        stamps, entries = Stamps(loaded), {path: read_entries(path) for path in loaded}
        checks.check_entries(folder, entries, loaded, bool(self._format))
        other._files = _Files([entry for path in loaded for entry in entries[path]], stamps, "")
        return other

    def tower_tensors(self, skeleton: Any) -> Tensors:
        weights = {name: fields for name, fields in self._weights().items() if not wrappers.TEXT_MODEL.match(name)}
        matcher = Matcher(skeleton, weights, Reader(self._files.stamps), self._format)
        return self._checked(skeleton, matcher, [], matcher.find_missing(()))

    def _weights(self) -> dict[str, layouts.Fields]:
        entries = self._files.entries
        return layouts.group_fields(entries) if self._format else {each.name: {"weight": each} for each in entries}

    def _checked(self, skeleton: Any, matcher: Matcher, unused: list[str], missing: list[str]) -> Tensors:
        shapes = {name: tuple(each.shape) for name, each in skeleton.state_dict().items()}
        found = ((name, each.shape, shapes.get(name, ())) for name, each in matcher.tensors.items())
        report = {
            "unexpected_keys": unused,
            "missing_keys": missing,
            "mismatched_keys": [(name, stored, wanted) for name, stored, wanted in found if stored != wanted],
        }
        checks.check_report(skeleton, report, bool(self._format), self._cure(skeleton))
        # The tensors refer to the matcher. There is no cycle, so a mapped file is freed together with them.
        tensors, matcher.tensors = matcher.tensors, {}
        return tensors

    @cached_property
    def _files(self) -> _Files:
        """Every later read checks the stamps, so the fingerprint is that of the weights which were read."""
        folder = self._folder
        checkpoint.fetch_weights(self._options.model, folder)
        loaded = _loaded_files(folder, self._whole)
        stamps = Stamps(paths := dict.fromkeys([*checkpoint.weight_files(folder), *loaded]))
        entries = {path: read_entries(path) for path in paths}
        checks.check_entries(folder, entries, loaded, bool(self._format))
        fingerprint = checkpoint.fingerprint(folder, paths)
        stamps.check()
        self._small_files.check()
        by_name = {entry.name: entry for path in loaded for entry in entries[path]}
        return _Files(list(by_name.values()), stamps, fingerprint)

    def _cure(self, skeleton: Any) -> str:
        [saved, *_] = self._whole.architectures or ["ForCausalLM"]
        if self._task != GENERATE or re.search("CausalLM|LMHead|ConditionalGeneration", saved):
            return checks.WRONG_CONFIG
        return f"It was saved as {saved}, which does not generate text. To embed with it, pass --task embed"


def _loaded_files(folder: Path, config: Any) -> list[Path]:
    """The files that hold the model, chosen as transformers does. A folder may have others."""
    own = getattr(config, "transformers_weights", None)
    for name in filter(None, (own, "model.safetensors", "pytorch_model.bin")):
        if (folder / name).is_file() and not name.endswith(".json"):
            return [folder / name]
        if shards := sorted(set(checks.read_index(folder, [name.removesuffix(".index.json")]).values())):
            if lacking := [shard for shard in shards if not (folder / shard).is_file()]:
                raise ModelError(f"it lacks {lacking[0]}, which its index names; download it again")
            return [folder / shard for shard in shards]
    found = checkpoint.weight_files(folder)[0].name
    raise ModelError(f"it has {found}, but no model.safetensors and no index of shards. {checkpoint.USE_HF_FORMAT}")


def _is_beside_text(name: str, entry: Entry) -> bool:
    """Whether a wrapper's tensor belongs to one of its other models."""
    is_text = wrappers.TEXT_MODEL.match(entry.name) or re.match(r"(model\.layers|lm_head)\.", name)
    return not is_text and not checks.ADAPTER_TENSORS.search(name)


def _is_empty_bias(name: str, fields: layouts.Fields, reader: Reader) -> bool:
    """AutoGPTQ stored a bias of zeros for each layer that has none."""
    return name.endswith(".bias") and not any(reader.read(entry).any() for entry in fields.values())
