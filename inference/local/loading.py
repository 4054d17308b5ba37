"""Turns an operator's options into an engine that generates. Whatever the small files can show is checked first."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from inference.interface.backend import Description, Loaded
from inference.interface.card import GENERATE
from inference.interface.errors import ModelError, cause_of
from inference.interface.options import EngineOptions
from inference.kernels.interface import Kernels
from inference.layers.skeleton import build_skeleton, check_config, check_skeleton
from inference.layers.tower import Tower, build_tower_skeleton
from inference.local.engine import Engine
from inference.local.images import ImageEncoder
from inference.local.pooling_loading import describe_pooling, load_pooling
from inference.local.quantizing import check_fit, identify
from inference.local.swapping import LocalWeights
from inference.models import checkpoint, hardware, sentence
from inference.models.vision import Vision
from inference.runners import selection, sizing
from inference.runners.checks import check_runner
from inference.runners.runner import ModelRunner, Sizes
from inference.scheduler.scheduler import Scheduler
from inference.text import grammar
from inference.weights.checkpoint import Checkpoint
from inference.weights.checks import dtype_name
from inference.weights.source import Identity, WeightSource

log = logging.getLogger(__name__)


def load_local(options: EngineOptions) -> Loaded:
    """Every failure is a ModelError."""
    with _explained(options):
        if found := _find_pooling(options):
            return load_pooling(*found, options)
    engine, weights = load_engine(options)
    engine.index_tokenizer()
    model = engine.model
    sizes = f"context {engine.card.max_length}, KV cache of {engine.cache_tokens_total} tokens"
    details = f"{dtype_name(model.dtype)}, {model.description}, {sizes}"
    return Loaded(engine, weights.fingerprint, str(model.device), details, weights.commit, weights.quantization)


def describe_local(options: EngineOptions) -> Description:
    """Downloads the model, and reads what admission needs. Loading may yet find room only for a shorter context."""
    with _explained(options):
        if found := _find_pooling(options):
            return describe_pooling(*found, options)
        source = open_source(options)
        check_config(source.config)
        wrapper, length = (
            source.read_tokenizer(),
            sizing.choose_length(options, checkpoint.context_length(source.config)),
        )
        card = checkpoint.describe(source.config, source.generation_config, wrapper, length, options)
        if vision := source.read_vision(wrapper.backend_tokenizer):
            card = card.with_images(vision.card)
        skeleton = build_skeleton(source.config, torch.float32, options.trust_remote_code)
        card = replace(card, **_size_of(source, skeleton))
        return Description(card, wrapper.backend_tokenizer.to_str(), *identify(source, options))


def read_ahead(options: EngineOptions) -> None:
    """Reads and indexes a checkpoint's tokenizer, for a load that this process or a fork of it may do later."""
    if not (options.is_gguf or options.trust_remote_code or _find_pooling(options)):
        source, wrapper = open_source(options), checkpoint.keep_tokenizer(_locate(options), options)
        card = checkpoint.describe(source.config, source.generation_config, wrapper, 1, options)
        grammar.keep_index(wrapper.backend_tokenizer, card)


def load_engine(options: EngineOptions) -> tuple[Engine, Identity]:
    """Returns a warmed-up engine, and what it has loaded. Every failure is a ModelError."""
    with _explained(options):
        source = open_source(options)
        return build_engine(source, hardware.choose_device(options.device), options), identify(source, options)


def open_source(options: EngineOptions) -> WeightSource:
    if not options.is_gguf:
        return Checkpoint(_locate(options), options)
    from inference.weights.gguf import locating, model  # only these starts need the `gguf` package

    return model.GgufModel(locating.locate(options.model, options.commit or options.revision))


def build_engine(source: WeightSource, device: torch.device, options: EngineOptions) -> Engine:
    config = source.config
    check_config(config)
    checkpoint.sampling_defaults(source.generation_config)
    dtype = hardware.choose_dtype(options.dtype, config.dtype, device, config.model_type)
    kernels = selection.choose_kernels(device, dtype, options.fused)
    new_skeleton = partial(build_skeleton, config, kernels.activations, options.trust_remote_code)
    skeleton = new_skeleton()
    check_skeleton(skeleton)
    check_fit(source, skeleton, dtype, device, options)
    wrapper = source.read_tokenizer()
    size = _size_of(source, skeleton)  # before the runner swaps its layers in

    tensors, vision = source.tensors(skeleton), source.read_vision(wrapper.backend_tokenizer)
    log.info("Reading the weights, for %s in %s", device, options.quantize or source.quantization or dtype_name(dtype))
    runner = selection.load_runner(skeleton, tensors, kernels, options.quantize, vision)
    images = _load_images(source, vision, kernels) if vision else None
    log.info("Warming up (the first start also compiles kernels)")
    check_runner(runner, wrapper.backend_tokenizer, checkpoint.context_length(config))
    engine, sizes = _start(runner, images, source, wrapper, options)
    engine.card = replace(engine.card, **size)
    engine.weights = LocalWeights(runner, sizes, images, source, new_skeleton)
    return engine


def _size_of(source: WeightSource, skeleton: Any) -> dict[str, Any]:
    """Fields of the card."""
    stored = source.count_bytes(skeleton, source.config.dtype or torch.float32)
    return {"parameters": skeleton.num_parameters(), "weight_bytes": stored}


def _load_images(source: WeightSource, vision: Vision, kernels: Kernels) -> ImageEncoder:
    """--quantize leaves the tower as it is stored, as the makers of quantized checkpoints do."""
    skeleton = build_tower_skeleton(vision.config, kernels.activations)
    hardware.require_memory(skeleton.num_parameters() * kernels.dtype.itemsize, kernels.device, "a smaller model")
    return ImageEncoder(vision, Tower(skeleton, source.tower_tensors(skeleton), kernels))


@contextmanager
def _explained(options: EngineOptions) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(f"Cannot load {options.model}: {cause_of(error)}") from error


def _locate(options: EngineOptions) -> Path:
    revision = options.commit or options.revision
    return checkpoint.locate(options.model, revision=revision, with_code=options.trust_remote_code, with_weights=False)


def _find_pooling(options: EngineOptions) -> tuple[Path, str] | None:
    """The folder and the task of a model that embeds or reranks."""
    if options.is_gguf:
        if options.task not in (None, GENERATE):
            raise ModelError("a GGUF file can only generate here. To embed or rerank, serve the model's checkpoint")
        return None
    task = sentence.task_of(folder := _locate(options), options)
    return None if task == GENERATE else (folder, task)


@torch.inference_mode()
def _start(
    runner: ModelRunner, images: ImageEncoder | None, source: WeightSource, wrapper: Any, options: EngineOptions
) -> tuple[Engine, Sizes]:
    """Also returns the sizes that the runner has allocated."""
    sizes = sizing.choose_sizes(options, runner, source.config, images.vision.indivisible_tokens if images else 0)
    runner.allocate(allocated := replace(sizes, step_tokens=sizes.step_tokens + sizes.indivisible_tokens))
    cache = sizing.build_cache(sizes, runner, source.config)
    scheduler = Scheduler(cache, max_sequences=sizes.max_sequences, step_tokens=sizes.step_tokens)
    card = checkpoint.describe(source.config, source.generation_config, wrapper, sizes.max_length, options)
    card = card.with_images(images.vision.card) if images else card
    engine = Engine(runner, scheduler, wrapper.backend_tokenizer, card, options.speculates, images)
    engine.warm_up()
    return engine, allocated
