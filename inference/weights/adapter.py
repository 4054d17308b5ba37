"""Reads a LoRA adapter as peft saves it, and refuses one that would not compute what it was trained to."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from inference.interface.errors import ModelError
from inference.kernels.adapters import MOST_RANK, LowRank
from inference.models import hardware
from inference.models.adapter_files import CONFIG, WEIGHTS
from inference.models.checkpoint import MERGE_ADAPTER
from inference.models.fingerprints import Stamps
from inference.weights import checks, wrappers
from inference.weights.files import CPU, Entry, Reader, read_entries

# The settings with which an adapter does more than add a low-rank product to linear layers.
LACKING = {
    "use_dora": "DoRA",
    "lora_bias": "biases of its own",
    "modules_to_save": "whole copies of some layers",
    "trainable_token_indices": "new embeddings for some tokens",
    "target_parameters": "LoRA on parameters, such as a mixture's experts",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
# Any other switch or group of settings is taken for a variant of LoRA, so that a new one is refused too.
VARIANT = re.compile(r"use_\w+|\w+_config")
PLAIN = {"use_rslora", "megatron_config", "runtime_config", "velora_config"}
PLAIN |= {f"{name}_config" for name in ("eva", "loftq", "corda", "astra", "lora_ga")}  # `init_lora_weights` decides
# Every other way to start training also changes the base model's weights.
PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"
OTHER_BASE = "It was trained on another base model"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<path>.+)\.lora_(?P<half>[AB])\.weight")
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")

Shapes = Mapping[str, tuple[int, int]]  # the outputs and inputs of each linear layer that can be adapted, by its path


def read_adapter(folder: Path, shapes: Shapes, dtype: torch.dtype) -> dict[str, LowRank]:
    """The result is in float32, by the paths of `shapes`. `dtype` is that in which the engine will hold it."""
    config, file = _read_config(folder / CONFIG), folder / WEIGHTS
    reader, halves = Reader(Stamps([file])), _pair_up(read_entries(file))
    hardware.require_memory(4 * file.stat().st_size, CPU, "a lower rank")
    found = {}
    for saved_as, own in halves.items():
        if (path := wrappers.text_name(saved_as)) not in shapes:
            if checks.HARMLESS_TENSORS.search(saved_as) and not reader.read(own["B"]).any():
                continue  # training on texts alone leaves a vision tower's part at zero
            raise _no_such_layer(saved_as, shapes)
        rank = _setting(config, "rank_pattern", saved_as, "r")
        _check_shapes(saved_as, own["A"], own["B"], rank, *shapes[path])
        alpha = _setting(config, "alpha_pattern", saved_as, "lora_alpha")
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        found[path] = LowRank(reader.read(own["A"]).float(), reader.read(own["B"]).float() * scale)
        if not all(each.abs().max() <= torch.finfo(dtype).max for each in found[path]):
            fault = f"overflow in {checks.dtype_name(dtype)}, or are not numbers"
            raise ModelError(f"its weights for {saved_as} {fault}, as when training has diverged")
    if not found:
        raise ModelError(f"{WEIGHTS} has no weights for the model's layers")
    _check_depth(config, found, shapes)
    return found


def _read_config(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise ModelError(f"its {CONFIG} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError(f"its {CONFIG} is not a JSON object")
    if (kind := config.get("peft_type")) != "LORA":
        raise ModelError(f"its peft_type is {kind}, and only LORA is supported")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ModelError(f"its task_type is {task}, and only CAUSAL_LM generates text")
    for name, value in config.items():
        if value and (name in LACKING or (VARIANT.fullmatch(name) and name not in PLAIN)):
            what = LACKING.get(name, "a variant of LoRA")
            raise ModelError(f"it uses {what} (`{name}`), which Reins lacks. {MERGE_ADAPTER}")
    if config.get("bias") not in (None, "none"):
        raise ModelError(f"it has trained the base model's biases (`bias`), which Reins lacks. {MERGE_ADAPTER}")
    if (start := config.get("init_lora_weights")) not in PLAIN_STARTS:
        raise ModelError(
            f"its `init_lora_weights` is {start}, which changes the base model's weights. Save it with peft's "
            "path_initial_model_for_weight_conversion, which makes a plain LoRA of it"
        )
    return {"r": 8, "lora_alpha": 8} | config  # peft's defaults


def _pair_up(entries: list[Entry]) -> dict[str, dict[str, Entry]]:
    """The A and the B of each layer."""
    halves: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        if not (found := _TENSOR.fullmatch(entry.name)):
            name = entry.name.removeprefix("base_model.model.")
            raise ModelError(f"it has {name}, and Reins adapts only the decoder's linear layers. {MERGE_ADAPTER}")
        if entry.dtype not in checks.FLOATS:
            raise ModelError(f"{entry.name} is stored as {checks.dtype_name(entry.dtype)}, and not as floats")
        halves[found["path"]][found["half"]] = entry
    if lone := [path for path, own in halves.items() if len(own) < 2]:
        raise ModelError(f"it has only one of lora_A and lora_B for {lone[0]}")
    return halves


def _setting(config: dict[str, Any], patterns: str, path: str, default: str) -> Any:
    """A layer takes the value of the first pattern that matches the end of its path."""
    try:
        matching = (value for key, value in (config.get(patterns) or {}).items() if _ends_with(path, key))
        value = next(matching, config[default])
    except (re.error, AttributeError) as error:
        raise ModelError(f"its `{patterns}` cannot be read: {error}") from None
    if type(value) not in (int, float):
        raise ModelError(f"its `{default}` for {path} is {value!r}, and not a number")
    return value


def _ends_with(path: str, pattern: str) -> bool:
    return bool(re.match(rf"(.*\.)?({pattern})$", path))


def _check_shapes(path: str, down: Entry, up: Entry, rank: int, outputs: int, inputs: int) -> None:
    if not 1 <= rank <= MOST_RANK:
        raise ModelError(f"its rank for {path} is {rank}, and must be from 1 to {MOST_RANK}")
    if down.shape[:1] != (rank,) or up.shape[1:] != (rank,):
        shapes = f"{list(down.shape)} and {list(up.shape)}"
        raise ModelError(f"its {CONFIG} gives {path} the rank {rank}, but the weights are {shapes}")
    if down.shape[1:] != (inputs,) or up.shape[0] != outputs:
        sizes = f"{down.shape[-1]} inputs and {up.shape[0]} outputs, and the model's has {inputs} and {outputs}"
        raise ModelError(f"its {path} has {sizes}. {OTHER_BASE}")


def _no_such_layer(path: str, shapes: Shapes) -> ModelError:
    if re.search(r"(^|\.)(lm_head|embed\w*|experts|router|gate|visual|vision\w*)(\.|$)", path):
        lacking = "the embeddings, the head, routers, experts or a vision tower"
        return ModelError(f"it adapts {path}, and Reins does not adapt {lacking}. {MERGE_ADAPTER}")
    return ModelError(f"it adapts {path}, which is none of the model's {len(shapes)} linear layers. {OTHER_BASE}")


def _check_depth(config: dict[str, Any], found: Mapping[str, LowRank], shapes: Shapes) -> None:
    """An adapter for a model that is as wide, but has fewer layers, would pass every other check."""
    targets = config.get("target_modules")
    if config.get("layers_to_transform") is not None or config.get("exclude_modules") or not isinstance(targets, list):
        return
    targeted = [path for path in shapes if any(f".{path}".endswith(f".{name}") for name in targets)]
    own, wanted = (
        max((int(number[1]) for path in paths if (number := _LAYER_NUMBER.search(path))), default=0)
        for paths in (found, targeted)
    )
    if own < wanted:
        raise ModelError(f"it has weights for {own + 1} layers, and the model has {wanted + 1}. {OTHER_BASE}")
