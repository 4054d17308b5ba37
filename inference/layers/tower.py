"""A model's own vision tower, with our linear layers, and cut into pieces of work between which it can pause.

One image can take a CPU longer than a thousand steps do. So products and attention are computed a few rows at a time,
and each piece, like each other module, is followed by a call of `PAUSE`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForImageTextToText

from inference.kernels.interface import Kernels
from inference.layers.filling import fill, keep
from inference.layers.linear import Linear
from inference.layers.skeleton import build_skeleton
from inference.weights.source import Tensors

PAUSE: ContextVar[Callable[[], None]] = ContextVar("pause", default=lambda: None)
# The floating-point operations of one piece: about 25 ms on each thread of a CPU, and a few on a GPU.
CPU_PIECE, GPU_PIECE = 1.7e9, 1e12
# With "flash" in the name, Pixtral builds no mask, which for one image is only zeros, and can take 600 MB.
IMPLEMENTATION = "reins_flash_in_pieces"
_OTHER_MODELS = "language_model", "text_model", "audio_tower", "embed_audio"


def build_tower_skeleton(config: Any, dtype: torch.dtype) -> Any:
    """The wrapper, without its weights, and without all that images do not pass through."""
    config = deepcopy(config)
    for each in config, config.text_config:
        vars(each).pop("quantization_config", None)
    skeleton = build_skeleton(config, dtype, kind=AutoModelForImageTextToText)
    skeleton.lm_head, skeleton.get_output_embeddings = None, lambda: None  # the method would look in the text model
    for name in _OTHER_MODELS:
        if hasattr(skeleton.model, name):
            setattr(skeleton.model, name, None)
    return skeleton


class Tower:
    def __init__(self, skeleton: Any, tensors: Tensors, kernels: Kernels) -> None:
        self.device, self._model = kernels.device, skeleton.model
        for module in skeleton.modules():
            if isinstance(module, nn.Embedding):  # of positions, which towers interpolate
                keep(module)
            if hasattr(module, "config"):  # transformers' own setter would look for a library with that name
                module.config._attn_implementation_internal = IMPLEMENTATION
        self.filled = fill(skeleton, tensors, kernels)
        for module in self._model.modules():
            if isinstance(module, Linear):
                runs: list[Any] = list(module.runs)
                outputs = sum(run.outputs for run in runs)
                module.forward = partial(_linear_in_pieces, module.forward, outputs)  # type: ignore[method-assign]
            elif isinstance(module, nn.Conv3d):  # Qwen's, which takes a batch of patches
                module.forward = partial(_in_pieces, module.forward, module.out_channels)  # type: ignore[method-assign]
            elif type(module).__module__.startswith(("torch.", "transformers.")):
                module.register_forward_hook(lambda *_: PAUSE.get()())

    def embed(self, inputs: list[dict[str, Tensor]]) -> Tensor:
        """Takes one image, as `Vision.tower_inputs` gives it. Returns float32 [its tokens, hidden], on the host."""
        rows = []
        for arguments in inputs:
            on_device = {name: each.to(self.device) for name, each in arguments.items()}
            features = self._model.get_image_features(**on_device, return_dict=True).pooler_output
            rows += [each.flatten(0, -2) for each in features]
        return torch.cat(rows).cpu().float()


def _count_in_a_piece(work: float, like: Tensor) -> int:
    """How many things make a piece, if each takes this many operations."""
    return max(1, int((GPU_PIECE if like.is_cuda else CPU_PIECE * torch.get_num_threads()) / work))


def _split(x: Tensor, most: int, dim: int) -> tuple[Tensor, ...]:
    return x.tensor_split(-(-x.shape[dim] // most), dim)


def _linear_in_pieces(forward: Callable[[Tensor], Tensor], outputs: int, x: Tensor) -> Tensor:
    return _in_pieces(forward, outputs, x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _in_pieces(forward: Callable[[Tensor], Tensor], outputs: int, x: Tensor) -> Tensor:
    results = []
    for rows in _split(x, _count_in_a_piece(2 * outputs * x[0].numel(), x), 0):
        results.append(forward(rows))
        PAUSE.get()()
    return torch.cat(results) if len(results) > 1 else results[0]


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [images, heads, patches, size], and returns [images, patches, heads, size]. Every patch sees all others.

    It divides the heads first, since a piece reads all of the keys and values of its heads.
    """
    images, heads, patches, size = queries.shape
    if (group := heads // keys.shape[1]) > 1:
        keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    out, rows = queries.new_empty(images, patches, heads, size), _count_in_a_piece(4 * images * patches * size, queries)
    by_head = (_split(each, max(1, rows // patches), 1) for each in (queries, keys, values, out.transpose(1, 2)))
    for own_queries, own_keys, own_values, own_out in zip(*by_head, strict=True):
        for some, target in zip(_split(own_queries, rows, 2), _split(own_out, rows, 2), strict=True):
            target.copy_(F.scaled_dot_product_attention(some, own_keys, own_values, scale=options.get("scaling")))
            PAUSE.get()()
    return out, None


AttentionInterface.register(IMPLEMENTATION, _attention)
