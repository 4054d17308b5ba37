"""Finds the files that `--model FILE.gguf` or `--model REPO:TYPE` names, and downloads them if need be."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from inference.interface.errors import ModelError
from inference.models import hub
from inference.weights.gguf.architectures import architecture_of
from inference.weights.gguf.file import parse_header
from inference.weights.gguf.tokenizer import tokenizer_fields

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)  # in the names of a model that is split


class GgufFiles(NamedTuple):
    paths: list[Path]
    commit: str | None = None
    label: str | None = None  # what tells this model from the others in the same commit


def locate(model: str, revision: str | None) -> GgufFiles:
    path = Path(model).expanduser()
    if path.is_file():
        if revision:
            raise ModelError("--revision has no meaning for a file. Leave it out, or give --model REPO:TYPE")
        paths = [path.with_name(name) for name in _parts(path.name)]
        if missing := [each.name for each in paths if not each.is_file()]:
            raise ModelError(f"it is split into {len(paths)} files, and {missing[0]} is not beside it")
        return GgufFiles(paths)
    repository, colon, wanted = model.partition(":")
    if not colon:
        raise ModelError("there is no such file. For a file on Hugging Face, write REPO:TYPE, as in team/model:Q4_K_M")
    commit, paths = hub.download_chosen(repository, revision, lambda names: _choose(names, wanted), _check_header)
    return GgufFiles(paths, commit, wanted if wanted.lower().endswith(".gguf") else wanted.upper())


def _check_header(file: BinaryIO, name: str) -> None:
    """Refuses a type, an architecture or a tokenizer before its weights are downloaded."""
    metadata, _ = parse_header(file, name)
    if not metadata.get("split.no"):  # only a model's first file describes it
        architecture_of(metadata)
        tokenizer_fields(metadata)


def _choose(names: Iterable[str], wanted: str) -> list[str]:
    """`wanted` is a file's whole name, or the type that ends it. An image encoder is not a model."""
    models = {PART.sub("", name): name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name}
    ending = re.compile(rf"(^|[-./]|(?<=[^\d_])_){re.escape(PART.sub('', wanted))}(\.gguf)?$", re.IGNORECASE)
    found = [wanted] if wanted in models else sorted(filter(ending.search, models))
    if not found:
        raise ModelError(
            f"it has no GGUF file for {wanted!r}. Its GGUF files are: {', '.join(sorted(models)) or 'none'}"
        )
    if len(found) > 1:
        raise ModelError(
            f"it has several files for {wanted}, so write a whole name after the colon: {', '.join(found)}"
        )
    return _parts(models[found[0]])


def _parts(name: str) -> list[str]:
    if not (found := PART.search(name)):
        return [name]
    return [PART.sub(f"-{number:05}-of-{found[2]}", name) for number in range(1, int(found[2]) + 1)]
