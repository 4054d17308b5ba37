"""Finds or downloads the files of a peft adapter, and keeps a copy of them under their hash.

A trainer often saves each new adapter over the last. The copy lets an engine that restarts go on with the weights that
its requests were admitted for.
"""

import hashlib
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from inference.interface.errors import ModelError
from inference.models.fingerprints import Stamps

CONFIG, WEIGHTS = FILES = "adapter_config.json", "adapter_model.safetensors"
SPARED_SECONDS = 60  # another engine may have just made a copy, and not have recorded it yet


def locate(path: str) -> Path:
    """The folder that holds the adapter, downloaded first if `path` is a Hugging Face id."""
    folder = Path(path).expanduser()
    if folder.is_file():
        raise ModelError(f"it is a file. Name the folder in which peft has saved {CONFIG} and {WEIGHTS}")
    if not folder.is_dir():
        if path.startswith(("/", ".", "~")):
            raise ModelError("the engine's machine has no such folder")
        from inference.models import hub  # Its imports take time, and an engine's start does not need them.

        folder = hub.download(path, None, list(FILES))
    if not (folder / CONFIG).is_file():
        raise ModelError(f"it has no {CONFIG}, so it is not an adapter that peft has saved")
    if not (folder / WEIGHTS).is_file():
        raise ModelError(f"it has no {WEIGHTS}. A pickle is never read, so save it with safe_serialization=True")
    return folder


def keep(path: str, copies: Path, fingerprint: str | None = None) -> Path:
    """Returns the folder of the copy, whose name is its fingerprint. With `fingerprint`, only those weights will do."""
    if fingerprint and (copies / fingerprint).is_dir():
        return copies / fingerprint
    folder = locate(path)
    copies.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=copies) as scratch:
        copy, stamps, digest = Path(scratch, "copy"), Stamps(folder / name for name in FILES), hashlib.sha256()
        copy.mkdir()
        for name in FILES:
            with shutil.copyfile(folder / name, copy / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        stamps.check()
        if fingerprint not in (None, digest.hexdigest()):
            raise ModelError("its files are no longer those that were loaded under this name")
        kept = copies / digest.hexdigest()
        try:
            copy.rename(kept)
        except OSError:
            if not kept.is_dir():
                raise
            (kept / CONFIG).touch()
    return kept


def discard_others(copies: Path, fingerprints: Collection[str | None]) -> None:
    for folder in copies.glob("*"):
        if folder.name not in fingerprints and _is_old(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _is_old(folder: Path) -> bool:
    try:
        return all(each.stat().st_mtime < time.time() - SPARED_SECONDS for each in [folder, *folder.rglob("*")])
    except OSError:  # another engine is moving or deleting it
        return False
