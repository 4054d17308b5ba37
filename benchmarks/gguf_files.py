"""Writes a transformers model as llama.cpp's converter does, with the `gguf` package.

That package is also the reference for the tensors' names and for what their bytes mean, so nothing here comes from
Reins's reader.
"""

import re
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from benchmarks import models
from benchmarks.gguf_settings import ARCHITECTURES, architecture_of, head_size, rope_tables, settings_of

QUANTIZED = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
# Where a block has its float16 numbers, and a size for them with which random codes give weights of about 0.1.
SCALES = {
    "Q8_0": {0: 1.4e-3},
    "Q4_0": {0: 2.2e-2},
    "Q2_K": {80: 7e-3, 82: 1e-2},
    "Q3_K": {108: 2.3e-3},
    "Q4_K": {0: 3e-4, 2: 2.2e-3},
    "Q5_K": {0: 1.5e-4, 2: 2.3e-3},
    "Q6_K": {208: 6e-5},
    "IQ4_NL": {0: 1.5e-3},
    "IQ4_XS": {0: 8e-5},
}
CONTROL = ["<s>", "<|im_end|>", "<|eot_id|>"]
TOKENS = [*CONTROL, "<think>", "he", "the", *sorted(ByteLevel.alphabet())]
TEMPLATE = "{% for each in messages %}[{{ each.role }}]{{ each.content }}{{ eos_token }}{% endfor %}[assistant]"

_WITHOUT_WINDOWS = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
_STORABLE: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": None},
    "qwen2": _WITHOUT_WINDOWS,
    **{name: {"query_pre_attn_scalar": 32, "tie_word_embeddings": True} for name in ("gemma2", "gemma3")},
}
# The arguments of `models.tiny` for each family, less what a GGUF file cannot store.
FAMILIES = {
    name: config | _STORABLE.get(name, {})
    for name, config in (models.FAMILIES | models.HYBRIDS).items()
    if config["model_type"] in ARCHITECTURES
}
# The package's map has the names of checkpoints, some of which transformers changes as it loads them.
_RENAMED = {
    r"^model\.(?=embeddings|norm_f|layers\.\d+\.(norm|mixer(?!\.experts))\.)": lambda found: "backbone.",
    r"dt_bias$": lambda found: "dt_proj.bias",
    r"([a-z_]+\.)?experts\.(\w+_proj)(?:_(bias))?$": lambda found: f"mlp.experts.{found[2]}.{found[3] or 'weight'}",
    r"block_sparse_moe\.router\.": lambda found: "mlp.gate.",
    r"(sinks|layer_scalar)$": lambda found: f"{found[0]}.weight",
    r"e_score_correction_bias$": lambda found: "e_score_correction.bias",
    r"router\.scale$": lambda found: "mlp.gate.scale",
    r"router\.per_expert_scale$": lambda found: "mlp.experts.down_proj.scale",
}

Kinds = str | dict[str, str]  # a type, or the types for GGUF's names of matrices, with "" for the others
PERMUTED = "llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid", "nemotron_h", "nemotron_h_moe"
ADDS_ONE = "gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"  # to the weights of norms
Stored = tuple[np.ndarray, str]  # a tensor's data and type


class _Weight(NamedTuple):
    name: str
    view: Tensor  # of the model's own memory, in the file's order
    shape: tuple[int, ...]
    order: tuple[Any, ...] = (...,)  # which of the view's elements the file has at each place

    def kind(self, kinds: Kinds) -> str:
        if (
            len(self.shape) < 2
            or not self.name.endswith(".weight")
            or re.search("gate_inp|conv1d|norm|conv.conv", self.name)
        ):
            return "F32"
        return kinds if isinstance(kinds, str) else kinds.get(self.name.split(".")[-2], kinds[""])


def save(
    path: Path,
    model: Any,
    kinds: Kinds,
    metadata: dict[str, Any] | None = None,
    tensors: dict[str, Stored | None] | None = None,
    **options: Any,
) -> Path:
    """Rounds the model's weights to those of the file. In `metadata` and `tensors`, None leaves a name out."""
    stored: dict[str, Stored | None] = {}
    for weight in _weights(model):
        kind, own = weight.kind(kinds), weight.view[weight.order]
        values = own.reshape(weight.shape).to("cpu", torch.float32, copy=True)
        if model.config.model_type in ADDS_ONE and re.search("(?<!ssm_)norm.weight", weight.name):
            stored[weight.name] = encode(values + 1, kind), kind
        elif weight.name.endswith("ssm_a"):
            stored[weight.name] = encode(-values.exp(), kind), kind
        else:
            stored[weight.name] = (data := encode(values, kind)), kind
            weight.view[weight.order] = decode(data, kind).view(own.shape).to(own)
    return _write(path, model, metadata or {}, stored | (tensors or {}), **options)


def save_random(path: Path, model: Any, kinds: Kinds) -> Path:
    """Reads only the model's shapes, so it may be on the meta device. The types are keys of SCALES."""
    stored: dict[str, Stored | None] = {}
    for weight in _weights(model):
        # Large embeddings keep the tokens' states apart, so that a router spreads them over its experts.
        spread = 1 if weight.name == "token_embd.weight" and not model.config.tie_word_embeddings else 0.02
        if (kind := weight.kind(kinds)) != "F32":
            stored[weight.name] = random_blocks(weight.shape, kind, spread), kind
        else:
            mean = ("norm" in weight.name) - weight.name.endswith("ssm_a") / 4
            stored[weight.name] = (spread * torch.randn(weight.shape) + mean).numpy(), kind
    return _write(path, model, {}, stored)


def encode(weight: Tensor, kind: str) -> np.ndarray:
    """The package cannot quantize to K-quants or IQ4, so for those it returns random blocks of the weight's shape."""
    if kind.endswith("_K") or kind.startswith("IQ"):
        return random_blocks(tuple(weight.shape), kind)
    return np.asarray(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind]))


def decode(data: np.ndarray, kind: str) -> Tensor:
    return torch.from_numpy(np.array(gguf.dequantize(data, gguf.GGMLQuantizationType[kind])))


def random_blocks(shape: tuple[int, ...], kind: str, spread: float = 0.1) -> np.ndarray:
    *rows, columns = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[kind])
    size, count = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1], int(np.prod(rows)) * columns
    words = torch.empty(-(-count // 8), dtype=torch.int64).random_(-(2**63), None)
    blocks = words.view(torch.uint8)[:count].view(-1, size)
    factors = 10 * spread * (0.5 + torch.rand(len(blocks), 1))
    if len(SCALES[kind]) == 1:  # the codes' mean is not quite zero, so scales of both signs cancel it
        factors *= torch.randint(2, factors.shape) * 2 - 1
    for at, scale in SCALES[kind].items():
        blocks[:, at : at + 2] = (scale * factors).half().view(torch.uint8)
    return blocks.view(*rows, columns).numpy()


def _weights(model: Any) -> Iterator[_Weight]:
    config, architecture = model.config, architecture_of(model.config)
    member = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        shape = weight.shape
        if architecture in PERMUTED and re.search("[qk]_proj", name):
            weight = weight.unflatten(0, (-1, 2, head_size(model) // 2)).transpose(1, 2)
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        for own, view in _split(name, weight, architecture, config).items():
            theirs = names.get_name(own, try_suffixes=(".weight", ".bias", ".scale"))
            size = shape if re.search("self_attn|[qk]_proj", name) else _mixer_shape(own, view.shape, config)
            yield _Weight(theirs or own, view, tuple(size), _value_order(own, view.shape, config))


def _mixer_shape(name: str, shape: tuple[int, ...], config: Any) -> tuple[int, ...]:
    if re.search(r"conv(1d)?\.weight", name):
        return shape[0], shape[2]
    if re.search(r"(mamba|mixer)\.(A_log|D)$", name):
        return shape[0], 1
    if re.search(r"(mamba|mixer)\.norm\.", name):
        groups = getattr(config, "mamba_n_groups", None) or config.n_groups
        return groups, shape[0] // groups
    return shape


def _value_order(name: str, shape: tuple[int, ...], config: Any) -> tuple[Any, ...]:
    """In a file, a delta net's value head number `h` belongs to the key head `h % key heads`."""
    if "linear_attn" not in name or ".norm." in name:
        return (...,)
    keys, values, axis = config.linear_num_key_heads, config.linear_num_value_heads, int("out_proj" in name)
    size = 1 if shape[axis] == values else config.linear_value_head_dim
    first = shape[axis] - values * size  # the queries and keys come before
    heads = [head % keys * (values // keys) + head // keys for head in range(values)]
    order = [*range(first), *(first + head * size + at for head in heads for at in range(size))]
    return (slice(None), order) if axis else (order,)


def _split(name: str, weight: Tensor, architecture: str, config: Any) -> dict[str, Tensor]:
    """llama.cpp keeps the gate and `up` apart in the experts, but for Gemma 4's, and in Granite's shared MLP."""
    if architecture == "gpt-oss" and weight.dim() == 3:
        weight = weight.mT
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        halves = (weight[:, 0::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, dim=1)
        return {name.replace("gate_up", own): half for own, half in zip(("gate", "up"), halves, strict=True)}
    if name.endswith("shared_expert_gate.weight") and architecture == "qwen35moe":
        return {name: weight[0]}
    if found := re.fullmatch(r"model\.layers\.(\d+)\.shared_mlp\.(in|out)put_linear\.weight", name):
        parts = ("gate", "up") if found[2] == "in" else ("down",)
        ending = "_shexp" if config.num_local_experts else ""
        pairs = zip(parts, weight.chunk(len(parts)), strict=True)
        return {f"blk.{found[1]}.ffn_{own}{ending}.weight": part for own, part in pairs}
    return {name: weight}


def _tokenizer(size: int) -> dict[str, Any]:
    """After TOKENS come made-up words, each of which is one token when a space is before it."""
    words = ("\u0120" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    tokens = [*TOKENS, *islice(words, max(0, size - len(TOKENS)))][:size]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * len(CONTROL) + [4] + [1] * (len(tokens) - len(CONTROL) - 1),
        "tokenizer.ggml.merges": ["h e", "t he"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": TEMPLATE,
    }


def _write(path: Path, model: Any, changes: dict[str, Any], tensors: dict[str, Stored | None], **options: Any) -> Path:
    architecture = architecture_of(model.config)
    metadata = {f"{architecture}.{key}": value for key, value in settings_of(model).items()}
    metadata |= _tokenizer(model.config.vocab_size) | changes
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", architecture), **options)
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    tables = {name: (table.numpy(), "F32") for name, table in rope_tables(model).items()}
    for name, tensor in (tables | tensors).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
