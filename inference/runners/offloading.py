"""Moves the contents of tensors out of a device's memory, and back."""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from typing import IO

import torch
from torch import Tensor, UntypedStorage

from inference.interface.control import Tick

CHUNK_BYTES = 2**24

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Offloaded:
    """The bytes are kept as they are packed, so getting them back needs neither the model's files nor any packing."""

    @torch.inference_mode()
    def __init__(self, tensors: Iterable[Tensor], store: IO[bytes], tick: Tick) -> None:
        """Writes the tensors to `store`, and frees their memory only once all of them are there."""
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors if each.numel()}
        self._sizes, self._store = [(each, each.nbytes()) for each in storages.values()], store
        for chunk, buffer in self._chunks(tick):
            store.write(buffer.copy_(chunk).numpy().data)
        store.flush()
        self.free()

    def free(self) -> None:
        for storage, _ in self._sizes:
            discard(storage)

    @torch.inference_mode()
    def restore(self, tick: Tick) -> None:
        """It can be repeated, as after memory has run out."""
        for storage, size in self._sizes:
            if storage.nbytes() != size:
                storage.resize_(size)
        self._store.seek(0)
        for chunk, buffer in self._chunks(tick):
            self._store.readinto(buffer.numpy().data)  # type: ignore[attr-defined]
            chunk.copy_(buffer)

    def close(self) -> None:
        self._store.close()

    def _chunks(self, tick: Tick) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of each storage, with a buffer of its size on the host."""
        is_pinned = any(storage.device.type == "cuda" for storage, _ in self._sizes)
        buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=is_pinned)
        for storage, _ in self._sizes:
            for chunk in torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(CHUNK_BYTES):
                yield chunk, buffer[: len(chunk)]
                tick()


def discard(storage: UntypedStorage) -> None:
    """Frees the memory. Memory that NumPy shares keeps its address, which programs hold, and loses only its pages."""
    if storage.resizable():
        storage.resize_(0)
        return
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    if (size := (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        _madvise(start, size, mmap.MADV_DONTNEED)
