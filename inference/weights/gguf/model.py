"""Translates a GGUF model's metadata and tensors into the configuration and the weights of a transformers model."""

import math
import re
from functools import cached_property, partial
from typing import Any

import torch
from gguf import LlamaFileType
from transformers import AutoConfig, GenerationConfig

from inference.interface.errors import ModelError
from inference.kernels.quantized import Parts, as_float32
from inference.models import checkpoint
from inference.weights.checks import check_report
from inference.weights.gguf.file import FLOATS, TensorEntry, read_header
from inference.weights.gguf.locating import GgufFiles
from inference.weights.gguf.tokenizer import end_tokens, read_tokenizer
from inference.weights.source import Identity, StoredTensor, Tensors, WeightSource

ARCHITECTURES = ("llama", "qwen2", "qwen3", "smollm3")
PERMUTED = ("llama", "smollm3")  # llama.cpp rotates neighbouring dimensions of these, and not the halves of a head
ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's divisor for each of RoPE's frequencies
USE_UPSTREAM = "Run it on llama.cpp, and pass --upstream"
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


class GgufModel(WeightSource):
    """Reads only the headers. `paths` has several files if the model is split, and the first has the metadata."""

    def __init__(self, files: GgufFiles) -> None:
        self._files, headers = files, [read_header(path) for path in files.paths]
        self.metadata = headers[0][0]
        self._architecture = self.metadata.get("general.architecture")
        if self._architecture not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise ModelError(
                f"its architecture is {self._architecture}, and Reins runs GGUF of {known}. {USE_UPSTREAM}"
            )
        if self.metadata.get("general.type", "model") != "model":
            raise ModelError(f"it is not a whole model, since its general.type is {self.metadata['general.type']}")
        self._entries = {name: entry for _, entries in headers for name, entry in entries.items()}
        self._rope_factors = self._entries.pop(ROPE_FACTORS, None)
        self.config = self._read_config()
        if any(entry.kind not in FLOATS for entry in self._entries.values()):
            self.quantization = self._label()

    @cached_property
    def generation_config(self) -> Any:
        generation = GenerationConfig(eos_token_id=end_tokens(self.metadata))
        for key, name in SAMPLING.items():
            if (value := self.metadata.get(f"general.sampling.{key}")) is not None:
                setattr(generation, name, round(value, 6))  # it is stored in float32
        return generation

    def read_tokenizer(self) -> Any:
        return read_tokenizer(self.metadata)

    def identify(self) -> Identity:
        """A file's name is left out, because renaming it changes no answer."""
        parts = {str(number): path for number, path in enumerate(self._files.paths)}
        fingerprint = checkpoint.fingerprint_files(parts, ascii(self.metadata).encode())
        return Identity(fingerprint, self._files.commit, self._label())

    def tensors(self, skeleton: Any) -> Tensors:
        found = {_rename(name): self._stored(name, entry) for name, entry in self._entries.items()}
        wanted = {name: tuple(each.shape) for name, each in skeleton.named_parameters()}
        both = ((name, found[name].shape, wanted[name]) for name in wanted.keys() & found.keys())
        report = {
            "unexpected_keys": found.keys() - wanted.keys(),
            "missing_keys": wanted.keys() - found.keys(),
            "mismatched_keys": [(name, stored, shape) for name, stored, shape in both if stored != shape],
        }
        check_report(skeleton, report, is_quantized=False, wrong_config=USE_UPSTREAM)
        if self._rope_factors:
            skeleton.model.rotary_emb.inv_freq /= as_float32(self._rope_factors.read(torch.device("cpu")))
        return found

    def count_bytes(self, skeleton: Any, dtype: torch.dtype) -> int:
        sizes = (math.prod(e.shape) * dtype.itemsize if e.kind in FLOATS else e.size for e in self._entries.values())
        return sum(sizes)

    def _label(self) -> str:
        """The name of its mix of types, as in "Q4_K_M"."""
        named = (each.name for each in LlamaFileType if each == self.metadata.get("general.file_type"))
        return self._files.label or next(named, "").partition("_")[2] or self._main_kind()

    def _main_kind(self) -> str:
        kinds = {entry.kind for entry in self._entries.values()}
        return max(sorted(kinds), key=lambda kind: sum(e.size for e in self._entries.values() if e.kind == kind))

    def _read_config(self) -> Any:
        if experts := self._setting("expert_count", 0):
            raise ModelError(f"it is a mixture of {experts} experts, which Reins cannot run from GGUF. {USE_UPSTREAM}")
        if "token_embd.weight" not in self._entries:
            raise ModelError("it lacks the tensor token_embd.weight")
        hidden, heads = self._setting("embedding_length"), self._setting("attention.head_count")
        size = self._setting("attention.key_length", hidden // heads)
        if (rotated := self._setting("rope.dimension_count", size)) != size:
            raise ModelError(f"it rotates {rotated} of a head's {size} dimensions, and not all. {USE_UPSTREAM}")
        config = AutoConfig.for_model(
            self._architecture,
            vocab_size=self._entries["token_embd.weight"].shape[0],
            hidden_size=hidden,
            intermediate_size=self._setting("feed_forward_length"),
            num_hidden_layers=self._setting("block_count"),
            num_attention_heads=heads,
            num_key_value_heads=self._setting("attention.head_count_kv", heads),
            head_dim=size,
            max_position_embeddings=self._setting("context_length"),
            rms_norm_eps=self._setting("attention.layer_norm_rms_epsilon"),
            rope_parameters=self._read_rope(),
            tie_word_embeddings="output.weight" not in self._entries,
            attention_bias="blk.0.attn_q.bias" in self._entries,
            mlp_bias="blk.0.ffn_up.bias" in self._entries,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        )
        config.dtype = FLOATS.get(self._main_kind(), torch.bfloat16)  # a quantized model is run like a 16-bit one
        return config

    def _read_rope(self) -> dict[str, Any]:
        rope = {"rope_type": "default", "rope_theta": self._setting("rope.freq_base", 10000.0)}
        kind = self._setting("rope.scaling.type", "linear")
        factor = self._setting("rope.scaling.factor", self._setting("rope.scale_linear", 0.0))
        prefix, known = (
            f"{self._architecture}.rope.scaling.",
            ("type", "factor", "original_context_length", "finetuned"),
        )
        others = [key for key in self.metadata if key.startswith(prefix) and key.removeprefix(prefix) not in known]
        if others or kind not in ("none", "linear", "yarn"):
            raise ModelError(f"it scales RoPE by {', '.join(others) or kind}, which Reins cannot read. {USE_UPSTREAM}")
        if kind == "none" or factor in (0, 1):
            return rope
        if kind == "yarn":
            length = self._setting("rope.scaling.original_context_length", self._setting("context_length"))
            rope["original_max_position_embeddings"] = length
        return rope | {"rope_type": kind, "factor": factor}

    def _setting(self, name: str, default: Any = None) -> Any:
        key = f"{self._architecture}.{name}"
        if (value := self.metadata.get(key, default)) is None:
            raise ModelError(f"its metadata lacks {key}")
        if isinstance(value, list):
            raise ModelError(f"its {key} differs from layer to layer. {USE_UPSTREAM}")
        return value

    def _stored(self, name: str, entry: TensorEntry) -> StoredTensor:
        is_permuted = self._architecture in PERMUTED and re.search(r"\.attn_[qk]\.", name)
        return StoredTensor(entry.shape, partial(_read, entry, self.config.head_dim if is_permuted else 0))


def _rename(name: str) -> str:
    """A name that is not known stays as it is, and is then refused as a tensor that would be ignored."""
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    if not found or found[2] not in MODULES:
        return name
    return f"{f'model.layers.{found[1]}.' if found[1] else ''}{MODULES[found[2]]}.{found[3]}"


def _read(entry: TensorEntry, head_size: int, device: torch.device) -> torch.Tensor | Parts:
    """With a `head_size`, it puts each head's even rows before its odd ones."""
    matrix = entry.read(device)
    if head_size:
        matrix = matrix[torch.arange(entry.shape[0]).view(-1, head_size // 2, 2).transpose(1, 2).flatten()]
    return matrix if isinstance(matrix, torch.Tensor) else (matrix,)
