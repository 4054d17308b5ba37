import logging
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from inference import checkpoint, hardware
from inference.blocks import BLOCK_SIZE, BlockPool
from inference.engine import Engine
from inference.errors import ModelError
from inference.models.fused import FusedModel, best_kernels, can_fuse
from inference.models.general import GeneralModel
from inference.options import EngineOptions
from inference.runner import Model, Runner
from inference.scheduler import Scheduler

log = logging.getLogger(__name__)


def load_engine(options: EngineOptions) -> tuple[Engine, str]:
    """A warmed-up engine, and the fingerprint of its weights. Every failure is a ModelError."""
    try:
        folder = checkpoint.locate(options.model, with_code=options.trust_remote_code)
        engine = _build(folder, options)
        log.info("Warming up (the first start also compiles kernels)")
        engine.warm_up()
        return engine, checkpoint.fingerprint(folder)
    except Exception as error:
        cause = str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"Cannot load {options.model}: {' '.join(cause.split())[:400]}") from error


def _build(folder: Path, options: EngineOptions) -> Engine:
    device = hardware.choose_device(options.device)
    trust = {"trust_remote_code": options.trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(folder, **trust)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise ModelError("it needs its own code; set REINS_TRUST_REMOTE_CODE=1 if you trust that") from error
        raise
    dtype = hardware.choose_dtype(options.dtype, config.dtype, device)
    log.info("Reading the weights, for %s in %s", device, str(dtype).removeprefix("torch."))
    source, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **trust)
    if report["missing_keys"]:
        raise ModelError(f"its files lack weights that {type(source).__name__} needs: {min(report['missing_keys'])}")
    wrapper = AutoTokenizer.from_pretrained(folder, **trust)
    if not hasattr(wrapper, "backend_tokenizer") or len(wrapper) <= len(wrapper.added_tokens_decoder):
        raise ModelError("it has no tokenizer that the tokenizers library can read")
    tokenizer: Tokenizer = wrapper.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()

    source.requires_grad_(False)
    fuse = options.fused and can_fuse(source)
    model: Model = FusedModel(source, device, best_kernels(source, device)) if fuse else GeneralModel(source, device)
    sizes = hardware.choose_sizes(options, model, checkpoint.context_length(config.get_text_config()))
    pool = BlockPool(sizes.cache_tokens // BLOCK_SIZE)
    scheduler = Scheduler(pool, max_sequences=sizes.max_sequences, step_tokens=sizes.step_tokens)
    card = checkpoint.describe(source, wrapper, sizes.max_length)
    return Engine(Runner(model, sizes.cache_tokens), scheduler, tokenizer, card)
