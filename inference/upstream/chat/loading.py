import asyncio
import hashlib
import logging
from typing import Any
from urllib.parse import urlsplit

from inference.interface.backend import Loaded
from inference.interface.card import EMBED, FORWARDS, RERANK, UNKNOWN_LENGTH, ModelCard
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.upstream.chat.engine import ChatUpstreamEngine
from inference.upstream.client import UpstreamClient
from inference.upstream.errors import UpstreamDownError, UpstreamError

MAX_SEQUENCES = 256

log = logging.getLogger(__name__)


def load_chat_upstream(options: EngineOptions) -> Loaded:
    """Engines that serve one name share its queue, whichever upstream each has. Every failure is a ModelError."""
    loop, name = asyncio.new_event_loop(), options.upstream_model or options.model
    client, length = loop.run_until_complete(_connect(options, name))
    card = ModelCard(length, 0, [], {}, None, {}, ["chat", EMBED, RERANK, FORWARDS])
    engine = ChatUpstreamEngine(loop, client, name, card, options.max_sequences or MAX_SEQUENCES)
    fingerprint = hashlib.sha256(ascii((FORWARDS, options.name)).encode()).hexdigest()
    return Loaded(
        engine, fingerprint, f"upstream {urlsplit(options.upstream or '').netloc}", f"{name}, through its chat API"
    )


async def _connect(options: EngineOptions, name: str) -> tuple[UpstreamClient, int]:
    """Also returns the model's context. Some servers list no models, and some take names that they do not list."""
    client = UpstreamClient(options.upstream or "", options.upstream_key, options.stall_seconds, reuses=True)
    listed: dict[str, Any] = {}
    try:
        listed = {model["id"]: model for model in (await client.fetch(f"{client.api}/models"))["data"]}
    except UpstreamError as error:
        if isinstance(error, UpstreamDownError) or error.status == 401:
            await client.close()
            cause = error.cause if error.status is None else _unauthorized(options)
            raise ModelError(f"Cannot serve {options.name}: its upstream {cause}.") from None
    except (LookupError, TypeError):
        pass
    if listed and name not in listed:
        some = ", ".join(map(str, list(listed)[:5]))
        log.warning("The upstream lists %s, and not %s. If calls fail, set --upstream-model.", some[:300], name)
    length = listed.get(name, {}).get("max_model_len")
    return client, length if type(length) is int and 0 < length < UNKNOWN_LENGTH else UNKNOWN_LENGTH


def _unauthorized(options: EngineOptions) -> str:
    return "does not accept the key" if options.upstream_key else "needs a key. Name its variable in --upstream-key-env"
