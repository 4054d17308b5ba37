"""Tells whether files are still the same, without reading all of them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from inference.interface.errors import ModelError

SAMPLE_BYTES = 4096
SAMPLES_PER_FILE = 4096


class Stamps:
    """Notices when files change. It compares their ctime, which unlike their mtime cannot be set."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: self._stamp(path) for path in paths}

    def check(self, paths: Iterable[Path] | None = None) -> None:
        for path in paths or self._stamps:
            if self._stamp(path) != self._stamps[path]:
                raise ModelError(f"{path.name} changed while it was being read. Try again once it is complete")

    @staticmethod
    def _stamp(path: Path) -> tuple[int, int, int] | None:
        found = path.stat() if path.exists() else None
        return found and (found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def fingerprint_files(paths: dict[str, Path], description: bytes = b"") -> str:
    """Hashes each file with its label. A large file is sampled evenly, so any size is quick."""
    digest = hashlib.sha256(description)
    for label, path in paths.items():
        size = path.stat().st_size
        digest.update(f"{label}:{size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES_PER_FILE)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
