"""The models that tests and benchmarks run: small real ones, and tiny random ones of any architecture.

The functions import torch and transformers themselves, because that takes seconds and most importers need only a name.
"""

from functools import cache
from pathlib import Path
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


@cache
def smol_tokenizer() -> Any:
    from transformers import AutoTokenizer

    from inference.models.checkpoint import locate

    return AutoTokenizer.from_pretrained(locate(SMOL, with_weights=False))


def tiny(model_type: str, seed: int = 0, **config: Any) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | config))
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("bias"):  # these start as ones and zeros, which would hide a mistake
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save_tiny(folder: Path, model_type: str = "llama", **config: Any) -> str:
    tokenizer = smol_tokenizer()
    tiny(model_type, **{"vocab_size": len(tokenizer)} | config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
