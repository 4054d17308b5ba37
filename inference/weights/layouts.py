"""Decodes the layouts in which checkpoints store quantized matrices. Nothing is rounded on the way.

A stored weight is several tensors, its fields. Below, N is its outputs, K its inputs and G its groups of inputs.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inference.interface.errors import ModelError
from inference.kernels.quantized import QuantizedMatrix
from inference.weights.files import Entry, Reader
from inference.weights.quantization import USE_ANOTHER, Quantization

Fields = dict[str, Entry]
# The end of a tensor's name gives its field, and the end of the name of the weight that it belongs to.
SUFFIXES = {
    r"\.(qweight|weight_packed)": ("packed", ".weight"),
    r"\.(scales|weight_scale|weight_scale_inv|qscale_weight)": ("scales", ".weight"),
    r"\.(qzeros|weight_zero_point)": ("zeros", ".weight"),
    r"\.(g_idx|weight_g_idx)": ("groups", ".weight"),
    r"\.weight_shape": ("shape", ".weight"),
    r"(?<=_proj)_blocks": ("blocks", ""),
    r"(?<=_proj)_(scales|scale|scale_inv)": ("scales", ""),
}
_SUFFIXES = [(re.compile(f"{pattern}$"), *meaning) for pattern, meaning in SUFFIXES.items()]


class _Unpacked(NamedTuple):
    """Each tensor has a first dimension for the experts, or of 1."""

    bits: int
    codes: Tensor  # uint8 [experts, N, K]
    scales: Tensor  # [experts, N, G]. It may also have one row for a block of rows, or for all
    zeros: Tensor | None = None  # like `scales`: the code that means 0
    levels: str | None = None
    groups: Tensor | None = None  # [experts, K]: the group of each input


class Layout(NamedTuple):
    shape: tuple[int, ...]  # (N, K), or (experts, N, K)
    unpack: Callable[[dict[str, Tensor], tuple[int, ...], Quantization], _Unpacked]
    has_own_axes: bool = True  # otherwise its axes are those of the parameter, which may be a transpose


def group_fields(entries: Iterable[Entry]) -> dict[str, Fields]:
    """By the name that each weight would have if it were not quantized. Any other tensor is the field `weight`."""
    weights: dict[str, Fields] = {}
    for entry in entries:
        name, field = entry.name, "weight"
        for pattern, own, suffix in _SUFFIXES:
            if pattern.search(entry.name):
                name, field = pattern.sub(suffix, entry.name), own
                break
        if (other := weights.setdefault(name, {}).setdefault(field, entry)) is not entry:
            raise ModelError(f"its files have both {other.name} and {entry.name}. {USE_ANOTHER}")
    for name in [name for name, fields in weights.items() if fields.keys() == {"scales"}]:
        alone = weights.pop(name)["scales"]  # it is a parameter of the model, or a scale that belongs to nothing
        weights[alone.name] = {"weight": alone}
    return weights


def find_layout(fields: Fields, quantization: Quantization, reader: Reader) -> Layout:
    main = fields.get("weight") or fields.get("packed") or fields.get("blocks")
    names, method = fields.keys() - {"scales"}, quantization.method
    form: Any = (main.dtype, *main.shape) if main and "scales" in fields else None
    match form:
        case (torch.float8_e4m3fn, *shape) if names <= {"weight", "zeros"} and len(shape) in (2, 3):
            return Layout(tuple(shape), _unpack_fp8, has_own_axes=False)
        case (torch.int8, rows, columns) if names <= {"weight", "zeros", "groups"} and method == "compressed-tensors":
            return Layout((rows, columns), _unpack_int8, has_own_axes=False)
        case (torch.uint8, experts, rows, groups, 16) if names == {"blocks"}:
            return Layout((experts, rows, groups * 32), _unpack_mxfp4)
        case (torch.uint8, rows, pairs) if names == {"packed"} and fields["scales"].dtype == torch.uint8:
            return Layout((rows, pairs * 2), _unpack_mxfp4)
        case (torch.int32, columns, words) if names == {"packed", "zeros"} and method == "awq":
            return Layout((words * 8, columns), _unpack_awq)
        case (torch.int32, words, rows) if names - {"groups"} == {"packed", "zeros"} and method == "gptq":
            if (per_word := rows / fields["zeros"].shape[-1]) in (4, 8):
                return Layout((rows, words * int(per_word)), _unpack_gptq)
        case (torch.int32, rows, words) if names - {"groups", "zeros"} == {"packed", "shape"}:
            columns = int(reader.read(fields["shape"])[-1])
            if words in (-(-columns // 8), -(-columns // 4)):
                return Layout((rows, columns), _unpack_compressed)
    found = ", ".join(f"{each.name} ({each.dtype}, {list(each.shape)})" for each in fields.values())
    raise ModelError(f"its {method} weights are in a layout that Reins cannot read: {found}. {USE_ANOTHER}")


def decode(name: str, layout: Layout, fields: dict[str, Tensor], quantization: Quantization) -> QuantizedMatrix:
    """Each field has a first dimension for the weights that were stacked. Their rows follow each other."""
    if len(layout.shape) == 3:
        fields = {field: tensor[0] for field, tensor in fields.items()}
    bits, codes, scales, zeros, levels, groups = layout.unpack(fields, layout.shape[-2:], quantization)
    if levels == "fp8" and (codes.amax() == 0xFF or codes.view(torch.int8).amax() == 0x7F):
        raise ModelError(f"{name} has values that are not finite, so the checkpoint is damaged; download it again")
    experts, rows, columns = codes.shape
    # E8M0, the type of a scale that is one byte, is the exponent of a float32.
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    scales = scales if scales.ndim == 3 else scales.reshape(experts, -1, 1)
    if len(scales) != experts or (zeros is not None and zeros.numel() != scales.numel()):
        raise ModelError(f"the scales of {name} do not fit its codes or its zero points")
    block = _sharing(name, rows, scales.shape[1], [1, quantization.block_rows or 1])
    group = _sharing(name, columns, scales.shape[2], quantization.groups)
    # If the last group is short, each group is cut into smaller ones that divide the row.
    part = columns if group >= columns else math.gcd(group, columns)
    if part != columns and part % 32:
        if part % 16:
            raise ModelError(f"{name} has rows of {columns} weights in groups of {group}, which Reins cannot run")
        part = 16

    def spread(values: Tensor) -> Tensor:
        values = values.repeat_interleave(block, dim=1)[:, :rows].flatten(0, 1)
        return values.repeat_interleave(max(1, group // part), dim=1)[:, : columns // part].contiguous()

    minimums = None
    if zeros is not None and (zeros != 2 ** (bits - 1)).any():
        minimums = spread(scales * zeros.reshape(scales.shape))
    if (order := _order(name, groups, group, columns)) is not None:
        codes = codes.gather(2, order[:, None].expand_as(codes))
    return QuantizedMatrix(bits, codes.flatten(0, 1).contiguous(), spread(scales), minimums, levels=levels, order=order)


def _sharing(name: str, length: int, scales: int, sizes: Iterable[int]) -> int:
    """How many rows, or columns, share each of these scales."""
    for size in (*sizes, length):
        if -(-length // size) == scales:
            return size
    raise ModelError(f"{name} has {scales} scales for {length} weights, which its quantization_config cannot mean")


def _order(name: str, groups: Tensor | None, group: int, columns: int) -> Tensor | None:
    """The order of the inputs in which each group's are consecutive, if they are not already."""
    if groups is None or (groups == -1).all():  # compressed-tensors writes -1 for no order
        return None
    ranked, order = groups.sort(dim=1, stable=True)
    usual = torch.arange(columns, device=groups.device) // group
    if groups.shape[1] != columns or (ranked != usual).any():
        raise ModelError(f"the g_idx of {name} does not put {group} inputs in each group. {USE_ANOTHER}")
    return None if (groups == usual).all() else order


def _split(words: Tensor, bits: int) -> Tensor:
    """Splits the last dimension's integers into codes, from the lowest bits up."""
    pairs = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return pairs if bits == 8 else torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def _unpack_fp8(fields: dict[str, Tensor], shape: tuple[int, ...], quantization: Quantization) -> _Unpacked:
    if "zeros" in fields and fields["zeros"].float().any():
        raise ModelError(f"its FP8 weights have zero points, which Reins cannot read. {USE_ANOTHER}")
    return _Unpacked(8, fields["weight"].view(torch.uint8), fields["scales"], levels="fp8")


def _unpack_int8(fields: dict[str, Tensor], shape: tuple[int, ...], quantization: Quantization) -> _Unpacked:
    """The weights and the zero points are signed."""
    zeros = fields["zeros"].int() + 128 if "zeros" in fields else None
    return _Unpacked(8, fields["weight"].view(torch.uint8) ^ 128, fields["scales"], zeros, groups=fields.get("groups"))


def _unpack_mxfp4(fields: dict[str, Tensor], shape: tuple[int, ...], quantization: Quantization) -> _Unpacked:
    pairs = fields["blocks"].flatten(2) if "blocks" in fields else fields["packed"]
    return _Unpacked(4, _split(pairs, 4), fields["scales"], levels="fp4")


def _unpack_gptq(fields: dict[str, Tensor], shape: tuple[int, ...], quantization: Quantization) -> _Unpacked:
    """The codes are [K, N], packed along K. The zero points are [G, N], packed along N."""
    bits = 32 * fields["packed"].shape[1] // shape[1]
    zeros = (_split(fields["zeros"], bits) + quantization.zero_offset) & (2**bits - 1)
    codes = _split(fields["packed"].mT.contiguous(), bits)
    return _Unpacked(bits, codes, fields["scales"].mT, zeros.mT, groups=fields.get("groups"))


def _unpack_awq(fields: dict[str, Tensor], shape: tuple[int, ...], quantization: Quantization) -> _Unpacked:
    """The codes are [K, N] and the zero points [G, N]. A word has four even outputs, and then the four odd ones."""

    def by_output(words: Tensor) -> Tensor:
        return _split(words.mT.contiguous(), 4).unflatten(2, (-1, 2, 4)).permute(0, 1, 4, 3, 2).flatten(1, 3)

    return _Unpacked(4, by_output(fields["packed"]), fields["scales"].mT, by_output(fields["zeros"]))


def _unpack_compressed(fields: dict[str, Tensor], shape: tuple[int, ...], quantization: Quantization) -> _Unpacked:
    """The codes are [N, K], packed along K. The zero points are [N, G]: packed along N, or else signed."""
    (rows, columns), zeros = shape, fields.get("zeros")
    bits = 4 if fields["packed"].shape[2] == -(-columns // 8) else 8
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _split(zeros.mT.contiguous(), bits).mT[:, :rows]
    elif zeros is not None:
        zeros = zeros.int() + 2 ** (bits - 1)
    codes = _split(fields["packed"], bits)[:, :, :columns]
    return _Unpacked(bits, codes, fields["scales"], zeros, groups=fields.get("groups"))
