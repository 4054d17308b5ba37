import gc
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from inference.interface.backend import Loaded
from inference.interface.errors import ModelError, cause_of
from inference.interface.options import EngineOptions
from inference.local.engine import Engine
from inference.models import checkpoint, formats, hardware, selection
from inference.models.general import GeneralModel, check_config
from inference.models.runner import ModelRunner
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


class Weights(NamedTuple):
    fingerprint: str
    commit: str | None
    quantization: str | None


def load_local(options: EngineOptions) -> Loaded:
    engine, weights = load_engine(options)
    engine.index_tokenizer()
    model = engine.model
    sizes = f"context {engine.card.max_length}, KV cache of {engine.cache_tokens_total} tokens"
    details = f"{formats.dtype_name(model.dtype)}, {model.description}, {sizes}"
    return Loaded(engine, weights.fingerprint, str(model.device), details, weights.commit, weights.quantization)


def load_engine(options: EngineOptions) -> tuple[Engine, Weights]:
    """Returns a warmed-up engine, and what it has loaded. Every failure is a ModelError."""
    try:
        # Whatever the small files can show is checked before the weights are downloaded.
        revision, trusts_code = options.commit or options.revision, options.trust_remote_code
        folder = checkpoint.locate(options.model, revision=revision, with_code=trusts_code, with_weights=False)
        device = hardware.choose_device(options.device)
        config = checkpoint.read_config(folder, options)
        check_config(config)
        quantization = formats.check_description(folder, config, trusts_code)
        checkpoint.sampling_defaults(checkpoint.read_generation_config(folder, config))
        dtype = hardware.choose_dtype(options.dtype, config.dtype, device, config.get_text_config().model_type)
        hardware.check_weights_fit(config, dtype, device, options)
        tokenizer = checkpoint.read_tokenizer(folder, options)

        checkpoint.fetch_weights(options.model, folder)
        formats.check_files(folder, is_quantized=bool(quantization))
        log.info("Reading the weights, for %s in %s", device, formats.dtype_name(dtype))
        read_weights = partial(_read_weights, folder, dtype, bool(quantization), options)
        engine = build_engine(read_weights, tokenizer, device, options)
        commit = checkpoint.commit_of(options.model, folder)
        return engine, Weights(checkpoint.fingerprint(folder), commit, quantization)
    except Exception as error:
        raise ModelError(f"Cannot load {options.model}: {cause_of(error)}") from error


def build_engine(read_weights: Callable[[], Any], wrapper: Any, device: torch.device, options: EngineOptions) -> Engine:
    """`wrapper` is a transformers tokenizer. If the fused path fails, the model is read again for the general one."""
    source = read_weights()
    general = GeneralModel(source, device)
    log.info("Warming up (the first start also compiles kernels)")
    context = checkpoint.context_length(source.config.get_text_config())
    if context and context < (longest := getattr(source.config.get_text_config(), "max_position_embeddings", 0)):
        cure = "run it on another server, and pass --upstream"
        log.warning("It uses longrope, so its context is %d tokens here. For all %d, %s.", context, longest, cure)
    expected = selection.check_logits(general, wrapper.backend_tokenizer, context)
    selection.require_finite(expected, general.dtype)
    if not options.fused or not (fuse := selection.fused_path(source, device)):
        return _start(general, source, wrapper, options)
    try:
        fused = fuse(source)
        found = selection.check_logits(fused, wrapper.backend_tokenizer, context)
        selection.require_agreement(found, expected, fused.dtype)
        return _start(fused, source, wrapper, options)
    except ModelError:
        raise
    except Exception as error:
        log.warning("The fused path is not used, so the engine serves on the slower general path: %s", cause_of(error))
    source = general = fused = None  # type: ignore[assignment]
    gc.collect()
    source = read_weights()
    return _start(GeneralModel(source, device), source, wrapper, options)


@torch.inference_mode()
def _start(model: ModelRunner, source: Any, wrapper: Any, options: EngineOptions) -> Engine:
    sizes = hardware.choose_sizes(options, model, checkpoint.context_length(source.config.get_text_config()))
    model.allocate(sizes)
    pool = BlockPool(sizes.cache_tokens // BLOCK_SIZE, sizes.idle_tokens and sizes.idle_tokens // BLOCK_SIZE)
    scheduler = Scheduler(pool, max_sequences=sizes.max_sequences, step_tokens=sizes.step_tokens)
    card = checkpoint.describe(source.config, source.generation_config, wrapper, sizes.max_length, options)
    engine = Engine(model, scheduler, wrapper.backend_tokenizer, card)
    engine.warm_up()
    return engine


def _read_weights(folder: Path, dtype: torch.dtype, is_quantized: bool, options: EngineOptions) -> Any:
    source, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        trust_remote_code=options.trust_remote_code,
    )
    formats.check_loaded(source.requires_grad_(False), report, is_quantized)
    return source
