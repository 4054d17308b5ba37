"""Extracts the weights of a transformers model of the Llama family, for the fused paths."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inference.kernels.attention import AttentionParams, LayerShape
from inference.models.checkpoint import configured_window

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: Tensor | None  # [query + key heads, size]
    rotates: bool
    params: AttentionParams
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


def is_llama(source: Any) -> bool:
    config = source.config
    return (
        config.model_type in FAMILIES
        and type(source).__module__.startswith("transformers.models.")
        and config.hidden_act == "silu"
        and getattr(config, "quantization_config", None) is None
    )


def layer_shapes(source: Any) -> list[LayerShape]:
    size = source.model.layers[0].self_attn.head_dim
    return [LayerShape(source.config.num_key_value_heads, size, size)] * len(source.model.layers)


def take_layers(source: Any) -> Iterator[Layer]:
    """Removes each layer from `source` as it merges the layer's projections, so that no weight is held twice."""
    config = source.config
    for index in range(len(source.model.layers)):
        layer = source.model.layers.pop(0)
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = None
        if hasattr(attention, "q_norm"):
            query = norm_weight(attention.q_norm).expand(config.num_attention_heads, -1)
            head_norms = torch.cat((query, norm_weight(attention.k_norm).expand(config.num_key_value_heads, -1)))
        yield Layer(
            attention_norm=norm_weight(layer.input_layernorm),
            qkv=_merge(attention.q_proj, attention.k_proj, attention.v_proj),
            head_norms=head_norms,
            rotates=bool(getattr(attention, "use_rope", True)),
            params=AttentionParams(attention.scaling, configured_window(config, index)),
            output=_merge(attention.o_proj),
            mlp_norm=norm_weight(layer.post_attention_layernorm),
            gate_up=_merge(mlp.gate_proj, mlp.up_proj),
            down=_merge(mlp.down_proj),
        )


def norm_weight(norm: Any) -> Tensor:
    return norm.weight.detach().to(torch.float32, copy=True)


def angle_table(rotary: Any, length: int, device: torch.device) -> Tensor:
    """RoPE's float32 [length + 1, head size]: each position's cosines, then its sines. The last row is no rotation."""
    cos, sin = rotary(torch.empty(0, device=device), torch.arange(length, device=device)[None])
    cos, sin = cos[0].chunk(2, dim=1)[0], sin[0].chunk(2, dim=1)[0]
    identity = torch.cat((torch.ones_like(cos[:1]), torch.zeros_like(sin[:1])), dim=1)
    return torch.cat((torch.cat((cos, sin), dim=1), identity))


def _merge(*parts: Any) -> Linear:
    bias = None if parts[0].bias is None else torch.cat([part.bias.detach() for part in parts])
    return Linear(torch.cat([part.weight.detach() for part in parts]), bias)
