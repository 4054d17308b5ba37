"""Reads a model of the Llama family one layer at a time, so that a quantized model is never held in 16 bits.

The model starts as transformers' modules without their weights. Each layer is filled, run on the check's prompt, and
then handed to the fused path. So the check at start-up compares that path with transformers' own code on the same
quantized weights, and no weight is read twice.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.modeling_utils import load_state_dict

from inference.interface.errors import ModelError
from inference.kernels.quantized import GROUP, Matrix, QuantizedMatrix, as_float32, join_rows, quantize, row_chunks
from inference.models import formats, llama
from inference.models.checkpoint import configured_window

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BITS = {"int8": 8, "int4": 4}
HEAD_BITS = 8  # an error in the head goes straight into the logits, so `int4` leaves it more bits


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Matrix]


Tensors = Mapping[str, StoredTensor]  # by their names in transformers


def tensors_in_files(paths: list[Path]) -> Tensors:
    """A file is mapped again for each tensor, so that the pages which have been read do not stay in this process."""

    def read(path: Path, name: str) -> Tensor:
        return torch.load(path, "cpu", mmap=True)[name] if path.suffix == ".bin" else _read_safetensor(path, name)

    return {
        name: StoredTensor(tuple(meta.shape), partial(read, path, name))
        for path in paths
        for name, meta in load_state_dict(str(path), map_location="meta").items()
    }


def tensors_in_model(source: Any) -> Tensors:
    return {name: StoredTensor(tuple(each.shape), each.detach) for name, each in source.named_parameters()}


def skeleton(config: Any, device: torch.device) -> Any:
    """The model with no memory for its weights."""
    if config.model_type not in llama.FAMILIES or config.hidden_act != "silu":
        families = ", ".join(llama.FAMILIES)
        raise ModelError(f"--quantize works for the families {families} with SiLU, and this is a {config.model_type}")
    with torch.device("meta"):
        source = AutoModelForCausalLM.from_config(deepcopy(config), dtype=torch.float32, attn_implementation="eager")
    source.model.rotary_emb = type(source.model.rotary_emb)(config).to(device)
    return source.eval().requires_grad_(False)


def check_names(source: Any, tensors: Tensors, cure: str = formats.WRONG_CONFIG) -> None:
    """The tensors must be those of the skeleton. A tied head may be stored or not."""
    wanted = {name: tuple(each.shape) for name, each in source.named_parameters(remove_duplicate=False)}
    if source.config.tie_word_embeddings and HEAD not in tensors:
        del wanted[HEAD]
    both = ((name, tensors[name].shape, wanted[name]) for name in wanted.keys() & tensors.keys())
    report = {
        "unexpected_keys": tensors.keys() - wanted.keys(),
        "missing_keys": wanted.keys() - tensors.keys(),
        "mismatched_keys": [(name, stored, shape) for name, stored, shape in both if stored != shape],
    }
    formats.check_report(source, report, is_quantized=False, wrong_config=cure)


def fill(source: Any, tensors: Tensors, dtype: torch.dtype) -> Any:
    """Reads all of an unquantized model into its skeleton."""
    weights = {name: _checked(name, each.read()).to(dtype) for name, each in tensors.items()}  # type: ignore[union-attr]
    source.load_state_dict({HEAD: weights[EMBEDDINGS]} | weights, assign=True)
    if HEAD not in weights:
        source.lm_head.weight = source.model.embed_tokens.weight
    return source.requires_grad_(False)


class LayerStream:
    """Fills a skeleton as a fused path takes `weights()`. `method` is a key of BITS, or None to keep what is stored."""

    def __init__(
        self, source: Any, tensors: Tensors, method: str | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._source, self._tensors, self._dtype, self._device = source, tensors, dtype, device
        self._bits = BITS[method] if method else None
        self._logits: Tensor | None = None

    def weights(self, tokens: list[int], rows: list[int]) -> llama.Weights:
        """Call it once. As the layers are taken, it computes the logits of these rows of `tokens`."""
        source, is_tied = self._source, self._is_tied()
        head = self._matrix(EMBEDDINGS if is_tied else HEAD, self._bits and HEAD_BITS)
        embeddings = head if is_tied else self._matrix(EMBEDDINGS, self._bits)
        source.model.embed_tokens, source.lm_head = _Linear(embeddings, None), _Linear(head, None)
        self._fill(source.model.norm, "model.norm")
        layers = llama.convert_layers(self._run_layers(tokens, rows), source.config)
        return llama.assemble(source, layers, self._dtype, self._device, is_quantized=True)

    def finish(self) -> Tensor:
        """Returns the logits, and frees the matrices that the skeleton still holds."""
        assert self._logits is not None, "the fused path has not taken every layer"
        del self._source.lm_head, self._source.model.embed_tokens
        return self._logits

    def _run_layers(self, tokens: list[int], rows: list[int]) -> Iterator[Any]:
        source, model = self._source, self._source.model
        hidden = as_float32(model.embed_tokens.weight[torch.tensor(tokens, device=self._device)])[None]
        positions = torch.arange(len(tokens), device=self._device)
        angles, distances = model.rotary_emb(hidden, positions[None]), positions[:, None] - positions
        for index in range(len(model.layers)):
            layer = model.layers.pop(0)
            self._fill(layer, f"model.layers.{index}")
            sees = (distances >= 0) & (distances < (configured_window(source.config, index) or len(tokens)))
            hidden = layer(hidden, attention_mask=sees.float().log()[None, None], position_embeddings=angles)
            yield layer
        self._logits = source.lm_head(model.norm(hidden[0, rows])).cpu()

    def _is_tied(self) -> bool:
        """Like transformers, it does not tie a head that is stored with other values."""
        if HEAD not in self._tensors or not self._source.config.tie_word_embeddings:
            return HEAD not in self._tensors
        return torch.equal(*(self._tensors[name].read() for name in (HEAD, EMBEDDINGS)))  # type: ignore[arg-type]

    def _fill(self, root: Any, prefix: str) -> None:
        for path, module in list(root.named_modules()):
            name = f"{prefix}.{path}" if path else prefix
            if isinstance(module, nn.Linear):
                bias = None if module.bias is None else self._vector(f"{name}.bias").to(self._dtype)
                root.set_submodule(path, _Linear(self._matrix(f"{name}.weight", self._bits), bias))
            elif hasattr(module, "weight"):
                module.weight = nn.Parameter(self._vector(f"{name}.weight"), requires_grad=False)

    def _vector(self, name: str) -> Tensor:
        return as_float32(_checked(name, self._tensors[name].read())).to(self._device, copy=True)

    def _matrix(self, name: str, bits: int | None) -> Matrix:
        stored = _checked(name, self._tensors[name].read())
        if isinstance(stored, QuantizedMatrix):
            return stored.map(lambda tensor: tensor.to(self._device))
        if not bits:
            return stored.to(self._device, self._dtype)
        chunks = (quantize(stored[rows].to(self._device), bits) for rows in row_chunks(stored.shape, self._device))
        quantized = join_rows(chunks, len(stored))
        if not quantized.scales.isfinite().all():
            raise ModelError(f"{name} has values that are too large to quantize; leave out --quantize")
        return quantized


def quantized_bytes(source: Any, method: str) -> int:
    """What the skeleton's weights take once they are quantized. Refuses a matrix that cannot be."""
    total = 0.0
    for name, weight in source.named_parameters():
        if weight.dim() == 2 and weight.shape[1] % GROUP:
            raise ModelError(f"--quantize needs widths that {GROUP} divides, but {name} is {weight.shape[1]} wide")
        bits = HEAD_BITS if weight is source.lm_head.weight else BITS[method]
        total += weight.numel() * (bits / 8 + 2 / GROUP if weight.dim() == 2 else 4)
    return int(total)


def working_bytes(source: Any) -> int:
    """What loading holds for a while beside the packed weights: the embeddings, the head and two layers, unpacked."""
    return int(
        1.25 * (2 * source.lm_head.weight.numel() + 2 * sum(map(Tensor.numel, source.model.layers[0].parameters())))
    )


class _Linear(nn.Module):
    """Takes the place of a linear layer in transformers. It computes in float32, on a chunk of its rows at a time."""

    def __init__(self, weight: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        chunks = row_chunks(self.weight.shape, x.device)
        out = torch.cat([F.linear(x, as_float32(self.weight[rows])) for rows in chunks], dim=-1)
        return out if self.bias is None else out + self.bias


def _checked(name: str, stored: Matrix) -> Matrix:
    for tensor in [stored] if isinstance(stored, Tensor) else stored.tensors.values():
        if tensor.is_floating_point():
            formats.require_finite(name, tensor)
    return stored


def _read_safetensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
