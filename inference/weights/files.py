"""Reads the tensors of safetensors and PyTorch files into memory of their own."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from inference.interface.errors import ModelError, cause_of
from inference.models.fingerprints import Stamps

CHUNK_BYTES = 2**22  # what one thread reads at once. It is also all that the thread holds on the way to a GPU
THREADS = 8  # one thread copies from the page cache more slowly than a GPU's bus takes the bytes
DTYPES = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}
CPU = torch.device("cpu")


class Entry(NamedTuple):
    """A tensor in a file."""

    name: str
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int | None  # of its bytes, in a safetensors file

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Piece(NamedTuple):
    path: Path
    offset: int
    size: int


def read_entries(path: Path) -> list[Entry]:
    try:
        if path.suffix != ".safetensors":
            tensors = {name: each for name, each in load_state_dict(str(path), "meta").items() if torch.is_tensor(each)}
            return [Entry(name, path, each.dtype, tuple(each.shape), None) for name, each in tensors.items()]
        with safe_open(path, "pt"), path.open("rb") as file:  # the library validates the header, but hides the offsets
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except Exception as error:
        raise ModelError(f"{path.name} is damaged or incomplete; download it again ({cause_of(error)})") from error
    header.pop("__metadata__", None)
    if unknown := {each["dtype"] for each in header.values()} - DTYPES.keys():
        raise ModelError(f"{path.name} has tensors of the type {min(unknown)}, which Reins cannot read")
    return [
        Entry(name, path, DTYPES[each["dtype"]], tuple(each["shape"]), start + each["data_offsets"][0])
        for name, each in header.items()
    ]


class Reader:
    """A safetensors file is never mapped. Of PyTorch's files, only the latest stays mapped, until the reader goes."""

    def __init__(self, stamps: Stamps) -> None:
        self._stamps = stamps
        self._unpickled = lru_cache(maxsize=1)(load_state_dict)
        self._pool = ThreadPoolExecutor(THREADS, "reins-read")

    def read(self, entry: Entry, device: torch.device = CPU) -> Tensor:
        return self.stack([entry], device)[0]

    def stack(self, entries: Sequence[Entry], device: torch.device) -> Tensor:
        """Reads tensors of one shape and type, such as those of a layer's experts, as [entries, *shape]."""
        first = entries[0]
        if odd := [each for each in entries if (each.shape, each.dtype) != (first.shape, first.dtype)]:
            raise ModelError(f"{odd[0].name} has another shape or type than {first.name}")
        out = torch.empty(len(entries), *first.shape, dtype=first.dtype, device=device)
        try:
            if first.offset is None:
                for index, entry in enumerate(entries):
                    out[index] = self._unpickled(str(entry.path))[entry.name]
            else:
                self._fill(out.view(-1).view(torch.uint8), entries)
        finally:
            self._stamps.check({entry.path for entry in entries})
        return out

    def are_equal(self, one: Entry, other: Entry) -> bool:
        """Compares two tensors' bytes, a chunk at a time."""
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        pairs = zip(_sections(one), _sections(other), strict=True)
        return all(torch.equal(self.read(first), self.read(second)) for first, second in pairs)

    def _fill(self, out: Tensor, entries: Sequence[Entry]) -> None:
        with ExitStack() as files:
            opened = {path: files.enter_context(path.open("rb")).fileno() for path in {each.path for each in entries}}
            chunks = out.split(CHUNK_BYTES)
            run: Any = map if len(chunks) == 1 else self._pool.map
            list(run(partial(_read_chunk, opened), chunks, _chunks(entries)))


def _sections(entry: Entry) -> list[Entry]:
    if entry.offset is None:
        return [entry]
    pieces = (piece for [piece] in _chunks([entry]))
    return [entry._replace(dtype=torch.uint8, shape=(piece.size,), offset=piece.offset) for piece in pieces]


def _chunks(entries: Sequence[Entry]) -> Iterator[list[_Piece]]:
    """Cuts the entries' bytes, laid end to end, into chunks."""
    chunk, room = [], CHUNK_BYTES
    for entry in entries:
        offset, left = entry.offset or 0, entry.size
        while size := min(left, room):
            chunk.append(_Piece(entry.path, offset, size))
            offset, left, room = offset + size, left - size, room - size
            if not room:
                yield chunk
                chunk, room = [], CHUNK_BYTES
    if chunk:
        yield chunk


@torch.inference_mode()  # a thread does not inherit the mode in which `out` was made
def _read_chunk(opened: dict[Path, int], out: Tensor, pieces: list[_Piece]) -> None:
    host = out if out.is_cpu else torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)[: len(out)]
    rest = host.numpy().data
    for path, offset, size in pieces:
        if os.preadv(opened[path], [rest[:size]], offset) != size:
            raise ModelError(f"{path.name} is damaged or incomplete; download it again")
        rest = rest[size:]
    out.copy_(host)
