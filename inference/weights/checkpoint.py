"""A folder of safetensors or PyTorch files, as transformers saves it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from inference.interface.options import EngineOptions
from inference.models import checkpoint
from inference.weights import checks
from inference.weights.source import Identity, StoredTensor, Tensors, WeightSource


class Checkpoint(WeightSource):
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self._folder, self._options = folder, options
        self.config = checkpoint.read_config(folder, options)
        self.quantization = checks.check_description(folder, self.config, options.trust_remote_code)
        self.generation_config = checkpoint.read_generation_config(folder, self.config)

    def read_tokenizer(self) -> Any:
        return checkpoint.read_tokenizer(self._folder, self._options)

    def identify(self) -> Identity:
        checkpoint.fetch_weights(self._options.model, self._folder)
        commit = checkpoint.commit_of(self._options.model, self._folder)
        return Identity(checkpoint.fingerprint(self._folder), commit, self.quantization)

    def tensors(self, skeleton: Any) -> Tensors:
        checkpoint.fetch_weights(self._options.model, self._folder)
        checks.check_files(self._folder, is_quantized=bool(self.quantization))
        return {
            name: StoredTensor(tuple(meta.shape), partial(_read, path, name))
            for path in checks.loaded_files(self._folder)
            for name, meta in load_state_dict(str(path), map_location="meta").items()
        }


def _read(path: Path, name: str, device: torch.device) -> Tensor:
    if path.suffix == ".bin":
        return torch.load(path, "cpu", mmap=True)[name].to(device, copy=True)
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).to(device, copy=True)
