"""The metadata that llama.cpp's converter writes for a transformers model, and its tables of RoPE factors."""

from typing import Any

import torch
from torch import Tensor

from inference.models.checkpoint import is_recurrent

# llama.cpp's name for each model type. Granite 4 is `granite` if it has neither Mamba layers nor experts.
ARCHITECTURES = {
    **{name: name for name in ("llama", "smollm3", "qwen2", "qwen3", "gemma2", "glm4", "granite", "phi3")},
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    **dict.fromkeys(("granitemoe", "granitemoeshared"), "granitemoe"),
    "granitemoehybrid": "granite",
    "ministral3": "mistral3",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    **{name: name for name in ("nemotron_h", "lfm2")},
}
WINDOWED = ("gemma2", "gemma3", "gemma4", "gpt-oss", "phi3")
# The settings that are copied as they are, if the model has them.
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    **dict.fromkeys(
        ("shared_expert_intermediate_size", "shared_intermediate_size"), "expert_shared_feed_forward_length"
    ),
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    **dict.fromkeys(("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"), "ssm.conv_kernel"),
    **dict.fromkeys(("linear_key_head_dim", "mamba_d_state", "ssm_state_size"), "ssm.state_size"),
    **dict.fromkeys(("linear_num_key_heads", "mamba_n_groups", "n_groups"), "ssm.group_count"),
    **dict.fromkeys(("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"), "ssm.time_step_rank"),
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "conv_L_cache": "shortconv.l_cache",
}
_FLOAT_KEYS = {
    **dict.fromkeys(("rms_norm_eps", "layer_norm_epsilon", "norm_eps"), "attention.layer_norm_rms_epsilon"),
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "routed_scaling_factor": "expert_weights_scale",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def architecture_of(config: Any) -> str:
    name, types = ARCHITECTURES[config.model_type], getattr(config, "layer_types", None) or ()
    if name == "granite" and "linear_attention" in types:
        return "granitehybrid"
    return "nemotron_h_moe" if "moe" in types else name


def head_size(model: Any) -> int:
    """That of the last layer with attention."""
    return int([each for each in model.modules() if hasattr(each, "num_key_value_groups")][-1].head_dim)


def settings_of(model: Any) -> dict[str, Any]:
    """The keys under the architecture's name. It is an error if a file cannot describe the model."""
    config, architecture = model.config.to_dict(), architecture_of(model.config)
    size, config["num_hidden_layers"] = head_size(model), len(model.model.layers)
    settings = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    settings |= {key: float(config[name]) for name, key in _FLOAT_KEYS.items() if config.get(name) is not None}
    settings |= {"attention.key_length": size, "attention.value_length": size} | _rope(model, size)
    window, types = config.get("sliding_window"), config.get("layer_types")
    scalar = config["hidden_size"] // config["num_attention_heads"] if config["num_hidden_layers"] in (46, 62) else size
    if (window and architecture not in WINDOWED) or config.get("query_pre_attn_scalar", scalar) != scalar:
        raise ValueError(f"A GGUF file of {architecture} cannot store this model's window or scale of queries")
    if window:
        settings["attention.sliding_window"] = window
        settings["attention.sliding_window_pattern"] = types and [each == "sliding_attention" for each in types]
    if architecture == "smollm3":
        settings["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))
    elif architecture == "gpt-oss":
        settings["expert_feed_forward_length"] = config["intermediate_size"]
    elif architecture == "glm4moe":
        settings |= {"expert_weights_norm": config["norm_topk_prob"], "expert_gating_func": 2}
    elif architecture == "gemma4":
        settings |= _gemma4(model)
    elif is_recurrent(model.config):
        return _hybrid(model.config, architecture, settings)
    return settings


def rope_tables(model: Any) -> dict[str, Tensor]:
    if is_recurrent(model.config):
        return {}
    rope, rotary = _global_rope(model), model.model.rotary_emb
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{name}.weight": torch.tensor(rope[f"{name}_factor"]) for name in ("long", "short")}
    if rope["rope_type"] not in ("llama3", "proportional"):
        return {}
    scaled = getattr(rotary, "inv_freq" if rope["rope_type"] == "llama3" else "full_attention_inv_freq").float().cpu()
    plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return {"rope_freqs.weight": (plain / scaled).clamp(max=1e30)}


def _global_rope(model: Any) -> dict[str, Any]:
    return dict(model.config.rope_parameters.get("full_attention", model.config.rope_parameters))


def _rope(model: Any, size: int) -> dict[str, Any]:
    if not getattr(model.model, "rotary_emb", None):
        return {"rope.scaling.finetuned": False, "rope.dimension_count": size}
    rope, sliding = _global_rope(model), model.config.rope_parameters.get("sliding_attention")
    kind = rope["rope_type"]
    settings = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": sliding and float(sliding["rope_theta"]),
        "rope.dimension_count": size if kind == "proportional" else int(size * rope.get("partial_rotary_factor", 1)),
    }
    if kind in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "longrope":
        settings["rope.scaling.attn_factor"] = float(model.model.rotary_emb.attention_scaling)
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.yarn_truncate": rope.get("truncate")}
        settings |= {key: float(rope[name]) for name, key in _ROPE_KEYS.items() if name in rope}
    return settings


def _gemma4(model: Any) -> dict[str, Any]:
    attentions = [layer.self_attn for layer in model.model.layers]
    size, heads = attentions[0].head_dim, model.config.num_attention_heads
    return {
        "feed_forward_length": [layer.mlp.up_proj.out_features for layer in model.model.layers],
        "attention.head_count_kv": [heads // each.num_key_value_groups for each in attentions],
        "final_logit_softcapping": float(model.config.final_logit_softcapping or 0),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), size),
    }


def _hybrid(config: Any, architecture: str, settings: dict[str, Any]) -> dict[str, Any]:
    types = config.layer_types
    if architecture.startswith("qwen35"):
        return settings | {
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "full_attention_interval": types.index("full_attention") + 1,
            "rope.dimension_sections": [*config.rope_parameters["mrope_section"], 0],
        }
    settings["attention.head_count_kv"] = [config.num_key_value_heads * ("full" in each) for each in types]
    if architecture == "granitehybrid":
        settings["ssm.inner_size"] = config.mamba_expand * config.hidden_size
    if not architecture.startswith("nemotron"):
        return settings
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    settings |= {
        "ssm.inner_size": config.mamba_num_heads * config.mamba_head_dim,
        "feed_forward_length": [widths.get(each, 0) for each in types],
        "expert_weights_norm": config.norm_topk_prob,
    }
    return {key: value for key, value in settings.items() if "moe" in types or not key.startswith("expert")}
