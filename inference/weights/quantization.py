"""Reads a checkpoint's `quantization_config`, and refuses by name the formats that Reins cannot decode."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from inference.interface.errors import ModelError

USE_ANOTHER = (
    "Use an FP8, GPTQ, AWQ, MXFP4 or unquantized checkpoint, or run this one on a server that reads it, "
    "and pass --upstream"
)
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint's config says about its quantization.

    The tensors themselves show which matrices are quantized, and in how many bits.
    """

    method: str
    name: str  # as the records show it
    bits: float  # of most weights, with their share of the scales
    block_rows: int | None = None  # the rows that share a scale
    groups: tuple[int, ...] = ()  # how many columns may share a scale
    zero_offset: int = 0  # the first version of GPTQ stores each zero point less one
    skipped: tuple[str, ...] = ()  # patterns for the names of the modules that are not quantized

    def count_bytes(self, skeleton: Any, dtype: torch.dtype) -> int:
        """An estimate, which needs none of the weights' files."""
        skipped = re.compile("|".join([r"lm_head|embed|\.(router|gate)$", *self.skipped]))
        quantized = sum(
            weight.numel()
            for name, weight in skeleton.named_parameters()
            if weight.ndim > 1 + (self.method == "mxfp4") and not skipped.search(name.removesuffix(".weight"))
        )
        return int(quantized * self.bits / 8 + (skeleton.num_parameters() - quantized) * dtype.itemsize)


def read_quantization(settings: dict[str, Any]) -> Quantization:
    method = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else None
    match method := method or settings.get("quant_method"):
        case "fp8" | "fbgemm_fp8":
            return _read_fp8(method, settings)
        case "gptq" | "awq":
            return _read_integers(method, settings)
        case "compressed-tensors":
            return _read_compressed(settings)
        case "mxfp4":
            return Quantization(method, method, 4.25, groups=(32,))
        case None:
            raise _refusal("no quant_method, as in MLX's format")
    raise _refusal(f"the quant_method {method!r}" + f" ({settings.get('quant_algo')})" * ("quant_algo" in settings))


def _read_fp8(method: str, settings: dict[str, Any]) -> Quantization:
    _require(settings, fmt=["e4m3"], expert_dtype=["fp8"], store_dtype=["fp8"])
    rows, columns = settings.get("weight_block_size") or (None, None)
    return Quantization(method, method, 8, rows, _groups([columns]), skipped=_skipped(settings))


def _read_integers(method: str, settings: dict[str, Any]) -> Quantization:
    """`dynamic` gives other settings for the modules that match each of its patterns."""
    everywhere = [settings, *(settings.get("dynamic") or {}).values()]
    layouts = ["gemm"] if method == "awq" else ["gptq", "gptq_v2"]
    _require(settings, format=layouts, checkpoint_format=layouts, is_marlin_format=[False], pack_dtype=["int32"])
    _require(settings, adapter=[], rotation=[])
    if method == "awq":
        _require(settings, version=layouts, zero_point=[True])
        if settings.get("backend") == "llm-awq":
            raise _refusal("the backend 'llm-awq'")
    for each in everywhere:
        _require(each, bits=[4] if method == "awq" else [4, 8])
    bits, groups = settings.get("bits", 4), _groups(each.get("group_size", 128) for each in everywhere)
    is_first = method == "gptq" and "gptq_v2" not in (settings.get("format"), settings.get("checkpoint_format"))
    size = bits + 32 / (groups or [torch.inf])[0]
    return Quantization(method, f"{method} {bits}-bit", size, None, groups, int(is_first), _skipped(settings))


def _read_compressed(settings: dict[str, Any]) -> Quantization:
    _require(settings, format=[*COMPRESSED_FORMATS, "mixed-precision"], quantization_status=["compressed", "frozen"])
    if settings.get("transform_config"):
        raise _refusal("a transform_config")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal(f"the sparsity format {settings['sparsity_config']['format']!r}")
    # A scheme with no weights is for activations alone.
    listed = (settings.get("config_groups") or {}).values()
    schemes = [each for each in listed if isinstance(each, dict) and each.get("weights")]
    if not schemes:
        raise _refusal("config_groups that do not describe its weights")
    for scheme in schemes:
        _require(scheme, format=COMPRESSED_FORMATS)
        weights = scheme["weights"]
        _require(weights, num_bits=[4, 8], type=["int", "float"], strategy=["tensor", "channel", "group", "block"])
        if weights.get("type") == "float":
            _require(weights, symmetric=[True])
    weights = [scheme["weights"] for scheme in schemes]
    blocks = [each["block_structure"] for each in weights if each.get("block_structure")]
    blocks = [[int(size) for size in each.split("x")] if isinstance(each, str) else each for each in blocks]
    groups = _groups([*(each.get("group_size") for each in weights), *(columns for _, columns in blocks)])
    size = min(each.get("num_bits", 8) + 16 / max(each.get("group_size") or torch.inf, 16) for each in weights)
    method = settings["quant_method"]
    return Quantization(method, method, size, blocks[0][0] if blocks else None, groups, skipped=_skipped(settings))


def _groups(sizes: Iterable[int | None]) -> tuple[int, ...]:
    """-1 stands for a whole row."""
    found = tuple(size for size in sizes if size and size != -1)
    if odd := [size for size in found if size < 0 or size % 16]:
        raise _refusal(f"groups of {odd[0]} weights")
    return found


def _skipped(settings: dict[str, Any]) -> tuple[str, ...]:
    """A wrapper's names are longer than its text model's, so a plain name counts from `layers` on."""
    names = [name for key in ("modules_to_not_convert", "ignored_layers", "ignore") for name in settings.get(key) or ()]
    names += [f"re:{pattern[2:]}" for pattern in settings.get("dynamic") or () if pattern.startswith("-:")]
    own = [name for name in names if not re.search("vis(ion|ual)|audio|mtp", name)]
    plain = [re.sub(r"^.*\.(?=layers\.)", "", name) for name in own if not name.startswith("re:")]
    patterns = [r"(^|\.)" + re.escape(name).replace(r"\*", ".*") + r"(\.|$)" for name in plain]
    return *patterns, *(f"^(?:{name[3:]})" for name in own if name.startswith("re:"))


def _require(settings: dict[str, Any], **allowed: Iterable[Any]) -> None:
    """Refuses a setting whose value is not supported. An absent setting passes."""
    for key, values in allowed.items():
        value = settings.get(key)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in values:
            raise _refusal(f"the {key} {value!r}")


def _refusal(what: str) -> ModelError:
    return ModelError(f"its quantization_config has {what}, which Reins cannot read. {USE_ANOTHER}")
