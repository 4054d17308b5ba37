"""What loading asks of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from inference.interface.errors import ModelError
from inference.kernels.quantized import Parts
from inference.models.vision import Vision


class StoredTensor(NamedTuple):
    """`read` gives memory of its own on that device, so that a later change to a file cannot reach the model.

    It gives a Tensor of this shape, in any floating dtype. A weight that is quantized, or that is stored in pieces,
    comes as Parts instead. Their rows are always outputs, also if the module holds the transpose. For experts, each
    part is [experts * the part's outputs, inputs].
    """

    shape: tuple[int, ...]  # that of the parameter in transformers
    read: Callable[[torch.device], Tensor | Parts]


Tensors = Mapping[str, StoredTensor]  # by their names in the model's state_dict


class Identity(NamedTuple):
    """What names a model's weights in the records."""

    fingerprint: str
    commit: str | None
    quantization: str | None


class WeightSource(ABC):
    """A model as it is stored. Making one checks all that the small files can show, and reads no weights."""

    config: Any  # of the text model, with no quantization_config
    generation_config: Any
    quantization: str | None = None  # the name of the format, if any weight is quantized

    @abstractmethod
    def read_tokenizer(self) -> Any:
        """Returns a transformers tokenizer."""

    @abstractmethod
    def identify(self) -> Identity:
        """Downloads the weights, if need be."""

    @abstractmethod
    def tensors(self, skeleton: Any) -> Tensors:
        """Downloads the weights if need be, and refuses them unless they are exactly those that `skeleton` needs.

        A tied head is left out, unless it is stored with other values than the embeddings.
        """

    def read_vision(self, tokenizer: Tokenizer) -> Vision | None:
        """None unless it has both a processor and a tower for images. Downloads the weights, if need be."""
        return None

    @property
    def has_tower(self) -> bool:
        return False

    def with_weights_in(self, folder: Path | None) -> "WeightSource":
        """The same model, with the values of these safetensors files. None stands for its own files."""
        raise ModelError("the model was not started from a checkpoint, so its weights cannot be replaced")

    def tower_tensors(self, skeleton: Any) -> Tensors:
        """As `tensors`, for the skeleton of the tower that `read_vision` has found."""
        return self.tensors(skeleton)

    def count_bytes(self, skeleton: Any, dtype: torch.dtype) -> int:
        """About how much memory the weights take as they are stored, with the unquantized ones in `dtype`."""
        return int(skeleton.num_parameters() * dtype.itemsize)


class ModelInMemory(WeightSource):
    """A transformers model that is already loaded."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.config, self.generation_config = model.config, model.generation_config

    def read_tokenizer(self) -> Any:
        return self._tokenizer

    def identify(self) -> Identity:
        return Identity(f"{id(self._model):x}", None, None)

    def tensors(self, skeleton: Any) -> Tensors:
        state = self._model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        return {name: _copied(state[name].detach()) for name in first_names.values()}


def _copied(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tuple(tensor.shape), lambda device: tensor.to(device, copy=True))
