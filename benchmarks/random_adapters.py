"""Saves LoRA adapters with random weights, in peft's format, for a model of which only the config is known."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from inference.layers.filling import ROUTER
from inference.layers.skeleton import build_skeleton
from inference.models.adapter_files import CONFIG, WEIGHTS

RANK = 16


def save(folder: Path, config: Any, count: int, rank: int = RANK) -> dict[str, Path]:
    """Each adapts every linear layer of the decoder. Returns their folders, by name."""
    skeleton = build_skeleton(config, torch.float32)
    modules = skeleton.base_model.named_modules(prefix=f"base_model.model.{skeleton.base_model_prefix}")
    layers = {path: each for path, each in modules if type(each) is torch.nn.Linear and not ROUTER.search(path)}
    folders = {f"adapter-{number}": folder / str(number) for number in range(count)}
    for own in folders.values():
        own.mkdir(parents=True)
        tensors = {}
        for path, layer in layers.items():
            tensors[f"{path}.lora_A.weight"] = torch.randn(rank, layer.in_features) / layer.in_features**0.5
            tensors[f"{path}.lora_B.weight"] = torch.randn(layer.out_features, rank) / 100
        save_file(tensors, own / WEIGHTS)
        (own / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folders
