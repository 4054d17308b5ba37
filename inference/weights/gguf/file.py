"""Reads a GGUF file's metadata and the list of its tensors.

The `gguf` package's own reader makes NumPy arrays for every string, which takes many seconds for a vocabulary.
"""

import math
import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from torch import Tensor

from inference.interface.errors import ModelError
from inference.kernels.quantized import Matrix, join_rows, row_chunks
from inference.weights.gguf.blocks import DECODERS

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by GGUFValueType


@dataclass(frozen=True)
class TensorEntry:
    path: Path
    version: tuple[int, ...]  # of the file, when its header was read
    offset: int
    kind: str  # as in "Q4_K"
    shape: tuple[int, ...]  # in torch's order

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.kind]]
        return math.prod(self.shape) // weights * size

    def read(self, device: torch.device) -> Matrix:
        """It reads and does not map the file, whose pages would otherwise count as this process's memory."""
        with self.path.open("rb") as file:
            stored = np.fromfile(file, np.uint8, self.size, offset=self.offset)
            if _version(os.fstat(file.fileno())) != self.version:
                raise ModelError(f"{self.path.name} changed while it was being read. Start again once it is written")
        data = torch.from_numpy(stored).to(device)
        if self.kind in FLOATS:
            return data.view(FLOATS[self.kind]).view(self.shape)
        blocks: Tensor = data.view(self.shape[0], -1, GGML_QUANT_SIZES[GGMLQuantizationType[self.kind]][1])
        chunks = (DECODERS[self.kind](blocks[rows]) for rows in row_chunks(self.shape, data.device))
        return join_rows(chunks, len(blocks))


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, TensorEntry]]:
    """Returns the metadata and the tensors. Refuses a file that is cut short, or has a type that cannot be decoded."""
    status = path.stat()
    size, stamp = status.st_size, _version(status)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{path.name} is not a GGUF file, since it does not start with those letters")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cursor = _Cursor(data, path)
            if (version := cursor.number("I")) not in (2, 3):
                raise ModelError(f"{path.name} has GGUF version {version}. Reins reads 2 and 3, in little-endian order")
            tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
            metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(key_count)}
            listed = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    start = -(-cursor.at // alignment) * alignment
    entries = {name: _entry(path, stamp, name, shape, kind, start + offset) for name, shape, kind, offset in listed}
    if (end := max((each.offset + each.size for each in entries.values()), default=0)) > size:
        raise ModelError(f"{path.name} is truncated: it has {size:,} of its {end:,} bytes. Download it again")
    return metadata, entries


def _entry(
    path: Path, stamp: tuple[int, ...], name: str, shape: tuple[int, ...], number: int, offset: int
) -> TensorEntry:
    kind = next((each.name for each in GGMLQuantizationType if each == number), f"number {number}")
    if kind not in FLOATS and kind not in DECODERS:
        raise ModelError(
            f"its tensor {name} has the type {kind}, and Reins runs only {', '.join([*DECODERS, *FLOATS])}. "
            "Choose a file such as Q4_K_M or Q8_0, or run this one on llama.cpp and pass --upstream"
        )
    if kind in DECODERS and (len(shape) != 2 or shape[1] % GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]):
        raise ModelError(f"its tensor {name} has the shape {list(shape)}, which the type {kind} cannot hold")
    return TensorEntry(path, stamp, offset, kind, shape)


class _Cursor:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self._data, self._path, self.at = data, path, 4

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
            raise ModelError(f"{self._path.name} is damaged: its metadata has the unknown type {kind}")
        kind, count = self.number("I"), self.number("Q")
        return self._numbers(_SCALARS[kind], count) if kind in _SCALARS else [self.value(kind) for _ in range(count)]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset."""
        return self.text(), tuple(self._numbers("Q", self.number("I"))[::-1]), self.number("I"), self.number("Q")

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def _take(self, size: int) -> bytes:
        if self.at + size > len(self._data):
            raise ModelError(f"{self._path.name} is truncated or damaged: it ends in its header. Download it again")
        self.at += size
        return self._data[self.at - size : self.at]
