import asyncio
import hashlib
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from tokenizers import Tokenizer

from inference.interface.backend import Loaded
from inference.interface.card import FEATURES
from inference.interface.errors import ModelError, SequenceError, cause_of
from inference.interface.options import EngineOptions
from inference.models import checkpoint
from inference.upstream.engine import UpstreamEngine
from inference.upstream.server import Server
from inference.upstream.wire import LLAMA_CPP, SCORES_PROMPTS, Offer

MAX_SEQUENCES = 256
SAMPLE = "Reins checks that 2 tokenizers agree."


def load_upstream(options: EngineOptions) -> Loaded:
    """It needs the model's tokenizer and configuration, and not its weights. Every failure is a ModelError."""
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(_open(options))
    try:
        offer = loop.run_until_complete(_ask_offer(server, options))
        folder = checkpoint.locate(options.model, with_code=options.trust_remote_code, with_weights=False)
        config, wrapper = checkpoint.read_config(folder, options), checkpoint.read_tokenizer(folder, options)
        loop.run_until_complete(_require_same_tokens(server, offer, wrapper.backend_tokenizer))
        lengths = [options.max_model_len, offer.max_length or checkpoint.context_length(config.get_text_config())]
        if not any(lengths):
            raise ModelError("neither it nor the upstream gives a context length, so set --max-model-len")
        generation = checkpoint.read_generation_config(folder, config)
        card = checkpoint.describe(config, generation, wrapper, min(filter(None, lengths)))
    except Exception as error:
        loop.run_until_complete(server.close())
        raise ModelError(f"Cannot serve {options.model} from {options.upstream}: {cause_of(error)}") from None

    lacking = {"thinking_before_schema"} if offer.kind in SCORES_PROMPTS else set(FEATURES)
    card = replace(card, features=[feature for feature in card.features if feature not in lacking])
    places = options.max_sequences or offer.slots or MAX_SEQUENCES
    engine = UpstreamEngine(loop, server, offer, wrapper.backend_tokenizer, card, places)
    named = checkpoint.fingerprint(folder, with_weights=False), offer.kind, offer.model
    fingerprint = hashlib.sha256(ascii(named).encode()).hexdigest()
    details = f"{offer.model} on {offer.kind or 'an unknown server'}, context {card.max_length}"
    return Loaded(engine, fingerprint, f"upstream {urlsplit(options.upstream or '').netloc}", details)


async def _open(options: EngineOptions) -> Server:
    return Server(options.upstream or "", options.upstream_key, options.stall_seconds)


async def _ask_offer(server: Server, options: EngineOptions) -> Offer:
    models = {model["id"]: model for model in (await server.ask("/v1/models"))["data"]}
    name = next((name for name in (options.model, options.name) if name in models), None)
    if name is None and len(models) != 1:
        raise ModelError(f"it serves {', '.join(models) or 'no model'}. Name one with --served-model-name")
    model = models[name or next(iter(models))]
    offer = Offer(model["id"], model.get("owned_by") or "", model.get("max_model_len"), None)
    if offer.kind == LLAMA_CPP:
        props = await server.ask("/props")
        return replace(offer, max_length=props["default_generation_settings"]["n_ctx"], slots=props["total_slots"])
    return offer


async def _require_same_tokens(server: Server, offer: Offer, tokenizer: Tokenizer) -> None:
    """Prompts are sent as token ids, which another model would take for other words."""
    body = {"model": offer.model, "prompt": SAMPLE, "content": SAMPLE, "add_special_tokens": False}
    with suppress(SequenceError, LookupError):  # not every server has the route
        theirs = (await server.ask("/tokenize", body))["tokens"]
        if theirs != tokenizer.encode(SAMPLE, add_special_tokens=False).ids:
            raise ModelError(f"the upstream's {offer.model} has another tokenizer")
