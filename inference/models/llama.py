"""The weights of a model of the Llama family, in the form that every fused path is built from.

A fused path's constructor takes a `Weights`. `weights_of` makes one of a whole transformers model, and `streaming`
makes one that reads and quantizes each layer only when it is asked for.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inference.kernels.attention import AttentionParams, LayerShape
from inference.kernels.quantized import Matrix
from inference.models.checkpoint import configured_window

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


class Linear(NamedTuple):
    """A linear layer, or several that read the same input: Q, K and V, or the gate and `up`.

    If none of them is quantized, `weight` is one Tensor of [outputs, inputs]. Otherwise it is a tuple with a part for
    each layer, in the order of their outputs. The parts may differ in type, and some of them may be Tensors.
    """

    weight: Tensor | tuple[Matrix, ...]
    bias: Tensor | None  # for all the outputs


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


@dataclass(frozen=True)
class Weights:
    """Every tensor is on `device`. Norms are in float32, and biases and unquantized matrices are in `dtype`.

    A QuantizedMatrix takes a byte for each weight. So a fused path packs each layer before it takes the next, and keeps
    no reference to this object. It must take all of the layers, because the check at start-up is computed as they pass.
    """

    source: Any  # the transformers model, which lacks its layers' weights if they are streamed
    dtype: torch.dtype  # of the activations and the KV cache
    device: torch.device
    is_quantized: bool  # whether any matrix is. Some others may still be Tensors
    layer_shapes: list[LayerShape]
    embeddings: Matrix  # [vocabulary, hidden]
    layers: Iterator[Layer]  # can be read once
    norm: Tensor
    head: Linear  # has one part

    @property
    def config(self) -> Any:
        return self.source.config

    @property
    def rotary(self) -> Any:
        """The argument for `angle_table`."""
        return self.source.model.rotary_emb

    @property
    def is_tied(self) -> bool:
        """Whether the head's matrix is the embeddings, which should then be held only once."""
        return self.source.lm_head.weight is self.source.model.embed_tokens.weight


def weights_of(source: Any) -> Weights:
    """Takes a whole transformers model. Reading the layers removes them from it, so that no weight is held twice."""
    return assemble(source, take_layers(source), source.dtype, source.device, is_quantized=False)


def assemble(
    source: Any, layers: Iterator[Layer], dtype: torch.dtype, device: torch.device, is_quantized: bool
) -> Weights:
    """Takes all but the layers from `source`."""
    embeddings, norm = source.model.embed_tokens.weight, norm_weight(source.model.norm)
    head = _merge(source.lm_head, copy=False)
    return Weights(source, dtype, device, is_quantized, layer_shapes(source), embeddings, layers, norm, head)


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
    modules = source.model.layers
    return convert_layers((modules.pop(0) for _ in range(len(modules))), source.config)


def convert_layers(modules: Iterable[Any], config: Any) -> Iterator[Layer]:
    """Takes transformers' decoder layers, and merges the projections of each."""
    for index, layer in enumerate(modules):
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


def _merge(*parts: Any, copy: bool = True) -> Linear:
    bias = None if parts[0].bias is None else torch.cat([part.bias.detach() for part in parts])
    weights = tuple(part.weight for part in parts)
    if not all(isinstance(weight, Tensor) for weight in weights):
        return Linear(weights, bias)
    # A head is not copied, because it may be the embeddings.
    return Linear(torch.cat([weight.detach() for weight in weights]) if copy else weights[0].detach(), bias)
