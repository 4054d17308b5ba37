import gc
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from inference.interface.backend import Description, Loaded
from inference.interface.card import GENERATE
from inference.interface.errors import ModelError, cause_of
from inference.interface.options import EngineOptions
from inference.local.engine import Engine
from inference.local.pooling_loading import describe_pooling, load_pooling
from inference.models import checkpoint, formats, hardware, llama, selection, sentence, streaming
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
    """Every failure is a ModelError."""
    with _explained(options):
        if found := _find_pooling(options):
            return load_pooling(*found, options)
    engine, weights = load_engine(options)
    engine.index_tokenizer()
    model = engine.model
    sizes = f"context {engine.card.max_length}, KV cache of {engine.cache_tokens_total} tokens"
    details = f"{formats.dtype_name(model.dtype)}, {model.description}, {sizes}"
    return Loaded(engine, weights.fingerprint, str(model.device), details, weights.commit, weights.quantization)


def describe_local(options: EngineOptions) -> Description:
    """Downloads the model, and reads what admission needs. Loading may yet find room only for a shorter context."""
    with _explained(options):
        if found := _find_pooling(options):
            return describe_pooling(*found, options)
        if options.is_gguf:
            stored, wrapper, weights = _open_gguf(options)
            config, generation = stored.config, stored.skeleton(hardware.CPU).generation_config
        else:
            folder = _locate(options)
            config, wrapper = checkpoint.read_config(folder, options), checkpoint.read_tokenizer(folder, options)
            check_config(config)
            quantization = formats.check_description(folder, config, options.trust_remote_code)
            generation = checkpoint.read_generation_config(folder, config)
            checkpoint.fetch_weights(options.model, folder)
            weights = Weights(checkpoint.fingerprint(folder), checkpoint.commit_of(options.model, folder), quantization)
        length = hardware.choose_length(options, checkpoint.context_length(config.get_text_config()))
        card = checkpoint.describe(config, generation, wrapper, length, options)
    return Description(card, wrapper.backend_tokenizer, *_as_quantized(weights, options))


def load_engine(options: EngineOptions) -> tuple[Engine, Weights]:
    """Returns a warmed-up engine, and what it has loaded. Every failure is a ModelError."""
    with _explained(options):
        engine, weights = _load_gguf(options) if options.is_gguf else _load_checkpoint(options)
    return engine, _as_quantized(weights, options)


@contextmanager
def _explained(options: EngineOptions) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(f"Cannot load {options.model}: {cause_of(error)}") from error


def _as_quantized(weights: Weights, options: EngineOptions) -> Weights:
    """Engines continue each other's requests only if their fingerprints are equal."""
    if not options.quantize:
        return weights
    fingerprint = hashlib.sha256(f"{weights.fingerprint} {options.quantize}".encode()).hexdigest()
    return Weights(fingerprint, weights.commit, " as ".join(filter(None, [weights.quantization, options.quantize])))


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


def _load_checkpoint(options: EngineOptions) -> tuple[Engine, Weights]:
    """Whatever the small files can show is checked before the weights are downloaded."""
    folder, trusts_code = _locate(options), options.trust_remote_code
    device = hardware.choose_device(options.device)
    config = checkpoint.read_config(folder, options)
    check_config(config)
    quantization = formats.check_description(folder, config, trusts_code)
    generation = checkpoint.read_generation_config(folder, config)
    checkpoint.sampling_defaults(generation)
    dtype = hardware.choose_dtype(options.dtype, config.dtype, device, config.get_text_config().model_type)
    if options.quantize:
        _require_unquantized(quantization)
        if trusts_code and getattr(config, "auto_map", None):
            raise ModelError(
                "--quantize does not run a model's own code; unset REINS_TRUST_REMOTE_CODE if it needs none"
            )
        source = streaming.skeleton(config, device)
        _check_quantized(source, None, dtype, device, options)
    else:
        hardware.check_weights_fit(config, dtype, device, options)
    tokenizer = checkpoint.read_tokenizer(folder, options)

    checkpoint.fetch_weights(options.model, folder)
    formats.check_files(folder, is_quantized=bool(quantization))
    log.info("Reading the weights, for %s in %s", device, options.quantize or formats.dtype_name(dtype))
    if options.quantize:
        source.generation_config, tensors = generation, streaming.tensors_in_files(formats.loaded_files(folder))
        streaming.check_names(source, tensors)
        engine = _build_quantized(source, tensors, tokenizer, dtype, device, options)
    else:
        engine = build_engine(
            partial(_read_weights, folder, dtype, bool(quantization), options), tokenizer, device, options
        )
    return engine, Weights(checkpoint.fingerprint(folder), checkpoint.commit_of(options.model, folder), quantization)


def _open_gguf(options: EngineOptions) -> tuple[Any, Any, Weights]:
    """Returns the GgufModel, its tokenizer, and what names its weights."""
    from inference.models.gguf import locating, model, tokenizer  # only these starts need the `gguf` package

    files = locating.locate(options.model, options.commit or options.revision)
    stored = model.GgufModel(files.paths)
    # A file's name is left out, because renaming it changes no answer.
    parts = {str(number): path for number, path in enumerate(files.paths)}
    fingerprint = checkpoint.fingerprint_files(parts, ascii(stored.metadata).encode())
    return (
        stored,
        tokenizer.read_tokenizer(stored.metadata),
        Weights(fingerprint, files.commit, files.label or stored.kind),
    )


def _load_gguf(options: EngineOptions) -> tuple[Engine, Weights]:
    device = hardware.choose_device(options.device)
    stored, wrapper, weights = _open_gguf(options)
    kind = weights.quantization
    dtype = hardware.choose_dtype(options.dtype, stored.config.dtype, device)
    source = stored.skeleton(device)
    log.info("Reading the %s weights, for %s", kind, device)
    if stored.is_quantized or options.quantize:
        _require_unquantized(kind if stored.is_quantized and options.quantize else None)
        _check_quantized(source, stored.size, dtype, device, options)
        engine = _build_quantized(source, stored.tensors, wrapper, dtype, device, options)
    else:
        hardware.require_memory(source.num_parameters() * dtype.itemsize, hardware.CPU, "--quantize")
        hardware.check_weights_fit(stored.config, dtype, device, options)
        engine = build_engine(
            lambda: streaming.fill(stored.skeleton(hardware.CPU), stored.tensors, dtype), wrapper, device, options
        )
    return engine, weights


def build_engine(read_weights: Callable[[], Any], wrapper: Any, device: torch.device, options: EngineOptions) -> Engine:
    """`wrapper` is a transformers tokenizer. If the fused path fails, the model is read again for the general one."""
    source = read_weights()
    if options.quantize:
        empty = streaming.skeleton(source.config, device)
        _check_quantized(empty, None, source.dtype, device, options)
        return _build_quantized(empty, streaming.tensors_in_model(source), wrapper, source.dtype, device, options)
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
        fused = fuse(llama.weights_of(source))
        found = selection.check_logits(fused, wrapper.backend_tokenizer, context)
        selection.require_agreement(found, expected, selection.TOLERANCE[fused.dtype])
        return _start(fused, source, wrapper, options)
    except ModelError:
        raise
    except Exception as error:
        log.warning("The fused path is not used, so the engine serves on the slower general path: %s", cause_of(error))
    source = general = fused = None  # type: ignore[assignment]
    gc.collect()
    source = read_weights()
    return _start(GeneralModel(source, device), source, wrapper, options)


def _require_unquantized(quantization: str | None) -> None:
    if quantization:
        raise ModelError(f"it is already quantized, as {quantization}; leave out --quantize")


def _check_quantized(
    source: Any, stored_bytes: int | None, dtype: torch.dtype, device: torch.device, options: EngineOptions
) -> None:
    """Checks all that a skeleton can show."""
    if not options.fused:
        raise ModelError("quantized weights run only on the fused path, which REINS_FUSED=0 turns off")
    selection.quantized_path(source, dtype, device)
    size = streaming.quantized_bytes(source, options.quantize) if options.quantize else stored_bytes or 0
    hardware.require_memory(size + streaming.working_bytes(source), device, "a smaller model or fewer bits")


def _build_quantized(
    source: Any,
    tensors: streaming.Tensors,
    wrapper: Any,
    dtype: torch.dtype,
    device: torch.device,
    options: EngineOptions,
) -> Engine:
    """`source` is a skeleton. No other path could serve the same weights, so a failed check stops the start."""
    context = checkpoint.context_length(source.config)
    tokens, cuts = selection.check_prompt(wrapper.backend_tokenizer, context)
    stream = streaming.LayerStream(source, tensors, options.quantize, dtype, device)
    fused = selection.quantized_path(source, dtype, device)(stream.weights(tokens, [cut - 1 for cut in cuts[1:]]))
    expected = stream.finish()
    selection.require_finite(expected, torch.float32)
    log.info("Warming up (the first start also compiles kernels)")
    found = selection.check_logits(fused, wrapper.backend_tokenizer, context)
    selection.require_finite(found, dtype)
    try:
        selection.require_agreement(found, expected, selection.QUANTIZED_TOLERANCE)
    except selection.DisagreementError as error:
        raise ModelError(f"the quantized kernels fail their check: {error}. Serve it unquantized") from error
    return _start(fused, source, wrapper, options)


@torch.inference_mode()
def _start(model: ModelRunner, source: Any, wrapper: Any, options: EngineOptions) -> Engine:
    sizes = hardware.choose_sizes(options, model, checkpoint.context_length(source.config.get_text_config()))
    model.allocate(sizes)
    pool = BlockPool(sizes.cache_tokens // BLOCK_SIZE, sizes.idle_tokens and sizes.idle_tokens // BLOCK_SIZE)
    scheduler = Scheduler(pool, max_sequences=sizes.max_sequences, step_tokens=sizes.step_tokens)
    card = checkpoint.describe(source.config, source.generation_config, wrapper, sizes.max_length, options)
    engine = Engine(model, scheduler, wrapper.backend_tokenizer, card, options.speculates)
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
