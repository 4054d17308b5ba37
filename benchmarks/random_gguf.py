"""Writes a Q4_0 file with random weights in a large model's shape, which Reins and llama.cpp can both be timed on."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gguf_files import save_random

# Each has a configuration, and the type that llama-quantize gives its head.
SHAPES: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "gemma3-1b": (
        {
            "model_type": "gemma3_text",
            "vocab_size": 262144,
            "hidden_size": 1152,
            "intermediate_size": 6912,
            "num_hidden_layers": 26,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "sliding_window": 512,
        },
        {"token_embd": "Q8_0"},
    ),
    # Qwen3-30B-A3B with 12 of its 48 layers and 48 of its 128 experts has 3.6B weights, and a token reads 1.0B.
    "qwen3moe-a1b": (
        {
            "model_type": "qwen3_moe",
            "vocab_size": 151936,
            "hidden_size": 2048,
            "num_hidden_layers": 12,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 48,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        {"output": "Q6_K"},
    ),
    "qwen35-0.8b": (
        {
            "model_type": "qwen3_5_text",
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
            "tie_word_embeddings": True,
        },
        {"token_embd": "Q6_K"},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_gguf", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path, help="the file to write")
    arguments = parser.parse_args()
    config, head = SHAPES[arguments.shape]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, max_position_embeddings=32768))
    torch.manual_seed(0)
    save_random(arguments.path, model, {"": "Q4_0"} | head)


if __name__ == "__main__":
    main()
