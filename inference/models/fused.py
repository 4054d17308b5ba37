"""The Llama family, with merged QKV and gate/up weights, on whichever kernels suit the device."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.batch import Batch
from inference.cache import LayerCache, LayerShape
from inference.kernels.attention import AttentionRule
from inference.kernels.cpu import CpuKernels
from inference.kernels.plain import Linear, TorchKernels
from inference.models.windows import configured_window

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


def can_fuse(source: Any) -> bool:
    config = source.config
    return (
        config.model_type in FAMILIES
        and type(source).__module__.startswith("transformers.models.")
        and config.hidden_act == "silu"
        and getattr(config, "quantization_config", None) is None
    )


def best_kernels(source: Any, device: torch.device) -> TorchKernels:
    sizes = source.model.layers[0].self_attn.head_dim, source.config.hidden_size, source.config.intermediate_size
    return CpuKernels() if device.type == "cpu" and CpuKernels.supports(source.dtype, *sizes) else TorchKernels()


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: Tensor | None  # [query + key heads, size]
    rotates: bool
    rule: AttentionRule
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class FusedModel:
    def __init__(self, source: Any, device: torch.device, kernels: TorchKernels) -> None:
        """Takes the weights out of `source`, a transformers model, a layer at a time, so that they are held once."""
        self.description = f"fused path, {kernels.name}"
        self.dtype: torch.dtype = source.dtype
        self.device = device
        self._kernels = kernels
        self._config = source.config
        self._head_size: int = source.model.layers[0].self_attn.head_dim
        self._embeddings = source.model.embed_tokens.weight.detach().to(device, copy=True)
        self._rotary = source.model.rotary_emb.to(device)
        self._norm = self._norm_weight(source.model.norm)
        tied = source.lm_head.weight is source.model.embed_tokens.weight
        self._head = kernels.linear(self._embeddings, None) if tied else self._merge(source.lm_head)
        self._layers: list[Layer] = []
        while source.model.layers:
            self._layers.append(self._fuse(source.model.layers.pop(0), len(self._layers)))
        shape = LayerShape(self._config.num_key_value_heads, self._head_size, self._head_size)
        self.layer_shapes = [shape] * len(self._layers)

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        kernels, eps, tokens = self._kernels, self._config.rms_norm_eps, len(batch.tokens)
        update = F.embedding(batch.tokens, self._embeddings)  # [tokens, hidden]
        residual = torch.zeros_like(update, dtype=torch.float32)
        cos, sin = (t[0, :, : self._head_size // 2].contiguous() for t in self._rotary(residual, batch.positions[None]))
        for layer, stored in zip(self._layers, cache, strict=True):
            qkv = layer.qkv(kernels.add_and_norm(residual, update, layer.attention_norm, eps))
            qkv = qkv.view(tokens, -1, self._head_size)
            if layer.head_norms is not None:
                heads = qkv[:, : len(layer.head_norms)]
                heads.copy_(F.rms_norm(heads.float(), (self._head_size,), eps=eps) * layer.head_norms)
            cosines, sines = (cos, sin) if layer.rotates else (torch.ones_like(cos), torch.zeros_like(sin))
            queries = kernels.rotate_and_store(qkv, cosines, sines, stored, batch.slots)
            update = layer.output(kernels.attend(queries, stored, batch, layer.rule).view(tokens, -1))
            update = layer.down(
                kernels.gate(layer.gate_up(kernels.add_and_norm(residual, update, layer.mlp_norm, eps)))
            )
        rows = batch.sampled_rows
        if not len(rows):
            return update.new_empty(0, self._config.vocab_size)
        return self._head(kernels.add_and_norm(residual[rows], update[rows], self._norm, eps))

    def _fuse(self, layer: Any, index: int) -> Layer:
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = None
        if hasattr(attention, "q_norm"):
            query = self._norm_weight(attention.q_norm).expand(self._config.num_attention_heads, -1)
            key = self._norm_weight(attention.k_norm).expand(self._config.num_key_value_heads, -1)
            head_norms = torch.cat((query, key))
        return Layer(
            attention_norm=self._norm_weight(layer.input_layernorm),
            qkv=self._merge(attention.q_proj, attention.k_proj, attention.v_proj),
            head_norms=head_norms,
            rotates=bool(getattr(attention, "use_rope", True)),
            rule=AttentionRule(attention.scaling, configured_window(self._config, index)),
            output=self._merge(attention.o_proj),
            mlp_norm=self._norm_weight(layer.post_attention_layernorm),
            gate_up=self._merge(mlp.gate_proj, mlp.up_proj),
            down=self._merge(mlp.down_proj),
        )

    def _merge(self, *parts: Any) -> Linear:
        weight = torch.cat([part.weight.detach().to(self.device) for part in parts])
        bias = None if parts[0].bias is None else torch.cat([part.bias.detach().to(self.device) for part in parts])
        return self._kernels.linear(weight, bias)

    def _norm_weight(self, norm: Any) -> Tensor:
        return norm.weight.detach().to(self.device, torch.float32, copy=True)
