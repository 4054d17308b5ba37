"""Models with the shapes of Llama 3.2 1B and Llama 3.1 8B."""

from itertools import islice, product
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "tie_word_embeddings")
SHAPES = {
    "1B": (2048, 8192, 16, 128256, True),
    "8B": (4096, 14336, 32, 128256, False),
    "toy": (1024, 64, 1, 512, True),  # for trying the benchmarks out with --device cpu
}
CONTEXT = 32768
END = "<|end|>"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + "{% endfor %}assistant:"


def random_llama(name: str, device: torch.device) -> Any:
    sizes = dict(zip(_FIELDS, SHAPES[name], strict=True))
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(**sizes, **heads, max_position_embeddings=CONTEXT, eos_token_id=None)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def invented_tokenizer(vocabulary: int) -> Any:
    """Has a token for each byte, and then one for each four-letter word after a space."""
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    names = [END, *sorted(ByteLevel.alphabet())]
    names += islice(words, vocabulary - len(names))
    tokenizer = Tokenizer(BPE({name: token for token, name in enumerate(names)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=CHAT_TEMPLATE)
