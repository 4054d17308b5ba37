"""Takes over a model's attention through transformers' AttentionInterface, and learns what each layer needs of it."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from inference.kernels.interface import AttentionSpec, CacheSpec
from inference.layers import ops
from inference.layers.skeleton import refusal

IMPLEMENTATION = "reins_paged"
# The tensors that a model may hand to its attention function: the sinks, and some that attention has no use for.
KNOWN_TENSORS = frozenset({"s_aux", "position_ids", "cache_position", "logits_to_keep"})


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """queries, keys, values: [1, heads, tokens, size]. Returns [1, tokens, heads, size]."""
    if probe := options.pop("reins_probe", None):
        return probe.inspect(module, queries, keys, values, options | {"attention_mask": attention_mask}), None
    # Some families compute queries and keys in float32.
    queries, keys, values = (each[0].transpose(0, 1).to(values.dtype) for each in (queries, keys, values))
    return ops.attend(queries.contiguous(), keys, values)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


class Probe:
    """A model that is called with `reins_probe` hands each layer's attention to this, which notes its features."""

    def __init__(self, model: Any) -> None:
        self.specs: list[AttentionSpec] = []
        self.sinks: list[tuple[Tensor, Tensor]] = []  # those of `specs`, each with the parameter that it copies
        self._model = model
        self._inputs: list[tuple[Tensor, Tensor]] = []

    def inspect(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        config, name = self._model.config, type(self._model).__name__
        if extra := [key for key, value in options.items() if torch.is_tensor(value) and key not in KNOWN_TENSORS]:
            raise refusal(name, f"its attention needs {', '.join(extra)}")
        if False in (options.get("is_causal"), getattr(module, "is_causal", None), getattr(config, "is_causal", None)):
            raise refusal(name, "its attention is not causal")
        layer = getattr(module, "layer_idx", None)
        window = options.get("sliding_window") or self._masked_window(len(self.specs) if layer is None else layer)
        cache, sinks = CacheSpec(keys.shape[1], keys.shape[3], values.shape[3], window), options.get("s_aux")
        earlier = zip(self._inputs, self.specs, strict=True)
        same = [own[0] is keys and own[1] is values and spec.cache == cache for own, spec in earlier]
        self._inputs.append((keys, values))
        self.specs.append(
            AttentionSpec(
                heads=queries.shape[1],
                cache=cache,
                scale=options.get("scaling") or queries.shape[3] ** -0.5,
                softcap=options.get("softcap"),
                sinks=None if sinks is None else sinks.detach().float(),
                shares=same.index(True) if any(same) else None,
            )
        )
        if (copy := self.specs[-1].sinks) is not None:
            self.sinks.append((copy, sinks.detach()))  # type: ignore[union-attr]
        return values.new_zeros(1, queries.shape[2], queries.shape[1], values.shape[3])

    def _masked_window(self, layer: int) -> int | None:
        """The window that the model would build into this layer's attention mask."""
        config, source = self._model.config, sys.modules[type(self._model).__module__]
        # Some checkpoints carry a window that their architecture ignores.
        if source.__name__.startswith("transformers.") and not hasattr(source, "create_sliding_window_causal_mask"):
            return None
        kinds = getattr(config, "layer_types", None)
        if kinds and kinds[layer] != "sliding_attention":
            return None
        return getattr(config, "sliding_window", None) or None
