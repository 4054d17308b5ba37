"""Translates the metadata that all architectures share into arguments of a transformers configuration."""

from collections.abc import Mapping
from typing import Any

from inference.interface.errors import ModelError
from inference.weights.files import CPU
from inference.weights.gguf.file import TensorEntry

USE_UPSTREAM = "Run it on llama.cpp, and pass --upstream"
EMBEDDINGS = "token_embd.weight"
LONGROPE_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}
_SCALING_KEYS = {"type", "factor", "original_context_length", "finetuned", "yarn_log_multiplier", *_YARN.values()}

Config = dict[str, Any]


class Settings:
    """The keys under the architecture's name. Defaults are llama.cpp's, and a key with none is required."""

    def __init__(self, metadata: dict[str, Any], entries: Mapping[str, TensorEntry]) -> None:
        self._prefix, self.entries = f"{metadata['general.architecture']}.", entries
        own = (key for key in metadata if key.startswith(self._prefix))
        self._values = {key.removeprefix(self._prefix): metadata[key] for key in own}
        self.layers: int = self.get("block_count") - self.get("nextn_predict_layers", 0)
        self.hidden: int = self.get("embedding_length")
        self.heads: int = self.get("attention.head_count")
        self.head_size: int = self.get("attention.key_length", self.hidden // self.heads)

    def get(self, name: str, default: Any = None) -> Any:
        values = self._stored(name, default)
        if isinstance(values, list) and len(set(values)) != 1:
            raise ModelError(f"its {self._prefix}{name} differs from layer to layer. {USE_UPSTREAM}")
        return values[0] if isinstance(values, list) else values

    def take(self, name: str) -> Any:
        """For a key of RoPE that the architecture reads itself, and that `rope` would refuse."""
        value = self._stored(name, None)
        del self._values[name]
        return value

    def by_layer(self, name: str, default: Any = None) -> list[Any]:
        values = self._stored(name, default)
        return values[: self.layers] if isinstance(values, list) else [values] * self.layers

    def layer_types(self, period: int) -> list[str]:
        """Unless the file has a pattern, the last layer of each period is the one that has no window."""
        pattern = self._values.get("attention.sliding_window_pattern", period)
        if isinstance(pattern, int):
            pattern = [not pattern or (layer + 1) % pattern for layer in range(self.layers)]
        return ["sliding_attention" if slides else "full_attention" for slides in pattern]

    def common(self, varying: bool = False, partial_rope: bool = False) -> Config:
        """With `varying`, the widths may differ from layer to layer, and the first layer's are given."""
        if EMBEDDINGS not in self.entries:
            raise ModelError(f"it lacks the tensor {EMBEDDINGS}")
        if not self.get("attention.causal", True):
            raise ModelError(f"its attention is not causal, so it cannot generate. {USE_UPSTREAM}")
        rotated = self.get("rope.dimension_count", self.head_size)
        if rotated != self.head_size and not partial_rope:
            raise ModelError(f"it rotates {rotated} of a head's {self.head_size} dimensions. {USE_UPSTREAM}")
        width: Any = (lambda *arguments: self.by_layer(*arguments)[0]) if varying else self.get
        fraction = {"partial_rotary_factor": rotated / self.head_size} if partial_rope else {}
        return {
            "vocab_size": self.entries[EMBEDDINGS].shape[0],
            "hidden_size": self.hidden,
            "intermediate_size": width("feed_forward_length", self._values.get("expert_feed_forward_length")),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": width("attention.head_count_kv", self.heads),
            "head_dim": self.head_size,
            "max_position_embeddings": self.get("context_length"),
            "rms_norm_eps": self.get("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rope() | fraction,
            "tie_word_embeddings": "output.weight" not in self.entries,
            "attention_bias": "blk.0.attn_q.bias" in self.entries,
            "mlp_bias": "blk.0.ffn_up.bias" in self.entries,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }

    def multipliers(self) -> Config:
        """Granite's."""
        return {
            "logits_scaling": self.get("logit_scale"),
            "residual_multiplier": self.get("residual_scale", 0.0) or 1.0,
            "embedding_multiplier": self.get("embedding_scale", 0.0) or 1.0,
            "attention_multiplier": self.get("attention.scale", 0.0) or self.head_size**-0.5,
        }

    @property
    def original_length(self) -> int:
        """The context that the model had before its RoPE was scaled."""
        return int(self.get("rope.scaling.original_context_length", self.get("context_length")))

    def rope(self) -> Config:
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", 10000.0)}
        kind = self.get("rope.scaling.type", "linear")
        factor = self.get("rope.scaling.factor", self.get("rope.scale_linear", 0.0))
        is_long = all(name in self.entries for name in LONGROPE_FACTORS.values())
        self._check_rope(kind, is_long)
        original = {"original_max_position_embeddings": self.original_length}
        if is_long:
            tables = {key: self.entries[name].read(CPU) for key, name in LONGROPE_FACTORS.items()}
            rope |= {key: table.tolist() for key, table in tables.items()} | original
            rope["attention_factor"] = self.get("rope.scaling.attn_factor", 1.0)
            return rope | {"rope_type": "longrope", "factor": self.get("context_length") / self.original_length}
        if kind == "none" or factor in (0, 1):
            return rope
        if kind == "yarn":
            keys = {name: f"rope.scaling.{key}" for name, key in _YARN.items()}
            rope |= {name: self._values[key] for name, key in keys.items() if key in self._values} | original
            if multiplier := self.get("rope.scaling.yarn_log_multiplier", 0.0):
                rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        return rope | {"rope_type": kind, "factor": factor}

    def _check_rope(self, kind: str, is_long: bool) -> None:
        known = {f"rope.scaling.{key}" for key in [*_SCALING_KEYS, *["attn_factor"] * is_long]}
        changing = (key for key in self._values if key.startswith(("rope.scaling.", "rope.dimension_sections")))
        others = [self._prefix + key for key in changing if key not in known]
        if others or kind not in ("none", "linear", "longrope" if is_long else "yarn"):
            raise ModelError(f"it scales RoPE by {', '.join(others) or kind}, which Reins cannot read. {USE_UPSTREAM}")

    def _stored(self, name: str, default: Any) -> Any:
        if (value := self._values.get(name, default)) is None:
            raise ModelError(f"its metadata lacks {self._prefix}{name}")
        return value
