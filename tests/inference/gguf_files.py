"""Writes small GGUF files with the `gguf` package, which is also the reference for what their tensors mean."""

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel

QUANTIZED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
# Where a block of each K-quant has its float16 numbers, and a size for them that gives weights of about 0.1.
SUPER_SCALES = {"Q4_K": {0: 3e-4, 2: 2.2e-3}, "Q5_K": {0: 1.5e-4, 2: 2.3e-3}, "Q6_K": {208: 6e-5}, "Q2_K": {}}
CONTROL = ["<s>", "<|im_end|>", "<|eot_id|>"]
TOKENS = [*CONTROL, "<think>", *sorted(ByteLevel.alphabet()), "he", "the"]
TEMPLATE = "{% for each in messages %}[{{ each.role }}]{{ each.content }}{{ eos_token }}{% endfor %}[assistant]"
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3] * len(CONTROL) + [4] + [1] * (len(TOKENS) - len(CONTROL) - 1),
    "tokenizer.ggml.merges": ["h e", "t he"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.chat_template": TEMPLATE,
}


def encode(weight, kind):
    """The package cannot quantize to K-quants, so for those it returns random blocks of the weight's shape."""
    if kind not in SUPER_SCALES:
        return gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind])
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = torch.randint(256, (len(weight), weight.shape[1] // 256, size), dtype=torch.uint8)
    for at, scale in SUPER_SCALES[kind].items():
        blocks[..., at : at + 2] = (scale * (0.5 + torch.rand(*blocks.shape[:2], 1))).half().view(torch.uint8)
    return blocks.flatten(1).numpy()


def decode(data, kind):
    return torch.from_numpy(np.array(gguf.dequantize(data, gguf.GGMLQuantizationType[kind])))


def write(path, architecture, metadata, tensors, **options):
    """`tensors` has each tensor's data and type. A value of None leaves a key or a tensor out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save(path, source, kinds, metadata=None, tensors=None, **options):
    """Saves a transformers model, and rounds its weights to those of the file.

    `kinds` is a type, or maps GGUF's names of matrices to types, with "" for the others.
    """
    config, kinds = source.config, {"": kinds} if isinstance(kinds, str) else kinds
    architecture, stored = config.model_type, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in source.named_parameters():
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        kind = kinds.get(theirs.split(".")[-2], kinds[""]) if weight.dim() == 2 else "F32"
        data = encode(weight.data, kind)
        weight.data = decode(data, kind)
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        stored[theirs] = data, kind
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()} | TOKENIZER | (metadata or {})
    return write(
        path, metadata.pop("general.architecture", architecture), metadata, stored | (tensors or {}), **options
    )
