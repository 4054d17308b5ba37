"""Quantized matrices in the one form that every device packs its own layout from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

GROUP = 32  # the columns that share a scale, when a matrix is quantized as it loads
SUPER_GROUP = 256  # the columns that share a super-scale
CHUNK_WEIGHTS = 2**18  # converting a matrix in chunks of this size keeps the intermediate results in the cache
FP8_MAX = 448.0
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# The value of each code, for the types whose values are not evenly spaced.
LEVELS = {
    "iq4": torch.tensor([-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
    "fp4": torch.tensor([*_FP4, *(-value for value in _FP4)]),  # E2M1, as in MXFP4
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
}


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is `scale * code - minimum`. With no minimums it is `scale * (code - 2 ** (bits - 1))`, and with
    `levels` it is `scale * LEVELS[levels][code]`.

    It takes a byte for each weight, so a matrix is in this form only while it is being packed.

    If there are super-scales, as in GGUF's K-quants, those are exact in float16, and each scale is its super-scale
    times a whole number from -128 to 127. The same goes for minimums. A device may use that to store them in fewer
    bytes, or may ignore it. The scales of `fp4` are powers of two.
    """

    bits: int  # 4, 5, 6 or 8
    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]. A group is 16 consecutive columns, a multiple of 32, or a whole row
    minimums: Tensor | None = None  # like `scales`
    super_scales: Tensor | None = None  # float32 [rows, columns / SUPER_GROUP]
    super_minimums: Tensor | None = None  # like `super_scales`
    levels: str | None = None
    # int64 [experts or 1, columns]: the input that each column reads, if GPTQ has reordered them. The layer gathers its
    # inputs in this order, so kernels never see it, and `dequantize` leaves the columns as they are stored.
    order: Tensor | None = None

    @property
    def kind(self) -> tuple[int, int, bool, str | None]:
        """Matrices of one kind can be joined."""
        return self.bits, self.group, self.minimums is not None, self.levels

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that have a row for each of the matrix's."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor) and name != "order"}

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedMatrix":
        return self.map(lambda tensor: tensor[rows])

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        """Applies a function that moves, selects or pads rows to each of the tensors."""
        return replace(self, **{name: function(tensor) for name, tensor in self.tensors.items()})  # type: ignore[arg-type]

    def dequantize(self) -> Tensor:
        codes, scales = self.codes.unflatten(1, (-1, self.group)), self.scales[:, :, None]
        if self.levels:
            return LEVELS[self.levels].to(codes.device)[codes.int()].mul_(scales).flatten(1)
        if self.minimums is None:
            return codes.float().sub_(2 ** (self.bits - 1)).mul_(scales).flatten(1)
        return codes.float().mul_(scales).sub_(self.minimums[:, :, None]).flatten(1)


Matrix = Tensor | QuantizedMatrix  # [outputs, inputs]
Parts = tuple[Matrix, ...]  # matrices that read the same input, in the order of their outputs. Their types may differ


def quantize(weight: Tensor, bits: int) -> QuantizedMatrix:
    """Gives each group's weight of the largest magnitude the code 0, and then fits the scale to all of the codes."""
    groups, zero = weight.float().unflatten(1, (-1, GROUP)), 2 ** (bits - 1)
    least, most = groups.amin(dim=2, keepdim=True), groups.amax(dim=2, keepdim=True)
    inverses = (-zero / torch.where(most > -least, most, least)).nan_to_num_(0, 0, 0)
    steps = (groups * inverses).round_().clamp_(-zero, zero - 1)
    scales = torch.linalg.vecdot(groups, steps) / torch.linalg.vecdot(steps, steps).clamp_(min=1)  # least squares
    return QuantizedMatrix(bits, steps.add_(zero).to(torch.uint8).flatten(1), scales.half().float())


def quantize_to_fp8(weight: Tensor) -> QuantizedMatrix:
    """Gives each row one scale."""
    scales = weight.abs().amax(dim=1, keepdim=True).float().clamp_(min=1e-20) / FP8_MAX
    return QuantizedMatrix(8, (weight / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales, levels="fp8")


def as_float32(matrix: Matrix) -> Tensor:
    return matrix.float() if isinstance(matrix, Tensor) else matrix.dequantize()


def row_chunks(shape: tuple[int, ...], device: torch.device, multiple: int = 1) -> Iterator[slice]:
    """Cuts a matrix's rows into chunks that are converted at once. A GPU gets larger ones, for fewer launches."""
    rows = -(-CHUNK_WEIGHTS * (1 if device.type == "cpu" else 64) // (shape[1] * multiple)) * multiple
    return (slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


def join_rows(chunks: Iterable[QuantizedMatrix], rows: int) -> QuantizedMatrix:
    """Concatenates chunks of one type, which have this many rows in all. It holds only one of them at a time."""
    whole, start = None, 0
    for chunk in chunks:
        whole = whole or chunk.map(lambda tensor: tensor.new_empty(rows, tensor.shape[1]))
        for name, tensor in chunk.tensors.items():
            whole.tensors[name][start : start + len(tensor)] = tensor
        start += chunk.shape[0]
    assert whole is not None and start == rows
    return whole
