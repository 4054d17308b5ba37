"""Loads a model that embeds or reranks."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from inference.interface.backend import Description, Loaded
from inference.interface.card import RERANK, ModelCard
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.kernels.cpu.kernels import CpuKernels
from inference.kernels.interface import Kernels
from inference.kernels.plain.linear import PlainKernels
from inference.layers import filling
from inference.layers.skeleton import build_skeleton
from inference.local.pooling import PoolingEngine
from inference.local.quantizing import check_fit, identify
from inference.models import hardware, sentence
from inference.models.fingerprints import fingerprint_files
from inference.runners import bert, selection
from inference.runners.checks import CHECK_TEXT, CheckedKernels
from inference.runners.encoders import Encoder, PaddedEncoder, Text
from inference.weights.checkpoint import Checkpoint
from inference.weights.checks import FAMILIES, dtype_name

REQUESTS = 32  # that an engine holds at once
STEP_TOKENS = {"cpu": 2048, "cuda": 32768}  # at most
FOR_GENERATING = ("kv_cache_tokens", "chat_template", "response_format")
TOLERANCE = {torch.float32: 0.001, torch.float16: 0.05, torch.bfloat16: 0.05}  # as a share of the result's size
# Heads that a checkpoint may have or lack, and that no embedding passes through.
HEADS = r"(^|\.)(pooler|cls|lm_head|vocab_(transform|layer_norm|projector)|classifier|decoder)\."
# The linear layers that stay transformers' own: those that give a score, and those whose weights a model reads itself.
KEPT = re.compile(rf"{HEADS}|(^|\.)(score|mixer|mamba|in_proj|encode_proj|self_attention\.(query_key|value))\.")


class _Found(NamedTuple):
    source: Checkpoint
    wrapper: Any
    recipe: sentence.Recipe
    card: ModelCard


def describe_pooling(folder: Path, task: str, options: EngineOptions) -> Description:
    return _describe(folder, _find(folder, task, options), options)


def load_pooling(folder: Path, task: str, options: EngineOptions) -> Loaded:
    device = hardware.choose_device(options.device)
    source, wrapper, recipe, card = found = _find(folder, task, options)
    dtype = hardware.choose_dtype(
        options.dtype, source.config.dtype, device, source.config.get_text_config().model_type
    )
    step_tokens = options.step_tokens or STEP_TOKENS[device.type]
    encoder = _load_encoder(found, device, dtype, step_tokens, options)
    sizes = options.max_sequences or REQUESTS, step_tokens
    engine = PoolingEngine(encoder, recipe, wrapper.backend_tokenizer, card, *sizes)
    gives = "reranks" if task == RERANK else f"embeds in {recipe.dimensions} dimensions"
    details = f"{dtype_name(dtype)}, {encoder.description}, {gives}, up to {card.max_length} tokens"
    described = _describe(folder, found, options)
    return Loaded(engine, described.fingerprint, str(device), details, described.commit, described.quantization)


def _find(folder: Path, task: str, options: EngineOptions) -> _Found:
    """Reads all of the model but the transformer's weights."""
    for name in FOR_GENERATING:
        if getattr(options, name):
            raise ModelError(f"--{name.replace('_', '-')} is only for a model that generates text")
    source = Checkpoint(folder, options, task)
    if not options.trust_remote_code:
        _require_no_own_code(source.config, task)
    sentence.fetch_modules(options.model, folder)
    recipe = sentence.read_recipe(folder, source.config, task)
    wrapper = source.read_tokenizer(**sentence.tokenizer_settings(folder))
    return _Found(source, wrapper, recipe, sentence.describe(folder, source.config, wrapper, recipe, options))


def _describe(folder: Path, found: _Found, options: EngineOptions) -> Description:
    """Downloads the weights."""
    weights, commit, quantization = identify(found.source, options)
    own = {str(path.relative_to(folder)): path for path in found.recipe.files}
    fingerprint = fingerprint_files(own, f"{found.recipe.task} {weights}".encode())
    return Description(found.card, found.wrapper.backend_tokenizer.to_str(), fingerprint, commit, quantization)


def _auto_class(config: Any, task: str) -> Any:
    if task == RERANK:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForTextEncoding if "t5" in config.model_type else transformers.AutoModel


def _require_no_own_code(config: Any, task: str) -> None:
    """A model's own class is needless once transformers has one of that name.

    That does not hold for a decoder's family, whose class an embedder copies to make the attention bidirectional.
    """
    kind = _auto_class(config, task)
    if own := (getattr(config, "auto_map", None) or {}).get(kind.__name__, "").rpartition(".")[2]:
        usual = getattr(kind._model_mapping.get(type(config), None), "__name__", None)
        if own != usual or config.model_type in FAMILIES:
            raise ModelError(f"it needs its own code, {own}; set REINS_TRUST_REMOTE_CODE=1 if you trust that")


def _load_encoder(
    found: _Found, device: torch.device, dtype: torch.dtype, step_tokens: int, options: EngineOptions
) -> Encoder:
    """The fused path has to agree with transformers' own code before it serves."""
    source, wrapper, recipe, card = found
    is_exact = not (source.quantization or options.quantize)
    is_fused = options.fused and is_exact and bert.is_supported(source.config, device, dtype, options.trust_remote_code)
    # Between torch's own operators on a CPU, torch multiplies unquantized matrices faster than our kernels do.
    prefers_torch = device.type == "cpu" and is_exact and not is_fused
    kernels = selection.choose_kernels(device, dtype, options.fused and not prefers_torch)
    model = _load_model(source, recipe.task, kernels, options)
    takes_types = "token_type_ids" in wrapper.model_input_names and getattr(model.config, "type_vocab_size", 0) > 1
    padded = PaddedEncoder(model, recipe, takes_types, kernels)
    tokens = wrapper.backend_tokenizer.encode(CHECK_TEXT).ids[: min(36, card.max_length)]
    texts = [Text(tokens, 9 if takes_types else len(tokens)), Text(tokens[:7], 7), Text(tokens[-7:], 7)]
    with torch.inference_mode():
        expected = padded.run(texts).float()
        if not recipe.finish(expected).isfinite().all():
            raise ModelError(f"it computes NaN or infinity in {dtype_name(dtype)}; pass --dtype float32")
        if not (is_fused and isinstance(kernels, CpuKernels)):
            return padded
        fused = bert.FusedEncoder(model, kernels, recipe, takes_types, step_tokens, card.max_length)
        distance = (fused.run(texts).float() - expected).norm() / expected.norm().clamp(min=1)
    if not distance <= TOLERANCE[dtype]:
        raise ModelError(f"the fused path's results differ from transformers' by {distance:.1%}; set REINS_FUSED=0")
    return fused


def _load_model(source: Checkpoint, task: str, kernels: Kernels, options: EngineOptions) -> Any:
    model = build_skeleton(
        source.config, kernels.activations, options.trust_remote_code, _auto_class(source.config, task)
    )
    words = getattr(model.config.get_text_config(), "vocab_size", None)
    in_float32 = model._keep_in_fp32_modules if kernels.activations == torch.float16 else None
    for path, module in model.named_modules():
        # The tables of positions and types are small, and many families read their weights.
        is_small_table = isinstance(module, nn.Embedding) and module.num_embeddings != words
        if is_small_table or KEPT.search(f"{path}.") or path.rpartition(".")[2] in (in_float32 or ()):
            filling.keep(module)
    check_fit(source, model, kernels.dtype, kernels.device, options)
    tensors = source.tensors(model, needless=[HEADS] * (task != RERANK), extra=[HEADS])
    filling.fill(
        model, tensors, kernels if isinstance(kernels, PlainKernels) else CheckedKernels(kernels), options.quantize
    )
    return model
