"""Builds transformers' model without its weights, and refuses the architectures that need layers which Reins lacks."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from inference.interface.errors import ModelError
from inference.layers.recurrent import is_known_hybrid
from inference.models.checkpoint import RECURRENT_TYPES

LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
FEED_FORWARD_TYPES = {"mlp", "moe"}  # in Nemotron-H, these are layers of their own


def refusal(architecture: str, reason: str) -> ModelError:
    return ModelError(f"{architecture} is not supported: {reason}. Run it on another server, and pass --upstream")


def check_config(config: Any) -> None:
    name = (config.architectures or [config.model_type])[0]
    types = set(getattr(config, "layer_types", None) or ())
    if other := types - LAYER_TYPES - (RECURRENT_TYPES | FEED_FORWARD_TYPES if is_known_hybrid(config) else set()):
        raise refusal(name, f"it has layers of type {', '.join(sorted(other))}")
    if types and not types & LAYER_TYPES:
        raise refusal(name, "none of its layers uses attention")
    if getattr(config, "attn_temperature_tuning", False):
        raise refusal(name, "it scales its queries by their place in the batch")
    by_layer_type = (getattr(config, "rope_parameters", None) or {}).values()
    if any(isinstance(each, dict) and each.get("rope_type") == "longrope" for each in by_layer_type):
        raise refusal(name, "it sets longrope for one type of layer")
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_code:
        raise refusal(name, "transformers does not load it as a model of text alone")


def build_skeleton(config: Any, dtype: torch.dtype, trusts_code: bool = False, kind: Any = AutoModelForCausalLM) -> Any:
    """Builds the model with its parameters on the meta device.

    Its buffers, such as RoPE's frequencies, are computed as usual.
    """
    with register_module_parameter_registration_hook(_on_meta), no_init_weights():  # type: ignore[arg-type]
        model = kind.from_config(
            deepcopy(config), dtype=dtype, trust_remote_code=trusts_code, experts_implementation="eager"
        )
        model.tie_weights()
    model.config.use_cache = model.config.output_router_logits = False
    return model.eval().requires_grad_(False)


def check_skeleton(model: Any) -> None:
    if not (model.is_backend_compatible() or is_known_hybrid(model.config)):
        raise refusal(type(model).__name__, "its attention does not go through transformers' AttentionInterface")
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        raise refusal(type(model).__name__, "it counts positions from its padding token")
    # A hybrid's class says that it has a state even if this model's layers are all attention.
    if getattr(model, "_is_stateful", False) and not getattr(model.config, "layer_types", None):
        raise refusal(type(model).__name__, "it keeps a recurrent state")


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)
