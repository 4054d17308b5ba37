"""Saves a small transformers model in each quantized format, with the names and layouts that its makers use."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
UNQUANTIZED = re.compile(r"embed|wte|wpe|router|gate\.weight|vision|audio|projector")
STACKED_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj$")
# What a module stores, by the ends of the tensors' names, and the matrix that those mean.
Written = tuple[dict[str, Tensor], Tensor]


class Format(NamedTuple):
    write: Callable[[Tensor, int], Written]  # takes float32 [outputs, inputs], and the inputs in a group
    describe: Callable[[int], dict[str, Any]]  # gives the quantization_config for that size of group


def save(folder: Path, model: Any, format_name: str, with_head: bool = False) -> None:
    """Saves all but the tokenizer, and rounds the model's weights to what the files mean.

    Groups have 128 weights if every matrix is a multiple of that wide, and otherwise 32. "mxfp4" is gpt-oss's format,
    for stacked experts alone.
    """
    folder, path = Path(folder), Path(folder) / "model.safetensors"
    model.save_pretrained(folder)
    exact = {name: tensor.clone() for name, tensor in load_file(path).items()}
    stored, matrices = dict(exact), dict[str, Tensor]()
    for name, tensor in exact.items():
        if own := _matrices(model, name, tensor, format_name, with_head):
            matrices |= own
            del stored[name]
    if not matrices:
        raise ValueError(f"{type(model).__name__} has nothing that {format_name} can hold")
    group = 32 if any(matrix.shape[-1] % 128 for matrix in matrices.values()) else 128
    for prefix, matrix in matrices.items():
        fields, meant = FORMATS[format_name].write(matrix.float(), group)
        stored |= {prefix + suffix: tensor.clone().contiguous() for suffix, tensor in fields.items()}
        matrix.copy_(meant)

    # transformers reads the rounded weights back, so that it alone says where each of them belongs.
    save_file(exact, path, {"format": "pt"})
    model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())
    save_file(stored, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": FORMATS[format_name].describe(group)})
    )


def _matrices(model: Any, name: str, tensor: Tensor, format_name: str, with_head: bool) -> dict[str, Tensor]:
    """Views of the tensor as [outputs, inputs], by the start of the names under which they are stored."""
    if stacked := STACKED_EXPERTS.search(name):
        is_transposed = any(getattr(module, "is_transposed", False) for module in model.modules())
        if format_name == "mxfp4":
            return {name: tensor.mT if is_transposed else tensor}
        kinds = stacked[1].split("_")
        return {
            f"{name[: stacked.start()]}.experts.{expert}.{kind}_proj": part
            for expert, matrix in enumerate(() if is_transposed else tensor)
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True)
        }
    prefix = name.removesuffix(".weight")
    is_kept = format_name == "mxfp4" or UNQUANTIZED.search(name) or ("lm_head" in name and not with_head)
    if is_kept or tensor.ndim != 2 or prefix == name:
        return {}
    return {prefix: tensor.T if isinstance(dict(model.named_modules()).get(prefix), Conv1D) else tensor}


def pack(codes: Tensor, bits: int) -> Tensor:
    """Joins the last dimension's codes into int32 words, from the lowest bits up."""
    codes = F.pad(codes.long(), (0, -codes.shape[-1] % (32 // bits)))
    return (codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits, device=codes.device)).sum(-1).int()


class Rounded(NamedTuple):
    codes: Tensor  # [outputs, inputs], from 0
    scales: Tensor  # float16 [outputs, groups]
    zeros: Tensor  # like `scales`
    groups: Tensor  # [inputs]: the group of each
    meant: Tensor


def round_to_integers(weight: Tensor, bits: int, group: int, is_symmetric: bool, is_reordered: bool = False) -> Rounded:
    columns, top = weight.shape[1], 2**bits - 1
    places = torch.randperm(columns) if is_reordered else torch.arange(columns)
    groups, members = places // group, weight[:, places.argsort()].split(group, dim=1)
    least = torch.stack([each.amin(1) for each in members], 1).clamp(max=0)
    most = torch.stack([each.amax(1) for each in members], 1).clamp(min=0)
    scales = ((2 * most.maximum(-least) if is_symmetric else most - least) / top).clamp(min=1e-4).half()
    zeros = torch.full_like(least, 2 ** (bits - 1)) if is_symmetric else (-least / scales).round().clamp(0, top)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return Rounded(codes.long(), scales, zeros.long(), groups.int(), (codes - zeros[:, groups]) * scales[:, groups])


def _write_gptq(
    weight: Tensor, group: int, bits: int, is_symmetric: bool, is_reordered: bool, offset: int, by_row: bool
) -> Written:
    own = round_to_integers(weight, bits, weight.shape[1] if by_row else group, is_symmetric, is_reordered)
    zeros = pack((own.zeros.T - offset) % 2**bits, bits)
    fields = {".qweight": pack(own.codes, bits).T, ".qzeros": zeros, ".scales": own.scales.T, ".g_idx": own.groups}
    return fields, own.meant


def _write_awq(weight: Tensor, group: int) -> Written:
    own, order = round_to_integers(weight, 4, group, False), [0, 2, 4, 6, 1, 3, 5, 7]
    codes, zeros = (pack(each.T.unflatten(1, (-1, 8))[:, :, order].flatten(1), 4) for each in (own.codes, own.zeros))
    return {".qweight": codes, ".qzeros": zeros, ".scales": own.scales.T}, own.meant


def _write_packed(weight: Tensor, group: int, bits: int, is_symmetric: bool, is_reordered: bool) -> Written:
    own = round_to_integers(weight, bits, group, is_symmetric, is_reordered)
    fields = {".weight_packed": pack(own.codes, bits), ".weight_scale": own.scales}
    fields |= {} if is_symmetric else {".weight_zero_point": pack(own.zeros.T, bits).T}
    fields |= {".weight_g_idx": own.groups} if is_reordered else {}
    return fields | {".weight_shape": torch.tensor(weight.shape)}, own.meant


def _write_int8(weight: Tensor, group: int) -> Written:
    own = round_to_integers(weight, 8, weight.shape[1], True)
    activations = {".input_scale": torch.ones(1), ".input_zero_point": torch.zeros(1, dtype=torch.int8)}
    return {".weight": (own.codes - 128).to(torch.int8), ".weight_scale": own.scales} | activations, own.meant


def _write_fp8(weight: Tensor, group: int, scope: str, scale_name: str, activations: str | None = None) -> Written:
    height, width = {"block": (128, 128), "row": (1, weight.shape[1]), "tensor": weight.shape}[scope]
    scales = F.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0].clamp(min=1e-6) / 448
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    fields = {".weight": codes, scale_name: scales.squeeze() if scope == "tensor" else scales}
    return fields | ({activations: torch.tensor(1.0)} if activations else {}), codes.float() * each


def _write_mxfp4(weight: Tensor, group: int, is_stacked: bool) -> Written:
    groups = weight.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 6).log2().ceil()
    codes = ((groups / exponents.exp2())[..., None] - FP4).abs().argmin(-1)
    pairs, scales = (codes[..., 0::2] | codes[..., 1::2] << 4).byte(), (exponents[..., 0] + 127).byte()
    meant = (FP4[codes] * exponents.exp2()).flatten(-2)
    if is_stacked:
        return {"_blocks": pairs, "_scales": scales}, meant
    return {".weight_packed": pairs.flatten(1), ".weight_scale": scales}, meant


def _gptq(bits: int, sym: bool = True, desc_act: bool = False, layout: str = "gptq", by_row: bool = False) -> Format:
    settings = {"quant_method": "gptq", "bits": bits, "sym": sym, "desc_act": desc_act, "checkpoint_format": layout}
    return Format(
        lambda weight, group: _write_gptq(weight, group, bits, sym, desc_act, int(layout == "gptq"), by_row),
        lambda group: settings | {"group_size": -1 if by_row else group},
    )


def _fp8(scope: str, scale_name: str, activations: str | None = None, **settings: Any) -> Format:
    write = partial(_write_fp8, scope=scope, scale_name=scale_name, activations=activations)
    return Format(write, lambda group: {"quant_method": "fp8"} | settings)


def _compressed(write: Callable[[Tensor, int], Written], layout: str, **weights: Any) -> Format:
    def describe(group: int) -> dict[str, Any]:
        own = {"type": "int", "symmetric": True, "strategy": "group"} | weights
        scheme = {"targets": ["Linear"], "weights": {"group_size": group if own["strategy"] == "group" else None} | own}
        settings = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
        return settings | {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}

    return Format(write, describe)


def _packed(bits: int, symmetric: bool = True, actorder: str | None = None) -> Format:
    write = partial(_write_packed, bits=bits, is_symmetric=symmetric, is_reordered=bool(actorder))
    return _compressed(write, "pack-quantized", num_bits=bits, symmetric=symmetric, actorder=actorder)


def _compressed_fp8(scope: str, **weights: Any) -> Format:
    return _compressed(_fp8(scope, ".weight_scale").write, "float-quantized", num_bits=8, type="float", **weights)


FORMATS = {
    "fp8-block": _fp8("block", ".weight_scale_inv", weight_block_size=[128, 128], activation_scheme="dynamic"),
    "fp8-tensor": _fp8("tensor", ".weight_scale", ".input_scale", activation_scheme="static"),
    "fp8-mistral": _fp8("tensor", ".weight_scale_inv", ".activation_scale", weight_block_size=None),
    "fp8-fbgemm": _fp8("row", ".weight_scale", quant_method="fbgemm_fp8"),
    "gptq": _gptq(4),
    "gptq-act-order": _gptq(4, sym=False, desc_act=True),
    "gptq-v2": _gptq(4, sym=False, layout="gptq_v2"),
    "gptq-int8": _gptq(8, by_row=True),
    "awq": Format(_write_awq, lambda group: {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}),
    "compressed-int4": _packed(4),
    "compressed-int4-act-order": _packed(4, symmetric=False, actorder="group"),
    "compressed-int8": _packed(8, symmetric=False),
    "compressed-w8a8": _compressed(_write_int8, "int-quantized", num_bits=8, strategy="channel"),
    "compressed-fp8": _compressed_fp8("row", strategy="channel"),
    "compressed-fp8-block": _compressed_fp8("block", strategy="block", block_structure=[128, 128]),
    "compressed-mxfp4": _compressed(
        partial(_write_mxfp4, is_stacked=False), "mxfp4-pack-quantized", num_bits=4, type="float", group_size=32
    ),
    "mxfp4": Format(partial(_write_mxfp4, is_stacked=True), lambda group: {"quant_method": "mxfp4"}),
}
