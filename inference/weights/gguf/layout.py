"""Finds each of a transformers model's weights among a GGUF file's tensors, and undoes what the converter did to it."""

import math
import re
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from inference.interface.errors import ModelError
from inference.kernels.quantized import Parts
from inference.weights.gguf import hybrids
from inference.weights.gguf.architectures import Architecture
from inference.weights.gguf.file import FLOATS, TensorEntry, decode
from inference.weights.gguf.settings import USE_UPSTREAM
from inference.weights.source import StoredTensor

_PROJECTIONS = ("gate", "up", "down")
# GGUF's names for each module. Several are the parts of one matrix, in order.
MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in ("q", "k", "v", "qkv")},
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks",
    "post_self_attn_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    **dict.fromkeys(("post_feedforward_layernorm", "post_mlp_layernorm"), "post_ffw_norm"),
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in _PROJECTIONS},
    "mlp.gate_up_proj": "ffn_up",
    # Mixtures of experts
    **dict.fromkeys(("mlp.gate", "mlp.router", "router.proj", "block_sparse_moe.router"), "ffn_gate_inp"),
    "experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
    **{f"mlp.shared_expert{s}.{each}_proj": f"ffn_{each}_shexp" for each in _PROJECTIONS for s in ("", "s")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.input_linear": "ffn_gate_shexp ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    # Gemma 4
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "layer_scalar": "layer_output_scale",
    **hybrids.MODULES,
}
# Granite's shared MLP is a plain one if there are no experts.
WITHOUT_EXPERTS = {"shared_mlp.input_linear": "ffn_gate ffn_up", "shared_mlp.output_linear": "ffn_down"}
# Whole names, for the tensors that are neither a module's weight nor its bias.
TENSORS = {
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    **hybrids.TENSORS,
}
_NAME = re.compile(
    r"(?:model\.layers\.(?P<layer>\d+)\.)?(?:\w+\.(?=experts\.))?(?P<own>.+?)(?P<role>[._]bias|\.weight)?"
)


class Layout:
    def __init__(self, architecture: Architecture, config: Any, entries: Mapping[str, TensorEntry]) -> None:
        self._architecture, self._config, self._entries = architecture, config, entries
        self._modules = MODULES | {"post_attention_layernorm": architecture.post_attention_norm}
        if not getattr(config, "num_local_experts", 0):
            self._modules |= WITHOUT_EXPERTS

    def names_of(self, name: str) -> list[str]:
        """GGUF's names for a tensor of transformers' model. The file may lack them."""
        found = _NAME.fullmatch(name)
        assert found
        block, role = f"blk.{found['layer']}." if found["layer"] else "", (found["role"] or ".weight")[1:]
        if whole := TENSORS.get(found["own"] + (found["role"] or "")):
            return [block + whole]
        fused = f"{block}ffn_gate_up_exps.{role}"
        if found["own"] == "experts.gate_up_proj" and fused in self._entries and not self._alternates(name):
            return [fused]
        return [f"{block}{each}.{role}" for each in self._modules.get(found["own"], found["own"]).split()]

    def is_spare(self, name: str) -> bool:
        """Whether a tensor of the file has no effect on the next token. It may belong to a layer that predicts more
        tokens, or make the keys and values of a layer that reads another's."""
        if not (found := re.match(r"blk\.(\d+)\.(attn_[kv])?", name)):
            return False
        shared = getattr(self._config, "num_kv_shared_layers", 0) if found[2] else 0
        return bool(int(found[1]) >= self._config.num_hidden_layers - shared)

    def stored(self, name: str, wanted: tuple[int, ...]) -> StoredTensor:
        """The tensor for a parameter, in the shape that the file's tensors make up. That is `wanted` if they fit."""
        names = self.names_of(name)
        parts = [self._entries[each] for each in names]
        if self._alternates(name) and len({part.kind for part in parts}) > 1:
            raise ModelError(f"its tensors {' and '.join(names)} have different types. {USE_UPSTREAM}")
        axis, shape = int(".experts." in name), list(parts[0].shape)
        if len(parts) > 1 and all(part.shape == parts[0].shape for part in parts):
            shape[axis] *= len(parts)
        if len(shape) == 3 and self._architecture.splits_gate_and_up:  # its experts also hold their transposes
            shape[1:] = shape[2], shape[1]
        is_reshaped = hybrids.RESHAPED.search(name) and math.prod(shape) == math.prod(wanted)
        if is_reshaped or (1, *shape) == wanted:  # llama.cpp drops a leading 1
            shape = list(wanted)
        return StoredTensor(tuple(shape), lambda device: self._read(name, parts, tuple(shape), device))

    def _alternates(self, name: str) -> bool:
        return self._architecture.splits_gate_and_up and "gate_up_proj" in name

    def _read(
        self, name: str, parts: list[TensorEntry], shape: tuple[int, ...], device: torch.device
    ) -> Tensor | Parts:
        """Rows are moved before they are decoded, while they are small."""
        values = [part.read(device) for part in parts]
        if self._alternates(name):
            values = [torch.stack(values, dim=2).flatten(1, 2)]
        elif self._architecture.permutes_heads and re.search(r"\.[qk]_proj\.", name):
            values = [values[0].unflatten(0, (-1, self._config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)]
        elif self._architecture.adds_one_to_norms and re.search(r"(?<!linear_attn\.)norm\.weight$", name):
            values = [values[0].float() - 1]
        values = [hybrids.restore_rows(name, each, self._config) for each in values]
        if len(values) == 1 and (len(shape) < 3 or hybrids.RESHAPED.search(name)) and parts[0].kind in FLOATS:
            return cast(Tensor, hybrids.restore_columns(name, values[0].reshape(shape), self._config))
        matrices = (decode(each.flatten(0, -2), part.kind) for each, part in zip(values, parts, strict=False))
        return tuple(hybrids.restore_columns(name, each, self._config) for each in matrices)
