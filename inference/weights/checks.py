"""Refuses the checkpoints that would be misread, or read only in part."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from inference.interface.errors import ModelError
from inference.models.checkpoint import MERGE_ADAPTER
from inference.weights.files import Entry
from inference.weights.quantization import Quantization, read_quantization

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
# Files and config.json keys in which other tools describe a quantization. Reins reads none of them.
QUANTIZATION_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quantization_config.json",
    "quant_config.json",
    "quanto_qmap.json",
)
QUANTIZATION_KEYS = ("quantization", "compression_config", "quantization_bit")
USE_UNQUANTIZED = "Use an unquantized checkpoint, or run this one on a server that reads it, and pass --upstream"
WRONG_CONFIG = "See that config.json belongs to these weights"
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

ADAPTER_TENSORS = re.compile(r"[._]lora_(A|B|a|b|up|down|embedding_[AB])(\.|$)")
QUANTIZED_TENSORS = re.compile(r"\.(qweight|qzeros|weight_scale\w*|weight_packed|weight_zero_point|SCB|absmax)$")
MATRICES = re.compile(r"(weight|proj|blocks)$")
# Tensors that real checkpoints carry, and that have no effect on the next token of a text.
HARMLESS_TENSORS = re.compile(
    r"""(^|\.)(
        (inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_extra_state)$  # computed at load
        | (attn|attention)\.bias$  # GPT-2's causal mask
        | (visual|vision\w*|audio\w*|embed_vision|embed_audio|multi_modal_projector|mm_projector)\. | image_newline$
        | mtp\w*\.  # multi-token prediction
        | (v_head|multiple_choice_head)\.  # heads for training
    )""",
    re.VERBOSE,
)
# A quantized checkpoint may have scales for activations and the KV cache, which stay unquantized here.
ACTIVATION_SCALES = re.compile(
    r"[._](input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)$|\.qscale_act$"
)


def check_description(folder: Path, config: Any, trusts_code: bool) -> Quantization | None:
    """Checks all that can be known before the weights are downloaded. Returns the quantization, if there is one."""
    _require_no_adapter(folder)
    own_class = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM", "").rpartition(".")[2]
    # These model types are often borrowed by a model whose own code computes something else.
    if config.model_type in FAMILIES and not trusts_code and own_class.lower() not in ("", _usual_class(config)):
        raise ModelError(f"it needs its own code, {own_class}; set REINS_TRUST_REMOTE_CODE=1 if you trust that")
    if settings := _setting(config, "quantization_config"):
        return read_quantization(settings)
    signs = [name for name in QUANTIZATION_FILES if (folder / name).is_file()]
    signs += [f"`{key}` in config.json" for key in QUANTIZATION_KEYS if _setting(config, key)]
    signs += [f"the tensor {name}" for name in read_index(folder) if QUANTIZED_TENSORS.search(name)]
    if signs:
        raise _undeclared(signs[0])
    return None


def check_entries(folder: Path, entries: dict[Path, list[Entry]], loaded: list[Path], is_quantized: bool) -> None:
    """`entries` has the tensors of every file of weights in the folder, and `loaded` the files that hold the model."""
    _require_no_adapter(folder)
    for path, own in entries.items():
        if path not in loaded and any(ADAPTER_TENSORS.search(entry.name) for entry in own):
            raise ModelError(f"{path.name} holds a LoRA adapter, which would be ignored. {MERGE_ADAPTER}")
        for entry in own if path in loaded and not is_quantized else ():
            if is_packed(entry) and not HARMLESS_TENSORS.search(entry.name):
                raise _undeclared(f"{entry.name}, which is stored as {dtype_name(entry.dtype)}")


def is_packed(entry: Entry) -> bool:
    """Whether the tensor's values mean nothing without scales."""
    return entry.dtype not in FLOATS and (entry.dtype.is_floating_point or bool(MATRICES.search(entry.name)))


def check_report(source: Any, report: dict[str, Any], is_quantized: bool, wrong_config: str = WRONG_CONFIG) -> None:
    """`report` has the form of transformers' loading info. Every weight must be there, and every tensor used."""
    kind = type(source).__name__
    unused = [name for name in report["unexpected_keys"] if not _is_harmless(name, source.config, is_quantized)]
    if adapters := [name for name in unused if ADAPTER_TENSORS.search(name)]:
        raise ModelError(f"its files hold a LoRA adapter, which would be ignored: {_some(adapters)}. {MERGE_ADAPTER}")
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        raise ModelError(f"{name} has the shape {list(stored)}, but {kind} needs {list(wanted)}. {wrong_config}")
    if report["missing_keys"]:
        raise ModelError(f"its files lack weights that {kind} needs: {_some(report['missing_keys'])}. {wrong_config}")
    if unused:
        cure = USE_UNQUANTIZED if any("scale" in name for name in unused) else wrong_config
        raise ModelError(f"its files hold weights that {kind} would ignore: {_some(unused)}. {cure}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _require_no_adapter(folder: Path) -> None:
    if found := sorted([*folder.glob("adapter_config.json"), *folder.glob("adapter_model.*")]):
        raise ModelError(
            f"it has a LoRA adapter's {found[0].name}, and Reins does not apply adapters. {MERGE_ADAPTER}; "
            "or, to serve the weights as they are, copy them to a folder without the adapter's files"
        )


def require_finite(name: str, weight: torch.Tensor) -> None:
    extremes = torch.stack(weight.aminmax()) if weight.numel() else weight  # unlike isfinite, it allocates nothing
    if extremes.isfinite().all():
        return
    if weight.dtype == torch.float16 and not extremes.isnan().any():
        raise ModelError(f"{name} overflows float16; pass --dtype bfloat16 or float32")
    raise ModelError(f"{name} has values that are not finite, so the checkpoint is damaged; download or save it again")


def _is_harmless(name: str, config: Any, is_quantized: bool) -> bool:
    if HARMLESS_TENSORS.search(name) or (is_quantized and ACTIVATION_SCALES.search(name)):
        return True
    # Some models store their multi-token prediction as more layers after the last one.
    layer, extra = re.search(r"\blayers\.(\d+)\.", name), _setting(config, "num_nextn_predict_layers")
    return bool(layer and extra and 0 <= int(layer[1]) - config.get_text_config().num_hidden_layers < extra)


def _setting(config: Any, name: str) -> Any:
    return getattr(config, name, None) or getattr(config.get_text_config(), name, None)


def _usual_class(config: Any) -> str:
    return f"{config.model_type}forcausallm"


def read_index(folder: Path, names: Iterable[str] = ("model.safetensors", "pytorch_model.bin")) -> dict[str, str]:
    """The file of each tensor, if the checkpoint is split into several."""
    paths = (path for name in names if (path := folder / f"{name}.index.json").is_file())
    return next((json.loads(path.read_bytes())["weight_map"] for path in paths), {})


def _undeclared(sign: str) -> ModelError:
    return ModelError(
        f"it is quantized (see {sign}), but config.json has no quantization_config, so its weights would be read "
        f"without their scales. {USE_UNQUANTIZED}"
    )


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first
