"""Reads a model's configuration and tokenizer, through transformers."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions


def read_config(folder: Path, options: EngineOptions) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise ModelError("it needs its own code; set REINS_TRUST_REMOTE_CODE=1 if you trust that") from error
        raise


def read_generation_config(folder: Path, config: Any) -> Any:
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config)


def read_tokenizer(folder: Path, options: EngineOptions) -> Any:
    wrapper = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    if not hasattr(wrapper, "backend_tokenizer") or len(wrapper) <= len(wrapper.added_tokens_decoder):
        raise ModelError("it has no tokenizer that the tokenizers library can read")
    tokenizer: Tokenizer = wrapper.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return wrapper
