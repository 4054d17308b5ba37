"""A model in GGUF files, as a source of weights."""

import math
from functools import cached_property
from typing import Any

import torch
from gguf import LlamaFileType
from transformers import AutoConfig, GenerationConfig

from inference.models.fingerprints import Stamps, fingerprint_files
from inference.weights.checks import check_report
from inference.weights.files import CPU, Reader
from inference.weights.gguf.architectures import architecture_of
from inference.weights.gguf.blocks import WIDENED
from inference.weights.gguf.end_tokens import end_tokens
from inference.weights.gguf.file import FLOATS, read_header
from inference.weights.gguf.layout import Layout
from inference.weights.gguf.locating import GgufFiles
from inference.weights.gguf.settings import LONGROPE_FACTORS, USE_UPSTREAM, Settings
from inference.weights.gguf.tokenizer import read_tokenizer, tokenizer_fields
from inference.weights.source import Identity, Tensors, WeightSource

ROPE_FACTORS = "rope_freqs.weight"  # a divisor for each of RoPE's frequencies, in Llama 3 and Gemma 4
SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


class GgufModel(WeightSource):
    """If the model is split into several files, the first has the metadata."""

    def __init__(self, files: GgufFiles) -> None:
        self._files, self._stamps = files, Stamps(files.paths)
        reader = Reader(self._stamps)
        headers = [read_header(path, reader) for path in files.paths]
        self.metadata = headers[0][0]
        self._entries = {name: entry for _, entries in headers for name, entry in entries.items()}
        architecture = architecture_of(self.metadata)
        self.config = AutoConfig.for_model(**architecture.configure(Settings(self.metadata, self._entries)))
        self.config.dtype = FLOATS.get(self._main_kind(), torch.bfloat16)  # a quantized model is run like a 16-bit one
        self._layout = Layout(architecture, self.config, self._entries)
        if any(entry.kind not in FLOATS for entry in self._entries.values()):
            self.quantization = self._label()

    @cached_property
    def generation_config(self) -> Any:
        generation = GenerationConfig(eos_token_id=end_tokens(tokenizer_fields(self.metadata)))
        for key, name in SAMPLING.items():
            if (value := self.metadata.get(f"general.sampling.{key}")) is not None:
                setattr(generation, name, round(value, 6))  # it is stored in float32
        return generation

    def read_tokenizer(self) -> Any:
        return read_tokenizer(self.metadata)

    def identify(self) -> Identity:
        """A file's name is left out, because renaming it changes no answer."""
        parts = {str(number): path for number, path in enumerate(self._files.paths)}
        fingerprint = fingerprint_files(parts, ascii(self.metadata).encode())
        self._stamps.check()
        return Identity(fingerprint, self._files.commit, self._label())

    def tensors(self, skeleton: Any) -> Tensors:
        wanted = {name: tuple(each.shape) for name, each in skeleton.state_dict().items()}
        if self.config.tie_word_embeddings:
            del wanted["lm_head.weight"]
        names = {name: self._layout.names_of(name) for name in wanted}
        complete = (name for name in wanted if all(each in self._entries for each in names[name]))
        found = {name: self._layout.stored(name, wanted[name]) for name in complete}
        used = {ROPE_FACTORS, *LONGROPE_FACTORS.values(), *(each for own in names.values() for each in own)}
        report = {
            "unexpected_keys": [name for name in self._entries.keys() - used if not self._layout.is_spare(name)],
            "missing_keys": wanted.keys() - found.keys(),
            "mismatched_keys": [(name, t.shape, wanted[name]) for name, t in found.items() if t.shape != wanted[name]],
        }
        check_report(skeleton, report, is_quantized=False, wrong_config=USE_UPSTREAM)
        if factors := self._entries.get(ROPE_FACTORS):
            rotary = skeleton.model.rotary_emb  # Gemma's has other frequencies for the layers with a window
            (rotary.inv_freq if hasattr(rotary, "inv_freq") else rotary.full_attention_inv_freq).div_(factors.read(CPU))
        return found

    def count_bytes(self, skeleton: Any, dtype: torch.dtype) -> int:
        entries = (entry for name, entry in self._entries.items() if not self._layout.is_spare(name))
        bits = WIDENED | dict.fromkeys(FLOATS, 8 * dtype.itemsize)
        return int(sum(math.prod(e.shape) * bits[e.kind] / 8 if e.kind in bits else e.size for e in entries))

    def _label(self) -> str:
        """The name of the model's mix of types, as in "Q4_K_M"."""
        named = (each.name for each in LlamaFileType if each == self.metadata.get("general.file_type"))
        return self._files.label or next(named, "").partition("_")[2] or self._main_kind()

    def _main_kind(self) -> str:
        kinds = {entry.kind for entry in self._entries.values()}
        return max(sorted(kinds), key=lambda kind: sum(e.size for e in self._entries.values() if e.kind == kind))
