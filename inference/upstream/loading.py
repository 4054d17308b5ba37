import asyncio
import hashlib
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from tokenizers import Tokenizer

from inference.interface.backend import Loaded
from inference.interface.errors import ModelError, SequenceError, cause_of
from inference.interface.options import EngineOptions
from inference.models import checkpoint
from inference.upstream.client import UpstreamClient
from inference.upstream.engine import UpstreamEngine
from inference.upstream.servers import LLAMA_CPP, UpstreamModel

MAX_SEQUENCES = 256
SAMPLE = "Reins checks that 2 tokenizers agree."


def load_upstream(options: EngineOptions) -> Loaded:
    """Loads the model's tokenizer and configuration, and not its weights. Every failure is a ModelError."""
    loop = asyncio.new_event_loop()
    client = loop.run_until_complete(_open(options))
    try:
        served = loop.run_until_complete(_find_model(client, options))
        revision = options.commit or options.revision
        folder = checkpoint.locate(
            options.model, revision=revision, with_code=options.trust_remote_code, with_weights=False
        )
        config, wrapper = checkpoint.read_config(folder, options), checkpoint.read_tokenizer(folder, options)
        loop.run_until_complete(_require_same_tokens(client, served, wrapper.backend_tokenizer))
        lengths = [options.max_model_len, served.max_length or checkpoint.context_length(config.get_text_config())]
        if not any(lengths):
            raise ModelError("neither it nor the upstream gives a context length, so set --max-model-len")
        generation = checkpoint.read_generation_config(folder, config)
        card = checkpoint.describe(config, generation, wrapper, min(filter(None, lengths)), options)
    except Exception as error:
        loop.run_until_complete(client.close())
        raise ModelError(f"Cannot serve {options.model} from {options.upstream}: {cause_of(error)}") from None

    card = replace(card, features=served.features(card.features))
    max_sequences = options.max_sequences or served.slots or MAX_SEQUENCES
    engine = UpstreamEngine(loop, client, served, wrapper.backend_tokenizer, card, max_sequences, options.upstream_wait)
    named = checkpoint.fingerprint(folder, weights=()), served.kind, served.name
    fingerprint = hashlib.sha256(ascii(named).encode()).hexdigest()
    details = f"{served.name} on {served.kind or 'an unknown server'}, context {card.max_length}"
    device = f"upstream {urlsplit(options.upstream or '').netloc}"
    return Loaded(engine, fingerprint, device, details, checkpoint.commit_of(options.model, folder))


async def _open(options: EngineOptions) -> UpstreamClient:
    return UpstreamClient(options.upstream or "", options.upstream_key, options.stall_seconds, options.upstream_timeout)


async def _find_model(client: UpstreamClient, options: EngineOptions) -> UpstreamModel:
    models = {model["id"]: model for model in (await client.fetch("models"))["data"]}
    name = next((name for name in (options.model, options.name) if name in models), None)
    if name is None and len(models) != 1:
        raise ModelError(f"it serves {', '.join(models) or 'no model'}. Name one with --served-model-name")
    model = models[name or next(iter(models))]
    kind, length = model.get("owned_by") or "", model.get("max_model_len")
    served = UpstreamModel(model["id"], kind, length, None, options.extra_body or {})
    if served.kind == LLAMA_CPP:
        props = await client.fetch("/props")
        return replace(served, max_length=props["default_generation_settings"]["n_ctx"], slots=props["total_slots"])
    return served


async def _require_same_tokens(client: UpstreamClient, served: UpstreamModel, tokenizer: Tokenizer) -> None:
    """Prompts are sent as token ids, which another model would take for other words."""
    body = {"model": served.name, "prompt": SAMPLE, "content": SAMPLE, "add_special_tokens": False}
    with suppress(SequenceError, LookupError):  # not every server has the route
        their_tokens = (await client.fetch("/tokenize", body))["tokens"]
        if their_tokens != tokenizer.encode(SAMPLE, add_special_tokens=False).ids:
            raise ModelError(f"the upstream's {served.name} has another tokenizer")
