"""Edits a saved checkpoint, and compares what is read from it with a transformers model."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from inference.interface.options import EngineOptions
from inference.kernels.quantized import as_float32
from inference.layers.skeleton import build_skeleton
from inference.local.loading import load_engine
from inference.weights.checkpoint import Checkpoint
from tests.inference.rigs import assert_close, logits_of, word_tokenizer

PROMPT = list(range(3, 40))


def configure(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def rewrite(folder, rename=lambda name: name, extra=None):
    """Leaves out a tensor whose new name is None."""
    tensors = {rename(name): each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors.pop(None, None)
    save_file(tensors | (extra or {}), folder / "model.safetensors", {"format": "pt"})


def read_all(folder, kind=AutoModelForCausalLM):
    source = Checkpoint(folder, EngineOptions(str(folder)))
    tensors = source.tensors(build_skeleton(source.config, torch.float32, kind=kind))
    return {name: each.read(torch.device("cpu")) for name, each in tensors.items()}


def joined(parts, experts=1):
    """The values of these parts, as [experts, outputs, inputs], with the inputs in their own order."""
    matrices = []
    for part in parts:
        values, order = as_float32(part).unflatten(0, (experts, -1)), getattr(part, "order", None)
        matrices.append(values if order is None else values.take_along_dim(order.argsort()[:, None], dim=2))
    return torch.cat(matrices, dim=1)


def assert_holds(folder, model, kind=AutoModelForCausalLM):
    """Every weight is exactly the model's. Returns them as they were read."""
    found, state = read_all(folder, kind), model.state_dict(keep_vars=True)
    assert {state[name] for name in found} == set(state.values())
    for name, stored in found.items():
        expected, module = state[name], model.get_submodule(name.rpartition(".")[0])
        if isinstance(stored, tuple):
            stored = joined(stored, len(expected) if expected.ndim == 3 else 1)
            is_transposed = getattr(module, "is_transposed", False) or type(module).__name__ == "Conv1D"
            stored = (stored.mT if is_transposed else stored).reshape(expected.shape)
        assert torch.equal(stored, expected), name
    return found


def assert_serves(folder, model):
    """The engine computes the model's logits. Returns the engine."""
    word_tokenizer().save_pretrained(folder)
    options = EngineOptions(str(folder), device="cpu", dtype="float32", kv_cache_tokens=64, fused=False)
    engine, _ = load_engine(options)
    model.set_attn_implementation("eager")
    assert_close(logits_of(engine.model, PROMPT), model(torch.tensor([PROMPT])).logits[0, -1:], torch.float32)
    return engine
