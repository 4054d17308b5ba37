"""The models that tests and benchmarks run: small real ones, and tiny random ones of any architecture.

The functions import torch and transformers themselves, because that takes seconds and most importers need only a name.
"""

from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOW = 24
ROPE_SWITCH = 80  # a longer sequence of `phi3` has other angles

_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_SHORT_CONTEXT = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64}

# The arguments of `tiny` for each family, with the features that set it apart. 32 divides every width.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT_CONTEXT},
    },
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},  # every layer has the window
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "use_sliding_window": True, **_WINDOWED},
    "qwen3": {"model_type": "qwen3"},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "tie_word_embeddings": False, **_WINDOWED},
    "gemma3": {"model_type": "gemma3_text", "query_pre_attn_scalar": 48, "tie_word_embeddings": False, **_WINDOWED},
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "final_logit_softcapping": 30.0,
    },
    "qwen3-moe": {"model_type": "qwen3_moe", "num_experts": 4, "norm_topk_prob": True, **_EXPERTS},
    "glm4-moe": {"model_type": "glm4_moe", "n_routed_experts": 4, "attention_bias": True, **_EXPERTS},
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "yarn", "truncate": False, **_SHORT_CONTEXT},
        **_WINDOWED,
    },
    "granite": {
        "model_type": "granitemoehybrid",
        "hidden_size": 128,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "tie_word_embeddings": True,
        **_MULTIPLIERS,
    },
    "granite-moe": {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2, **_MULTIPLIERS},
    "phi3": {
        "model_type": "phi3",
        "hidden_size": 128,
        "original_max_position_embeddings": ROPE_SWITCH,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + index / 50 for index in range(12)],
            "long_factor": [1.5 + index / 2 for index in range(12)],
        },
    },
    "ministral3": {
        "model_type": "ministral3",
        "rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1, **_SHORT_CONTEXT},
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        **_EXPERTS,
    },
}

_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_SHARED_EXPERT = {"num_experts": 4, "shared_expert_intermediate_size": 32, **_EXPERTS}
_GRANITE_H = FAMILIES["granite"] | {
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
_NEMOTRON_H = {
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "tie_word_embeddings": False}
# The same for the families with recurrent layers.
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3.5": {"model_type": "qwen3_5_text", "rope_parameters": _MROPE, **_DELTA_NET},
    "qwen3.5-moe": {"model_type": "qwen3_5_moe_text", "rope_parameters": _MROPE, **_DELTA_NET, **_SHARED_EXPERT},
    "qwen3-next": {"model_type": "qwen3_next", **_DELTA_NET, **_SHARED_EXPERT},
    "granite-h": _GRANITE_H | {"tie_word_embeddings": False},
    "granite-h-moe": _GRANITE_H | {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": False},
    "nemotron-h": _NEMOTRON_H | {"hybrid_override_pattern": "M*M-"},
    "nemotron-h-moe": _NEMOTRON_H
    | {"hybrid_override_pattern": "ME*M", "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 64, **_EXPERTS},
    "lfm2": {"model_type": "lfm2", "block_auto_adjust_ff_dim": False, **_LFM2},
    "lfm2-moe": {
        "model_type": "lfm2_moe",
        "num_experts": 4,
        "num_dense_layers": 1,
        "conv_bias": True,
        **_LFM2,
        **_EXPERTS,
    },
}


@cache
def smol_tokenizer() -> Any:
    from transformers import AutoTokenizer

    from inference.models.checkpoint import locate

    return AutoTokenizer.from_pretrained(locate(SMOL, with_weights=False))


def tiny(model_type: str, seed: int = 0, **config: Any) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    if "hidden_size_per_layer_input" in config and "vocab_size" in config:
        config.setdefault("vocab_size_per_layer_input", config["vocab_size"])
    # A config keeps and changes the dictionaries that it is given.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **deepcopy(TINY | config)))
    for name, tensor in model.state_dict().items():
        # What starts as ones or zeros would hide a mistake.
        if tensor.is_floating_point() and ("norm" in name or name.endswith("bias") or tensor.min() == tensor.max()):
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):  # a new model's states fade within a few tokens, which would hide a lost one
            tensor.copy_(torch.linspace(-5, 0, tensor.numel())[torch.randperm(tensor.numel())].view(tensor.shape))
    return model


def save_tiny(folder: Path, model_type: str = "llama", **config: Any) -> str:
    tokenizer = smol_tokenizer()
    tiny(model_type, **{"vocab_size": len(tokenizer)} | config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
