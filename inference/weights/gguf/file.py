"""Reads a GGUF file's metadata, the list of its tensors, and their bytes.

The `gguf` package's own reader makes NumPy arrays for every string, which takes many seconds for a vocabulary.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from torch import Tensor

from inference.interface.errors import ModelError
from inference.kernels.quantized import Matrix, join_rows, row_chunks
from inference.weights.files import Entry, Reader
from inference.weights.gguf.blocks import DECODERS

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
LONGEST_HEADER = 2**28  # the largest vocabularies take a sixteenth of this
_READ_BYTES = 2**20
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by GGUFValueType


class Listed(NamedTuple):
    offset: int  # from the start of the file
    kind: str  # as in "Q4_K"
    shape: tuple[int, ...]  # in torch's order


@dataclass(frozen=True)
class TensorEntry:
    reader: Reader
    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        weights, size = _block_sizes(self.kind)
        return math.prod(self.shape) // weights * size

    def read(self, device: torch.device) -> Tensor:
        """Gives floats in their shape. If they are quantized, the last dimension has the bytes of a row instead."""
        stored = self.reader.read(Entry(self.path.name, self.path, torch.uint8, (self.size,), self.offset), device)
        return stored.view(FLOATS.get(self.kind, torch.uint8)).view(*self.shape[:-1], -1)


def decode(rows: Tensor, kind: str) -> Matrix:
    """Takes two dimensions of what `TensorEntry.read` gives."""
    if kind in FLOATS:
        return rows
    weights, size = _block_sizes(kind)
    blocks = rows.unflatten(1, (-1, size))
    chunks = row_chunks((len(blocks), blocks.shape[1] * weights), rows.device)
    return join_rows((DECODERS[kind](blocks[each]) for each in chunks), len(blocks))


def read_header(path: Path, reader: Reader) -> tuple[dict[str, Any], dict[str, TensorEntry]]:
    """Returns the metadata and the tensors. Refuses a file that is cut short."""
    with path.open("rb") as file:
        metadata, listed = parse_header(file, path.name)
    entries, size = {name: TensorEntry(reader, path, *each) for name, each in listed.items()}, path.stat().st_size
    if (end := max((each.offset + each.size for each in entries.values()), default=0)) > size:
        raise ModelError(f"{path.name} is truncated: it has {size:,} of its {end:,} bytes. Download it again")
    return metadata, entries


def parse_header(file: BinaryIO, name: str) -> tuple[dict[str, Any], dict[str, Listed]]:
    """Reads little more than the header, so `file` may be a download. Refuses a type that cannot be decoded."""
    if file.read(4) != b"GGUF":
        raise ModelError(f"{name} is not a GGUF file, since it does not start with those letters")
    cursor = _Cursor(file, name)
    if (version := cursor.number("I")) not in (2, 3):
        raise ModelError(f"{name} has GGUF version {version}. Reins reads 2 and 3, in little-endian order")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(key_count)}
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    start = -(-cursor.at // alignment) * alignment
    return metadata, {own: Listed(start + at, _kind(own, shape, kind), shape) for own, shape, kind, at in tensors}


def _kind(name: str, shape: tuple[int, ...], number: int) -> str:
    kind = next((each.name for each in GGMLQuantizationType if each == number), f"number {number}")
    if kind not in FLOATS and kind not in DECODERS:
        raise ModelError(
            f"its tensor {name} has the type {kind}, and Reins runs only {', '.join([*DECODERS, *FLOATS])}. "
            "Choose a file such as Q4_K_M or Q8_0, or run this one on llama.cpp and pass --upstream"
        )
    if kind in DECODERS and (len(shape) < 2 or shape[-1] % _block_sizes(kind)[0]):
        raise ModelError(f"its tensor {name} has the shape {list(shape)}, which the type {kind} cannot hold")
    return kind


def _block_sizes(kind: str) -> tuple[int, int]:
    """The weights and the bytes of a block."""
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]]


class _Cursor:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name, self._data, self.at = file, name, bytearray(b"GGUF"), 4

    def number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind != GGUFValueType.ARRAY:
            raise ModelError(f"{self._name} is damaged: its metadata has the unknown type {kind}")
        kind, count = self.number("I"), self.number("Q")
        return self._numbers(_SCALARS[kind], count) if kind in _SCALARS else [self.value(kind) for _ in range(count)]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Reads a tensor's name, shape, type and offset."""
        return self.text(), tuple(self._numbers("Q", self.number("I"))[::-1]), self.number("I"), self.number("Q")

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def _take(self, size: int) -> bytearray:
        self.at += size
        while self.at > len(self._data):
            if self.at > LONGEST_HEADER or not (more := self._file.read(_READ_BYTES)):
                raise ModelError(f"{self._name} is truncated or damaged: it ends in its header. Download it again")
            self._data += more
        return self._data[self.at - size : self.at]
