"""Loads a model that embeds or reranks."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from inference.interface.backend import Description, Loaded
from inference.interface.card import RERANK
from inference.interface.errors import ModelError, cause_of
from inference.interface.options import EngineOptions
from inference.local.pooling import PoolingEngine
from inference.models import checkpoint, hardware, sentence
from inference.runners import bert
from inference.runners import checks as selection
from inference.runners.encoders import Encoder, PaddedEncoder, Text
from inference.weights import checks as formats

REQUESTS = 32  # that an engine holds at once
STEP_TOKENS = {"cpu": 2048, "cuda": 32768}  # at most
FOR_GENERATING = ("quantize", "kv_cache_tokens", "chat_template", "response_format")
TOLERANCE = {torch.float32: 0.001, torch.float16: 0.05, torch.bfloat16: 0.05}  # as a share of the result's size
# Heads that a checkpoint may have or lack, and that no embedding passes through.
HEADS = re.compile(r"(^|\.)(pooler|cls|lm_head|vocab_(transform|layer_norm|projector)|classifier|decoder)\.")

log = logging.getLogger(__name__)


class _Found(NamedTuple):
    config: Any
    wrapper: Any
    recipe: sentence.Recipe
    description: Description


def describe_pooling(folder: Path, task: str, options: EngineOptions) -> Description:
    return _find(folder, task, options).description


def load_pooling(folder: Path, task: str, options: EngineOptions) -> Loaded:
    device = hardware.choose_device(options.device)
    config, wrapper, recipe, described = _find(folder, task, options)
    dtype = hardware.choose_dtype(options.dtype, config.dtype, device, config.get_text_config().model_type)
    hardware.require_memory(
        sum(path.stat().st_size for path in formats.loaded_files(folder)), device, "a smaller model"
    )
    source = _read_weights(folder, config, task, dtype, options, bool(described.quantization)).to(device)
    encoder = _choose_encoder(source, wrapper, recipe, described, options)
    sizes = options.max_sequences or REQUESTS, _step_tokens(source, options)
    engine = PoolingEngine(encoder, recipe, wrapper.backend_tokenizer, described.card, *sizes)
    gives = "reranks" if task == RERANK else f"embeds in {recipe.dimensions} dimensions"
    details = f"{formats.dtype_name(dtype)}, {encoder.description}, {gives}, up to {described.card.max_length} tokens"
    return Loaded(engine, described.fingerprint, str(device), details, described.commit, described.quantization)


def _step_tokens(source: Any, options: EngineOptions) -> int:
    return options.step_tokens or STEP_TOKENS[source.device.type]


def _find(folder: Path, task: str, options: EngineOptions) -> _Found:
    """Downloads the model, and reads all of it but the transformer's weights."""
    for name in FOR_GENERATING:
        if getattr(options, name):
            raise ModelError(f"--{name.replace('_', '-')} is only for a model that generates text")
    config = checkpoint.read_config(folder, options)
    if getattr(config, "auto_map", None) and not options.trust_remote_code:
        raise ModelError("it needs its own code; set REINS_TRUST_REMOTE_CODE=1 if you trust that")
    quantization = formats.check_description(folder, config, options.trust_remote_code)
    sentence.fetch_modules(options.model, folder)
    recipe, wrapper = sentence.read_recipe(folder, config, task), checkpoint.read_tokenizer(folder, options)
    card = sentence.describe(folder, config, wrapper, recipe, options)
    checkpoint.fetch_weights(options.model, folder)
    formats.check_files(folder, is_quantized=bool(quantization))
    own = {str(path.relative_to(folder)): path for path in recipe.files}
    fingerprint = checkpoint.fingerprint_files(own, f"{task} {checkpoint.fingerprint(folder)}".encode())
    commit = checkpoint.commit_of(options.model, folder)
    return _Found(
        config, wrapper, recipe, Description(card, wrapper.backend_tokenizer, fingerprint, commit, quantization)
    )


def _read_weights(
    folder: Path, config: Any, task: str, dtype: torch.dtype, options: EngineOptions, is_quantized: bool
) -> Any:
    kind: Any = transformers.AutoModelForTextEncoding if "t5" in config.model_type else transformers.AutoModel
    source, report = (transformers.AutoModelForSequenceClassification if task == RERANK else kind).from_pretrained(
        folder,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        trust_remote_code=options.trust_remote_code,
    )
    for names in ("unexpected_keys",) if task == RERANK else ("unexpected_keys", "missing_keys"):
        report[names] = [name for name in report[names] if not HEADS.search(name)]
    formats.check_loaded(source.requires_grad_(False), report, is_quantized)
    source.config.use_cache = False
    return source


@torch.inference_mode()
def _choose_encoder(
    source: Any, wrapper: Any, recipe: sentence.Recipe, described: Description, options: EngineOptions
) -> Encoder:
    """The fused path has to agree with transformers' own code before it serves."""
    takes_types = "token_type_ids" in wrapper.model_input_names and getattr(source.config, "type_vocab_size", 0) > 1
    general = PaddedEncoder(source, recipe, takes_types)
    tokens = wrapper.backend_tokenizer.encode(selection.CHECK_TEXT).ids[: min(36, described.card.max_length)]
    texts = [Text(tokens, 9 if takes_types else len(tokens)), Text(tokens[:7], 7), Text(tokens[-7:], 7)]
    expected = general.run(texts).float()
    if not recipe.finish(expected).isfinite().all():
        raise ModelError(f"it computes NaN or infinity in {formats.dtype_name(source.dtype)}; pass --dtype float32")
    if options.fused and bert.is_supported(source):
        try:
            fused = bert.FusedEncoder(
                source, recipe, takes_types, _step_tokens(source, options), described.card.max_length
            )
            distance = (fused.run(texts).float() - expected).norm() / expected.norm().clamp(min=1)
            if distance <= TOLERANCE[source.dtype]:
                return fused
            raise selection.DisagreementError(f"its results differ from the general path's by {distance:.1%}")
        except Exception as error:
            log.warning("The fused path is not used, so the engine serves on the general path: %s", cause_of(error))
    return general
