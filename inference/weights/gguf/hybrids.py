"""The architectures with recurrent layers: their configurations, and their mixers' tensors."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inference.interface.errors import ModelError
from inference.kernels.quantized import Matrix
from inference.weights.gguf.settings import USE_UPSTREAM, Config, Settings

_MIXERS = "linear_attn", "mamba", "mixer"
_SHARED = {"in_proj": "ssm_in", "conv1d": "ssm_conv1d", "dt": "ssm_dt", "norm": "ssm_norm", "out_proj": "ssm_out"}
# These two add to the tables of `layout`.
MODULES = {
    **{f"{mixer}.{own}": name for mixer in _MIXERS for own, name in _SHARED.items()},
    # Qwen3.5
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    # Nemotron-H
    "model.embeddings": "token_embd",
    "model.norm_f": "output_norm",
    "norm": "attn_norm",
    **{f"mixer.{each}_proj": f"attn_{each}" for each in "qkv"},
    "mixer.o_proj": "attn_output",
    **{f"mixer.{each}_proj": f"ffn_{each}" for each in ("up", "down")},
    **{f"mixer.shared_experts.{each}_proj": f"ffn_{each}_shexp" for each in ("up", "down")},
    "experts.up_proj": "ffn_up_exps",
    "mixer.gate": "ffn_gate_inp",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    # LFM2
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    **{f"conv.{each}": f"shortconv.{each}" for each in ("conv", "in_proj", "out_proj")},
    **{f"self_attn.{each}_layernorm": f"attn_{each}_norm" for each in "qk"},
    "self_attn.out_proj": "attn_output",
    **{f"feed_forward.{own}": f"ffn_{name}" for own, name in (("w1", "gate"), ("w3", "up"), ("w2", "down"))},
}
TENSORS = {
    **{f"{mixer}.{own}": name for mixer in _MIXERS for own, name in (("A_log", "ssm_a"), ("D", "ssm_d"))},
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
}
# The converter adds and drops dimensions of these, and never quantizes them.
RESHAPED = re.compile(r"\.(A_log|D|(conv1d|conv\.conv|mamba\.norm|mixer\.norm)\.weight)$")


def qwen35(file: Settings) -> Config:
    sections, heads = file.take("rope.dimension_sections")[:3], file.get("ssm.time_step_rank")
    config = file.common(partial_rope=True)
    config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    return config | {
        "model_type": "qwen3_5_text",
        "layer_types": _layer_types(file, {"ssm_conv1d": "linear_attention"}),
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel"),
        "linear_num_key_heads": file.get("ssm.group_count"),
        "linear_key_head_dim": file.get("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.get("ssm.inner_size") // heads,
    }


def qwen35moe(file: Settings) -> Config:
    return qwen35(file) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": file.get("expert_count"),
        "num_experts_per_tok": file.get("expert_used_count"),
        "moe_intermediate_size": file.get("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.get("expert_shared_feed_forward_length"),
    }


def granite(file: Settings) -> Config:
    if file.get("ssm.inner_size") % file.hidden:
        raise ModelError(f"its Mamba layers are not a whole number of times as wide as the model. {USE_UPSTREAM}")
    return (_common(file) | file.multipliers()) | {
        "model_type": "granitemoehybrid",
        "layer_types": _layer_types(file, {"ssm_conv1d": "linear_attention"}),
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": file.get("expert_count", 0),
        "num_experts_per_tok": file.get("expert_used_count", 0),
        "shared_intermediate_size": file.get("expert_shared_feed_forward_length", file.get("feed_forward_length")),
        "mamba_d_conv": file.get("ssm.conv_kernel"),
        "mamba_n_groups": file.get("ssm.group_count"),
        "mamba_d_state": file.get("ssm.state_size"),
        "mamba_n_heads": file.get("ssm.time_step_rank"),
        "mamba_expand": file.get("ssm.inner_size") // file.hidden,
        "mamba_conv_bias": _has(file, "ssm_conv1d.bias"),
    }


def nemotron(file: Settings) -> Config:
    """It has no RoPE, whatever its keys say."""
    config, heads = _common(file, partial_rope=True), file.get("ssm.time_step_rank")
    del config["rope_parameters"]
    if experts := file.get("expert_count", 0):
        config |= {
            "n_routed_experts": experts,
            "num_experts_per_tok": file.get("expert_used_count"),
            "moe_intermediate_size": file.get("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": file.get("expert_shared_feed_forward_length"),
            "moe_latent_size": file.get("moe_latent_size", 0) or None,
            "norm_topk_prob": file.get("expert_weights_norm", False),
            "routed_scaling_factor": file.get("expert_weights_scale", 0.0) or 1.0,
            "n_group": file.get("expert_group_count", 0) or 1,
            "topk_group": file.get("expert_group_used_count", 0) or 1,
        }
    kinds = {"ssm_conv1d": "linear_attention", "ffn_gate_inp": "moe", "ffn_up": "mlp"}
    return config | {
        "model_type": "nemotron_h",
        "layers_block_type": _layer_types(file, kinds),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "conv_kernel": file.get("ssm.conv_kernel"),
        "n_groups": file.get("ssm.group_count"),
        "ssm_state_size": file.get("ssm.state_size"),
        "mamba_num_heads": heads,
        "mamba_head_dim": file.get("ssm.inner_size") // heads,
        "use_conv_bias": _has(file, "ssm_conv1d.bias"),
    }


def lfm2(file: Settings) -> Config:
    if file.get("attention.sliding_window", 0):
        raise ModelError(f"it is an LFM2 with a sliding window. {USE_UPSTREAM}")
    return _common(file) | {
        "model_type": "lfm2",
        "layer_types": _layer_types(file, {"shortconv.conv": "conv"}),
        "norm_eps": file.get("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": file.get("shortconv.l_cache"),
        "conv_bias": _has(file, "shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,  # the file has the final width
    }


def _common(file: Settings, partial_rope: bool = False) -> Config:
    """A layer that has no attention or no MLP has a width of 0 for it."""
    config = file.common(varying=True, partial_rope=partial_rope)
    widths = {"num_key_value_heads": "attention.head_count_kv", "intermediate_size": "feed_forward_length"}
    return config | {name: max(file.by_layer(key)) for name, key in widths.items()}


def _layer_types(file: Settings, kinds: dict[str, str]) -> list[str]:
    """`kinds` are by the module that shows them. A layer that has none of those is attention."""
    return [
        next((kind for name, kind in kinds.items() if f"blk.{layer}.{name}.weight" in file.entries), "full_attention")
        for layer in range(file.layers)
    ]


def _has(file: Settings, ending: str) -> bool:
    return any(name.endswith(ending) for name in file.entries)


def restore_rows(name: str, stored: Tensor, config: Any) -> Tensor:
    """Undoes what the converter does to a mixer's tensor, but for the columns of a matrix."""
    if name.endswith(".A_log"):
        stored = stored.float().neg().log()
    if (order := _value_heads(name, config)) is None or re.search(r"\.(norm|out_proj)\.", name):
        return stored
    shared = 2 * config.linear_num_key_heads * config.linear_key_head_dim * bool(re.search("qkv|conv1d", name))
    values = stored[shared:].unflatten(0, (len(order), -1))[order.argsort().to(stored.device)]
    return torch.cat((stored[:shared], values.flatten(0, 1)))


def restore_columns(name: str, matrix: Matrix, config: Any) -> Matrix:
    """Quantized columns share their scales, so they stay where they are, and the layer reorders its inputs."""
    if not name.endswith(".out_proj.weight") or (heads := _value_heads(name, config)) is None:
        return matrix
    order = torch.arange(matrix.shape[1]).view(len(heads), -1)[heads].flatten()
    if isinstance(matrix, Tensor):
        return matrix[:, order.argsort().to(matrix.device)]
    return replace(matrix, order=order[None].to(matrix.codes.device))


def _value_heads(name: str, config: Any) -> Tensor | None:
    """transformers' number for each of the file's value heads in a delta net, if they differ.

    transformers has those of one key head side by side. The file has the first of each key head, then the second.
    """
    if ".linear_attn." not in name or config.linear_num_value_heads == config.linear_num_key_heads:
        return None
    return torch.arange(config.linear_num_value_heads).view(config.linear_num_key_heads, -1).T.flatten()
