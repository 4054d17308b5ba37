"""RoPE in transformers can depend on the longest position of a batch. Here a token's depends only on its sequence."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from inference.models.checkpoint import rope_switch


class LongRope(nn.Module):
    """Has the angles of short sequences, up to the switch, and then those of long ones. See `rope_positions`."""

    def __init__(self, original: Any, switch: int, length: int, like: Tensor) -> None:
        super().__init__()
        short, long = (original(like, torch.arange(end, device=like.device)[None]) for end in (switch, length))
        self.cos, self.sin = (torch.cat((first[0], second[0])) for first, second in zip(short, long, strict=True))

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        return F.embedding(position_ids, self.cos), F.embedding(position_ids, self.sin)


def swap_rotary(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    for name, module in list(model.named_modules()):
        kind = getattr(module, "rope_type", None)
        if kind == "dynamic":  # its angles change only past the model's context, and checking that waits for the device
            module.rope_type = "default"
        elif isinstance(kind, dict):  # the model has a kind of RoPE for each type of layer
            module.rope_type = {layers: "default" if each == "dynamic" else each for layers, each in kind.items()}
        elif kind == "longrope" and (switch := rope_switch(model.config)):
            like = torch.empty(0, dtype=dtype, device=device)
            model.set_submodule(name, LongRope(module, switch, model.config.max_position_embeddings, like))
