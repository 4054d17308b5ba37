"""What sets each of llama.cpp's architectures apart: its configuration, and how its converter changes the tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gguf import ExpertGatingFuncType

from inference.interface.errors import ModelError
from inference.weights.gguf import hybrids
from inference.weights.gguf.settings import USE_UPSTREAM, Config, Settings


class Architecture(NamedTuple):
    configure: Callable[[Settings], Config]  # gives the arguments of AutoConfig.for_model
    permutes_heads: bool = False  # llama.cpp rotates neighbouring dimensions, and transformers the halves of a head
    adds_one_to_norms: bool = False
    splits_gate_and_up: bool = False  # their rows alternate in transformers' experts
    post_attention_norm: str = "ffn_norm"  # GGUF's name for transformers' post_attention_layernorm


def _like_llama(model_type: str) -> Callable[[Settings], Config]:
    return lambda file: file.common() | {"model_type": model_type}


def _experts(file: Settings, count: str = "num_local_experts", used: str = "num_experts_per_tok") -> Config:
    return {count: file.get("expert_count"), used: file.get("expert_used_count")}


def _llama(file: Settings) -> Config:
    if file.get("expert_count", 0):
        return file.common() | _experts(file) | {"model_type": "mixtral", "sliding_window": None}
    return file.common() | {"model_type": "llama"}


def _mistral3(file: Settings) -> Config:
    if not (beta := file.get("attention.temperature_scale", 0.0)):
        return _llama(file)
    rope = file.rope() | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": file.original_length}
    return file.common() | {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}


def _smollm3(file: Settings) -> Config:
    rotates = file.by_layer("attention.rope_pattern", [layer % 4 != 3 for layer in range(file.layers)])
    return file.common() | {"model_type": "smollm3", "no_rope_layers": list(map(int, rotates))}


def _qwen_moe(file: Settings) -> Config:
    usual = file.get("feed_forward_length") // file.get("expert_used_count")
    width = file.get("expert_feed_forward_length", usual)
    return file.common() | _experts(file, "num_experts") | {"moe_intermediate_size": width}


def _qwen2moe(file: Settings) -> Config:
    return _qwen_moe(file) | {
        "model_type": "qwen2_moe",
        "norm_topk_prob": False,
        "qkv_bias": "blk.0.attn_q.bias" in file.entries,
        "shared_expert_intermediate_size": file.get(
            "expert_shared_feed_forward_length", file.get("feed_forward_length")
        ),
    }


def _qwen3moe(file: Settings) -> Config:
    return _qwen_moe(file) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _gemma_scalar(file: Settings, layers_of_27b: int) -> int:
    """Gemma's `query_pre_attn_scalar`, which no file stores.

    Only the 27B models do not scale their queries by the size of a head.
    """
    return file.hidden // file.heads if file.layers == layers_of_27b else file.head_size


def _gemma_rope(file: Settings, **full: Any) -> Config:
    """The layers that have a window are never scaled."""
    sliding = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10000.0)}
    return {"sliding_attention": sliding, "full_attention": file.rope() | full}


def _gemma2(file: Settings) -> Config:
    return file.common() | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _gemma_scalar(file, 46),
        "sliding_window": file.get("attention.sliding_window", 4096),
        "layer_types": file.layer_types(2),
        "attn_logit_softcapping": file.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": file.get("final_logit_softcapping", 30.0),
    }


def _gemma3(file: Settings) -> Config:
    window = file.get("attention.sliding_window", 0)
    return file.common() | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _gemma_scalar(file, 62),
        "sliding_window": window or file.get("context_length"),
        "layer_types": file.layer_types(6) if window else ["full_attention"] * file.layers,
        "rope_parameters": _gemma_rope(file),
        "final_logit_softcapping": file.get("final_logit_softcapping", 0.0) or None,
    }


def _gemma4(file: Settings) -> Config:
    """A table of factors stops most of the global layers' dimensions from rotating."""
    config, types, widths = file.common(varying=True), file.layer_types(6), file.by_layer("feed_forward_length")
    kv_heads = dict(zip(types, file.by_layer("attention.head_count_kv", file.heads), strict=True))
    if file.get("expert_count", 0):
        config |= _experts(file, "num_experts", "top_k_experts") | {"enable_moe_block": True}
        config["moe_intermediate_size"] = file.get("expert_feed_forward_length")
    return config | {
        "model_type": "gemma4_text",
        "sliding_window": file.get("attention.sliding_window"),
        "layer_types": types,
        "rope_parameters": _gemma_rope(file, rope_type="proportional", partial_rotary_factor=1.0),
        "head_dim": file.get("attention.key_length_swa"),
        "global_head_dim": file.head_size,
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": f"blk.{types.index('full_attention')}.attn_v.weight" not in file.entries,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": file.get("final_logit_softcapping", 30.0) or None,
    }


def _gpt_oss(file: Settings) -> Config:
    rope = file.rope()
    return (file.common() | _experts(file)) | {
        "model_type": "gpt_oss",
        "intermediate_size": file.get("expert_feed_forward_length"),
        "sliding_window": file.get("attention.sliding_window"),
        "layer_types": file.layer_types(2),
        # The model was trained without rounding YaRN's bounds, which most files do not say.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _glm4(file: Settings) -> Config:
    return file.common(partial_rope=True) | {"model_type": "glm4"}


def _glm4moe(file: Settings) -> Config:
    if file.get("expert_gating_func", 0) not in (0, ExpertGatingFuncType.SIGMOID):
        raise ModelError(f"its router does not use a sigmoid, as GLM's does. {USE_UPSTREAM}")
    return (file.common(partial_rope=True) | _experts(file, "n_routed_experts")) | {
        "model_type": "glm4_moe",
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.entries,
        "moe_intermediate_size": file.get("expert_feed_forward_length"),
        "n_shared_experts": file.get("expert_shared_count"),
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "routed_scaling_factor": file.get("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "n_group": file.get("expert_group_count", 0) or 1,
        "topk_group": file.get("expert_group_used_count", 0) or 1,
    }


def _granite(file: Settings) -> Config:
    if not file.get("rope.scaling.finetuned", True):  # Granite's files use this key to turn RoPE off
        raise ModelError(f"it is a Granite without RoPE. {USE_UPSTREAM}")
    config = file.common() | file.multipliers() | {"model_type": "granite"}
    if not file.get("expert_count", 0):
        return config
    shared = file.get("expert_shared_feed_forward_length", 0)
    model_type = "granitemoeshared" if shared else "granitemoe"
    return config | _experts(file) | {"model_type": model_type, "shared_intermediate_size": shared}


def _phi3(file: Settings) -> Config:
    window = file.get("attention.sliding_window", 0)
    return file.common(partial_rope=True) | {
        "model_type": "phi3",
        "original_max_position_embeddings": file.original_length,
        "sliding_window": window if 0 < window < file.get("context_length") else None,
    }


_OWN_NORM = "post_attention_norm"
ARCHITECTURES = {
    "llama": Architecture(_llama, permutes_heads=True),
    "mistral3": Architecture(_mistral3, permutes_heads=True),
    "smollm3": Architecture(_smollm3, permutes_heads=True),
    "qwen2": Architecture(_like_llama("qwen2")),
    "qwen2moe": Architecture(_qwen2moe),
    "qwen3": Architecture(_like_llama("qwen3")),
    "qwen3moe": Architecture(_qwen3moe),
    "gemma2": Architecture(_gemma2, adds_one_to_norms=True, post_attention_norm=_OWN_NORM),
    "gemma3": Architecture(_gemma3, adds_one_to_norms=True, post_attention_norm=_OWN_NORM),
    "gemma4": Architecture(_gemma4, post_attention_norm=_OWN_NORM),
    "gpt-oss": Architecture(_gpt_oss, splits_gate_and_up=True, post_attention_norm=_OWN_NORM),
    "glm4": Architecture(_glm4),
    "glm4moe": Architecture(_glm4moe, post_attention_norm=_OWN_NORM),
    "granite": Architecture(_granite, permutes_heads=True),
    "granitemoe": Architecture(_granite, permutes_heads=True),
    "phi3": Architecture(_phi3),
    "qwen35": Architecture(hybrids.qwen35, adds_one_to_norms=True, post_attention_norm=_OWN_NORM),
    "qwen35moe": Architecture(hybrids.qwen35moe, adds_one_to_norms=True, post_attention_norm=_OWN_NORM),
    "granitehybrid": Architecture(hybrids.granite, permutes_heads=True),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), Architecture(hybrids.nemotron, permutes_heads=True)),
    "lfm2": Architecture(hybrids.lfm2),
}


def architecture_of(metadata: dict[str, Any]) -> Architecture:
    if (name := metadata.get("general.architecture")) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(f"its architecture is {name}, and Reins runs GGUF of {known}. {USE_UPSTREAM}")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ModelError(f"it is not a whole model, since its general.type is {kind}")
    return ARCHITECTURES[name]
