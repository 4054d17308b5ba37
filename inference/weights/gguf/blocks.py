"""Decodes GGUF's quantized types without loss. Each function takes uint8 [rows, blocks, bytes of a block]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inference.kernels.quantized import QuantizedMatrix

# The bits that a weight takes in memory, with its share of the scales, for the types whose codes are widened to four.
WIDENED = {"Q2_K": 5.125, "Q3_K": 4.5625}


def _q8_0(blocks: Tensor) -> QuantizedMatrix:
    """32 weights: a scale, and signed codes."""
    return QuantizedMatrix(8, (blocks[..., 2:] ^ 128).flatten(1), _half(blocks, 0))


def _q4_or_q5(blocks: Tensor, bits: int, has_offset: bool) -> QuantizedMatrix:
    """32 weights: a scale, perhaps an offset to add, perhaps the codes' fifth bits, and their low four bits."""
    codes = _fields(blocks[..., -16:], 4).flatten(2)
    if bits == 5:
        codes |= _fields(blocks[..., -20:-16], 1).transpose(2, 3).flatten(2) << 4
    return QuantizedMatrix(bits, codes.flatten(1), _half(blocks, 0), -_half(blocks, 2) if has_offset else None)


def _q4_k_or_q5_k(blocks: Tensor, bits: int) -> QuantizedMatrix:
    """256 weights: two super-scales, eight 6-bit scales and minimums, perhaps the fifth bits, and the low four bits."""
    codes = _fields(blocks[..., -128:].unflatten(2, (4, 32)), 4).flatten(2, 3)
    if bits == 5:
        codes |= _fields(blocks[..., 16:48], 1) << 4
    # Of the scales, and then of the minimums, the first four have a byte each. The top two bits of those bytes belong
    # to the last four, whose low bits share four more bytes.
    first, shared = blocks[..., 4:12].unflatten(2, (2, 4)), _fields(blocks[..., 12:16], 4)
    scales, minimums = torch.cat((first & 63, shared | (first >> 6 << 4)), dim=3).unbind(2)
    supers = _half(blocks, 0), _half(blocks, 2)
    return QuantizedMatrix(bits, codes.flatten(1), _times(scales, supers[0]), _times(minimums, supers[1]), *supers)


def _q6_k(blocks: Tensor) -> QuantizedMatrix:
    """256 weights in two halves: the codes' low four bits, their high two, 16 signed scales, and a super-scale."""
    low = _fields(blocks[..., :128].unflatten(2, (2, 64)), 4).flatten(1)
    high = _fields(blocks[..., 128:192].unflatten(2, (2, 32)), 2).flatten(1)
    supers = _half(blocks, 208)
    return QuantizedMatrix(6, low | (high << 4), _times(blocks[..., 192:208].view(torch.int8), supers), None, supers)


def _q2_k(blocks: Tensor) -> QuantizedMatrix:
    """256 weights: 16 scales and minimums of four bits, 2-bit codes, and two super-scales."""
    codes = _fields(blocks[..., 16:80].unflatten(2, (2, 32)), 2).flatten(1)
    scales, minimums = _fields(blocks[..., :16], 4).unbind(2)
    supers = _half(blocks, 80), _half(blocks, 82)
    return QuantizedMatrix(4, codes, _times(scales, supers[0]), _times(minimums, supers[1]), *supers)


def _q3_k(blocks: Tensor) -> QuantizedMatrix:
    """256 weights: the codes' third bits, their low two, 16 scales of six bits, and a super-scale."""
    low = _fields(blocks[..., 32:96].unflatten(2, (2, 32)), 2).flatten(1)
    codes = (low | (_fields(blocks[..., :32], 1).flatten(1) << 2)) + 4  # its zero is 4, and that of four bits is 8
    scales = _fields(blocks[..., 96:104], 4).flatten(2) | (_fields(blocks[..., 104:108], 2).flatten(2) << 4)
    supers = _half(blocks, 108)
    return QuantizedMatrix(4, codes, _times(scales.view(torch.int8) - 32, supers), None, supers)


def _iq4_nl(blocks: Tensor) -> QuantizedMatrix:
    """32 weights: a scale, and the codes of uneven levels."""
    return QuantizedMatrix(4, _fields(blocks[..., 2:], 4).flatten(1), _half(blocks, 0), levels="iq4")


def _iq4_xs(blocks: Tensor) -> QuantizedMatrix:
    """256 weights: a super-scale, the high two bits of eight scales, their low four, and codes like IQ4_NL's."""
    codes = _fields(blocks[..., 8:].unflatten(2, (8, 16)), 4).flatten(1)
    high = _fields(blocks[..., :4], 2)[..., 2:].transpose(2, 3).flatten(2)
    scales = _fields(blocks[..., 4:8], 4).transpose(2, 3).flatten(2) | (high << 4)
    supers = _half(blocks, 0)
    return QuantizedMatrix(4, codes, _times(scales.view(torch.int8) - 32, supers), None, supers, levels="iq4")


def _mxfp4(blocks: Tensor) -> QuantizedMatrix:
    """32 weights: an exponent that is biased by 127, and 4-bit floats."""
    bits = (blocks[..., 0].int() << 23).clamp_(min=1 << 22)  # the least power is subnormal in float32
    return QuantizedMatrix(4, _fields(blocks[..., 1:], 4).flatten(1), bits.view(torch.float32), levels="fp4")


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16)[..., 0].float()


def _fields(data: Tensor, bits: int) -> Tensor:
    """Splits [..., bytes] into [..., 8 / bits, bytes], with the lowest bits first."""
    words = data.clone(memory_format=torch.contiguous_format).view(torch.int32)  # these shift much faster than bytes
    mask = (2**bits - 1) * 0x01010101
    return torch.stack([(words >> shift) & mask for shift in range(0, 8, bits)], dim=-2).view(torch.uint8)


def _times(integers: Tensor, supers: Tensor) -> Tensor:
    return (integers * supers[..., None]).flatten(1)


DECODERS: dict[str, Callable[[Tensor], QuantizedMatrix]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_q4_or_q5, bits=4, has_offset=False),
    "Q4_1": partial(_q4_or_q5, bits=4, has_offset=True),
    "Q5_0": partial(_q4_or_q5, bits=5, has_offset=False),
    "Q5_1": partial(_q4_or_q5, bits=5, has_offset=True),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_k_or_q5_k, bits=4),
    "Q5_K": partial(_q4_k_or_q5_k, bits=5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
