"""Keeps a copy of the weights that an update names, since a trainer soon overwrites or deletes its own."""

import shutil
from pathlib import Path

from filelock import FileLock

from inference.interface.errors import ModelError
from inference.models.fingerprints import Stamps, fingerprint_files

SINGLE = "model.safetensors"
COPIED = "*.safetensors", "*.safetensors.index.json", "config.json"  # so no pickle and no code is ever read


def keep(path: str, copy: Path, fingerprint: str | None = None) -> str:
    """Copies the files at `path`, unless that has been done, and returns their fingerprint.

    With `fingerprint`, only those weights will do. The engines of one machine share the copy.
    """
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.parent / ".lock"):
        if copy.is_dir():
            return _fingerprint(copy)
        files, partial = _files_at(Path(path).expanduser()), copy.with_suffix(".partial")
        stamps = Stamps(files.values())
        partial.mkdir(exist_ok=True)
        try:
            for name, file in files.items():
                shutil.copyfile(file, partial / name)
            stamps.check()
            if fingerprint not in (None, found := _fingerprint(partial)):
                raise ModelError("its files are no longer those of this version")
            partial.rename(copy)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return found


def _files_at(path: Path) -> dict[str, Path]:
    if path.suffix == ".safetensors" and path.is_file():
        return {SINGLE: path}
    if path.is_file():
        raise ModelError("it is a file of another kind. Name a .safetensors file, or the folder that has them")
    if not path.is_dir():
        raise ModelError("the engine's machine has no such folder")
    files = {each.name: each for pattern in COPIED for each in path.glob(pattern) if each.is_file()}
    if "adapter_model.safetensors" in files and SINGLE not in files:
        raise ModelError("it is a LoRA adapter. Load it with /v1/load_lora_adapter")
    if not any(name.endswith(".safetensors") for name in files):
        raise ModelError("it has no .safetensors file. A pickle is never read, so save it with save_pretrained()")
    return files


def _fingerprint(folder: Path) -> str:
    return fingerprint_files({each.name: each for each in sorted(folder.iterdir())})
