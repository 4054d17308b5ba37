import gc
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from inference.interface.backend import Loaded
from inference.interface.errors import ModelError, cause_of
from inference.interface.options import EngineOptions
from inference.local.engine import Engine
from inference.models import checkpoint, hardware, selection
from inference.models.general import GeneralModel
from inference.models.runner import ModelRunner
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


def load_local(options: EngineOptions) -> Loaded:
    engine, fingerprint = load_engine(options)
    model = engine.model
    sizes = f"context {engine.card.max_length}, KV cache of {engine.cache_tokens_total} tokens"
    details = f"{str(model.dtype).removeprefix('torch.')}, {model.description}, {sizes}"
    return Loaded(engine, fingerprint, str(model.device), details)


def load_engine(options: EngineOptions) -> tuple[Engine, str]:
    """Returns a warmed-up engine, and the fingerprint of its weights. Every failure is a ModelError."""
    try:
        folder = checkpoint.locate(
            options.model, revision=options.commit or options.revision, with_code=options.trust_remote_code
        )
        device = hardware.choose_device(options.device)
        config = checkpoint.read_config(folder, options)
        dtype = hardware.choose_dtype(options.dtype, config.dtype, device)
        hardware.check_weights_fit(config, dtype, device, options)
        log.info("Reading the weights, for %s in %s", device, str(dtype).removeprefix("torch."))
        read_weights = partial(_read_weights, folder, dtype, options)
        engine = build_engine(read_weights, checkpoint.read_tokenizer(folder, options), device, options)
        return engine, checkpoint.fingerprint(folder)
    except Exception as error:
        raise ModelError(f"Cannot load {options.model}: {cause_of(error)}") from error


def build_engine(read_weights: Callable[[], Any], wrapper: Any, device: torch.device, options: EngineOptions) -> Engine:
    """`wrapper` is a transformers tokenizer. If the fused path fails, the model is read again for the general one."""
    source = read_weights()
    general = GeneralModel(source, device)
    log.info("Warming up (the first start also compiles kernels)")
    if not options.fused or not (fuse := selection.fused_path(source, device)):
        return _start(general, source, wrapper, options)
    expected = selection.check_logits(general, wrapper.backend_tokenizer)
    try:
        fused = fuse(source)
        selection.require_agreement(selection.check_logits(fused, wrapper.backend_tokenizer), expected, fused.dtype)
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
    card = checkpoint.describe(source.config, source.generation_config, wrapper, sizes.max_length)
    engine = Engine(model, scheduler, wrapper.backend_tokenizer, card)
    engine.warm_up()
    return engine


def _read_weights(folder: Path, dtype: torch.dtype, options: EngineOptions) -> Any:
    source, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, trust_remote_code=options.trust_remote_code
    )
    if report["missing_keys"]:
        raise ModelError(f"its files lack weights that {type(source).__name__} needs: {min(report['missing_keys'])}")
    return source.requires_grad_(False)
