"""Adapters that the real peft has saved, and what it generates with them."""

from copy import deepcopy

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.params import SamplingParams

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# They differ in their targets, and have ranks that are odd, and above those that a kernel takes at once.
KINDS = {
    "usual": {"r": 8, "lora_alpha": 16},
    "rslora": {"r": 70, "lora_alpha": 4, "use_rslora": True},
    "patterns": {
        "r": 3,
        "lora_alpha": 3,
        "rank_pattern": {"o_proj": 17, r"^model\.layers\.1\.self_attn\.k_proj": 1},
        "alpha_pattern": {"o_proj": 40, "layers.0.self_attn.q_proj": 1.5},
    },
}


def save_adapter(folder, source, spread=0.1, seed=0, **config):
    """A new adapter changes nothing, so this one gets random weights."""
    torch.manual_seed(seed)
    model = get_peft_model(
        deepcopy(source), LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ATTENTION} | config)
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, spread)
    model.save_pretrained(folder)
    return folder


def save_kinds(folder, source, spread=0.1):
    """Saves one adapter of each of KINDS. Returns their folders, by name."""
    layers = {path.rpartition(".")[2] for path, each in source.base_model.named_modules() if _is_linear(each)}
    if any(hasattr(each, "is_transposed") for each in source.modules()):  # peft would take the experts too
        layers = {name for name in layers if name.startswith(("q_", "k_", "v_", "o_", "kv_"))}
    few = sorted(layers & {"q_proj", "v_proj", "up_proj"} or layers)
    targets = {"usual": few, "rslora": sorted(layers), "patterns": sorted(layers)}
    return {
        name: save_adapter(folder / name, source, spread, seed, **config, target_modules=targets[name])
        for seed, (name, config) in enumerate(KINDS.items())
    }


def _is_linear(module):
    return type(module).__name__ in ("Linear", "Conv1D")


def with_adapter(source, folder):
    """peft's own model, as it loads the files."""
    source = deepcopy(source)
    source.set_attn_implementation("eager")
    return PeftModel.from_pretrained(source, folder).eval().requires_grad_(False) if folder else source


def greedy(model, prompt, count):
    """It computes the whole text for each token, so that no cache of transformers' has a part in the result."""
    tokens = list(prompt)
    for _ in range(count):
        (best, second), (token, _) = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].topk(2)
        assert best - second > 1e-4, "rounding would decide this prompt's output, so it proves nothing"
        tokens.append(token.item())
    return tokens[len(prompt) :]


def load_all(engine, folders):
    for name, folder in folders.items():
        engine.add_adapter(name, engine.read_adapter(folder))


def start(engine, key, prompt, adapter, count, generated=(), **params):
    """Returns the sequence."""
    params = SamplingParams(count, temperature=0, ignore_eos=True, **params)
    choices = [OpenChoice(0, generated, len(generated))]
    assert engine.add(EngineRequest(key, [prompt], params, choices, adapter=adapter)) is None
    return engine.scheduler.requests[key][0]


def output_of(sequence):
    return sequence.tokens[sequence.prompt_length :]
