"""Finds or downloads a model's files, fingerprints them, and reads its configuration and tokenizer."""

import json
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from inference.interface.card import FEATURES, SPECULATION, ModelCard
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.models import hub
from inference.models.fingerprints import fingerprint_files
from inference.text.chat_setup import one_template, set_up_chat, with_turn_ends

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
WEIGHT_FILES = ["*.safetensors", "pytorch_model*.bin"]  # the first kind that a model has is used
RECURRENT_TYPES = {"linear_attention", "mamba", "conv"}  # of layers
MERGE_ADAPTER = "Merge the adapter into its base model with peft's merge_and_unload(), and serve the result"
USE_HF_FORMAT = "Serve a copy of the model in Hugging Face's format"
# The generation_config values that become a request's defaults, and the range of each.
DEFAULTS = {
    "temperature": (0, math.inf),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (math.ulp(0), math.inf),
    "max_new_tokens": (1, math.inf),
}
# Generation settings that transformers applies and Reins does not, with the value that turns each off.
UNAPPLIED = dict.fromkeys(
    ["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1
) | dict.fromkeys(
    [
        *("min_length", "min_new_tokens", "stop_strings", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
        *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "token_healing"),
        *("epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "exponential_decay_length_penalty"),
        *("presence_penalty", "frequency_penalty", "watermarking_config"),
    ],
    0,
)

log = logging.getLogger(__name__)
_kept_tokenizers: dict[tuple[Any, ...], Any] = {}  # by the state of their files


def locate(model: str, *, revision: str | None = None, with_code: bool = False, with_weights: bool = True) -> Path:
    """The folder that holds the model, downloaded first if `model` is a Hugging Face id."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = hub.download(model, revision, SMALL_FILES + ["*.py"] * with_code)
    elif revision:
        raise ModelError("--revision has no meaning for a folder. Leave it out, or give --model a Hugging Face id")
    if not (folder / "config.json").is_file():
        if found := sorted(folder.glob("*.gguf")):
            raise ModelError(f"it has no config.json. To serve a GGUF file, name that file, as in {found[0]}")
        if (folder / "params.json").is_file():
            raise ModelError(f"it has only the params.json of Mistral's or Meta's own format. {USE_HF_FORMAT}")
        if (folder / "adapter_config.json").is_file():
            raise ModelError(f"it is a LoRA adapter, and not a whole model. {MERGE_ADAPTER}")
        raise ModelError("it has no config.json. For a repository of GGUF files, write REPO:TYPE, as in REPO:Q4_K_M")
    if with_weights:
        fetch_weights(model, folder)
    return folder


def fetch_weights(model: str, folder: Path) -> None:
    """Adds the weights to the folder that `locate` gave without them."""
    for pattern in WEIGHT_FILES:
        if commit := commit_of(model, folder):
            hub.download(model, commit, [pattern])
        if any(folder.glob(pattern)):
            return
    raise ModelError("it has no weights in safetensors or PyTorch format")


def commit_of(model: str, folder: Path) -> str | None:
    """The commit whose files `locate` found, if they came from the hub."""
    return None if Path(model).expanduser().is_dir() else folder.name


def fingerprint(folder: Path, weights: Iterable[Path] | None = None) -> str:
    """Hashes the architecture, the vocabulary and these files of weights, by default all in the folder."""
    weights = weight_files(folder) if weights is None else weights
    paths = [folder / "config.json", *folder.glob("tokenizer.json"), *weights]
    return fingerprint_files({path.name: path for path in paths})


def read_config(folder: Path, options: EngineOptions) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise ModelError("it needs its own code; set REINS_TRUST_REMOTE_CODE=1 if you trust that") from error
        raise


def read_generation_config(folder: Path, config: Any) -> Any:
    if (folder / "generation_config.json").is_file():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_model_config(config)


def keep_tokenizer(folder: Path, options: EngineOptions) -> Any:
    """Reads the tokenizer now. The next `read_tokenizer` returns it, unless its files have changed."""
    state = _state_of(folder)
    _kept_tokenizers[state] = read_tokenizer(folder, options)
    return _kept_tokenizers[state]


def _state_of(folder: Path) -> tuple[Any, ...]:
    files = [(path, path.stat()) for pattern in SMALL_FILES for path in sorted(folder.rglob(pattern)) if path.exists()]
    return tuple((path, stat.st_ino, stat.st_size, stat.st_ctime_ns) for path, stat in files)


def read_tokenizer(folder: Path, options: EngineOptions, **settings: Any) -> Any:
    if _kept_tokenizers and not settings and (kept := _kept_tokenizers.pop(_state_of(folder), None)) is not None:
        return kept
    settings["trust_remote_code"] = options.trust_remote_code
    wrapper = transformers.AutoTokenizer.from_pretrained(folder, **_mistral_settings(folder) | settings)
    # A multimodal model keeps its template in a file of its processor's.
    if not wrapper.chat_template and (path := folder / "chat_template.json").is_file():
        wrapper.chat_template = json.loads(path.read_bytes())["chat_template"]
    if not hasattr(wrapper, "backend_tokenizer") or len(wrapper) <= len(wrapper.added_tokens_decoder):
        raise ModelError("it has no tokenizer that the tokenizers library can read")
    tokenizer: Tokenizer = wrapper.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return wrapper


def _mistral_settings(folder: Path) -> dict[str, Any]:
    """What makes transformers give the tokens of Mistral's own tokenizer, which is called tekken."""
    has_tekken = (folder / "tekken.json").is_file()
    if not has_tekken and json.loads((folder / "config.json").read_bytes()).get("model_type") != "mistral3":
        return {}
    settings = {"fix_mistral_regex": True}  # some of their tokenizer.json files split words at other places
    if has_tekken and not (folder / "tokenizer.json").is_file():
        return settings | {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return settings


def context_length(config: Any) -> int | None:
    return getattr(config, "max_position_embeddings", None)


def is_recurrent(config: Any) -> bool:
    return not RECURRENT_TYPES.isdisjoint(getattr(config, "layer_types", None) or ())


def rope_switch(config: Any) -> int | None:
    """With longrope, a sequence that is longer than this has other angles at all of its positions."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings


def sampling_defaults(generation: Any) -> dict[str, Any]:
    """The model's defaults for sampling. Raises if one is out of range, since it would spoil every request."""
    defaults = {}
    for name, (least, most) in DEFAULTS.items():
        if (value := getattr(generation, name)) is None:
            continue
        is_count = name in ("top_k", "max_new_tokens")
        if type(value) not in (int, float) or not math.isfinite(value) or not least <= value <= most:
            raise ModelError(f"its generation_config has the impossible {name} {value!r}; correct or remove that")
        defaults[name.replace("_new", "")] = int(value) if is_count else value
    return defaults | {"temperature": 0.0} if generation.do_sample is False else defaults


def describe(config: Any, generation: Any, tokenizer: Any, max_length: int, options: EngineOptions) -> ModelCard:
    unapplied = [name for name, off in UNAPPLIED.items() if (getattr(generation, name, None) or off) != off]
    if unapplied:
        log.warning("The model's generation_config sets %s, which Reins does not apply.", ", ".join(unapplied))
    size = config.get_text_config().vocab_size
    ends = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id or []
    # A chat model's generation_config often has only its base model's end token, and not the one that ends a turn.
    ends = dict.fromkeys([*ends, tokenizer.eos_token_id])
    card = ModelCard(
        max_length=max_length,
        vocabulary_size=size,
        end_tokens=[token for token in ends if token is not None and 0 <= token < size],
        defaults=sampling_defaults(generation) | options.sampling_defaults,
        chat_template=one_template(tokenizer.chat_template),
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        features=["completions", *FEATURES, *[SPECULATION] * (options.speculates and not is_recurrent(config))],
        response_template=getattr(tokenizer, "response_template", None),
        adds_bos=getattr(tokenizer, "starts_chats_with_bos", False),
        architecture=config.model_type,
    )
    return with_turn_ends(set_up_chat(card, options), tokenizer.backend_tokenizer)


def weight_files(folder: Path) -> list[Path]:
    return next((files for pattern in WEIGHT_FILES if (files := sorted(folder.glob(pattern)))), [])
