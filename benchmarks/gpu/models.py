"""Models with the shapes of popular ones, random weights and an invented vocabulary, so that nothing is downloaded."""

from functools import partial
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from inference.weights.source import Identity, StoredTensor, Tensors, WeightSource

CONTEXT = 32768
END = "<|end|>"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + "{% endfor %}assistant:"
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
_QWEN_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_GRANITE_H = {
    "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
    "num_local_experts": 0,
    "shared_intermediate_size": 8192,
    "mamba_n_heads": 64,
    "mamba_d_state": 128,
    "tie_word_embeddings": True,
}
_TOY_DELTA_NET = {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-1B": ("llama", (128256, 2048, 8192, 16, 32, 8, 64), {"tie_word_embeddings": True}),
    "llama-8B": ("llama", (128256, 4096, 14336, 32, 32, 8, 128), {}),
    "gemma3-4B": ("gemma3_text", (262208, 2560, 10240, 34, 8, 4, 256), {"sliding_window": 1024}),
    "qwen3-30B-A3B": ("qwen3_moe", (151936, 2048, 6144, 48, 32, 4, 128), _QWEN_EXPERTS),
    "gpt-oss-20B": ("gpt_oss", (201088, 2880, 2880, 24, 64, 8, 64), {"num_local_experts": 32}),
    "qwen3.5-9B": ("qwen3_5_text", (248320, 4096, 12288, 32, 16, 4, 256), {}),
    "granite-h-3B": ("granitemoehybrid", (100352, 2048, 8192, 40, 32, 8, 64), _GRANITE_H),
    "toy-hybrid": ("qwen3_5_text", (512, 64, 64, 2, 2, 1, 32), _TOY_DELTA_NET),
    "toy": ("llama", (512, 64, 64, 1, 2, 1, 32), {}),  # for trying the benchmarks out on a CPU
}


class Subject(NamedTuple):
    """A shape and how it is quantized, written as `llama-8B` or `llama-8B:fp8`."""

    shape: str
    quantize: str | None

    @classmethod
    def parse(cls, text: str) -> "Subject":
        shape, _, method = text.partition(":")
        if shape not in SHAPES:
            raise ValueError(shape)
        return cls(shape, method or None)

    def __str__(self) -> str:
        return ":".join(filter(None, self))


class RandomWeights(WeightSource):
    """Makes each tensor on the device when it is asked for. `most_layers` cuts the model short."""

    def __init__(self, shape: str, most_layers: int | None = None) -> None:
        model_type, numbers, others = SHAPES[shape]
        sizes = dict(zip(_SIZES.split(), numbers, strict=True))
        sizes["num_hidden_layers"] = min(sizes["num_hidden_layers"], most_layers or CONTEXT)
        if "layer_types" in others:
            others = others | {"layer_types": others["layer_types"][:most_layers]}
        self.config = AutoConfig.for_model(model_type, **sizes, **others, dtype="bfloat16", eos_token_id=None)
        self.config.max_position_embeddings, self.generation_config, self._shape = CONTEXT, GenerationConfig(), shape

    def read_tokenizer(self) -> Any:
        return invented_tokenizer(self.config.vocab_size)

    def identify(self) -> Identity:
        return Identity(f"random {self._shape}", None, None)

    def tensors(self, skeleton: Any) -> Tensors:
        torch.manual_seed(0)
        shapes = {name: tuple(each.shape) for name, each in skeleton.named_parameters()}
        return {name: StoredTensor(shape, partial(_random, name, shape)) for name, shape in shapes.items()}

    def save(self, folder: Path, device: torch.device) -> None:
        with device:
            AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16).save_pretrained(folder)
        self.read_tokenizer().save_pretrained(folder)


def _random(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_("norm" in name, 0.02)


def invented_tokenizer(vocabulary: int) -> Any:
    """Has a token for each byte, and then one for each four-letter word after a space."""
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    names = [END, *sorted(ByteLevel.alphabet())]
    names += islice(words, vocabulary - len(names))
    tokenizer = Tokenizer(BPE({name: token for token, name in enumerate(names)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=CHAT_TEMPLATE)
