import asyncio
import hashlib
import logging
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from inference.interface.backend import Loaded
from inference.interface.card import EMBED, FORWARDS, RERANK, UNKNOWN_LENGTH, ModelCard
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.upstream.chat import providers
from inference.upstream.chat.dialect import Dialect
from inference.upstream.chat.engine import ChatUpstreamEngine
from inference.upstream.chat.providers import Provider
from inference.upstream.client import UpstreamClient
from inference.upstream.errors import UpstreamDownError, UpstreamError

MAX_SEQUENCES = 256

Listing = dict[str, dict[str, Any]]  # the models, by name

log = logging.getLogger(__name__)


def load_chat_upstream(options: EngineOptions) -> Loaded:
    """Engines that serve one name share its queue, whichever upstream each has. Every failure is a ModelError."""
    loop, name = asyncio.new_event_loop(), options.upstream_model or options.model
    client, provider, listed = loop.run_until_complete(_connect(options, name))
    if listed and not any(name in each for each in listed):  # some servers take names that they do not list
        some = ", ".join(list(listed)[:5])
        log.warning("The upstream lists %s, and not %s. If calls fail, set --upstream-model.", some[:300], name)
    length = listed.get(name, {}).get("max_model_len")
    length = length if type(length) is int and 0 < length < UNKNOWN_LENGTH else UNKNOWN_LENGTH
    card = ModelCard(length, 0, [], {}, None, {}, ["chat", EMBED, RERANK, FORWARDS])
    dialect = Dialect(provider, name, options.extra_body or {}, options.upstream_key)
    slots = options.max_sequences or MAX_SEQUENCES
    engine = ChatUpstreamEngine(loop, client, dialect, card, slots, options.upstream_wait)
    fingerprint = hashlib.sha256(ascii((FORWARDS, options.name)).encode()).hexdigest()
    details = f"{name}, through " + (f"{provider.name}'s chat API" if provider.name else "its chat API")
    return Loaded(engine, fingerprint, f"upstream {urlsplit(options.upstream or '').netloc}", details)


async def _connect(options: EngineOptions, name: str) -> tuple[UpstreamClient, Provider, Listing]:
    client = UpstreamClient(options.upstream or "", options.upstream_key, options.upstream_timeout, reuses=True)
    provider = providers.at(client.address)
    if provider and provider.key_header:
        client.send_key_in(provider.key_header)
    try:
        try:
            listed = await _list_models(client)
        except UpstreamError as error:
            if error.status != 401 or not options.upstream_key:
                raise
            listed = await _list_as_anthropic(client, options.upstream_key, name)
            provider = providers.ANTHROPIC if listed else provider
    except UpstreamError as error:
        await client.close()
        cause = error.cause if error.status is None else _unauthorized(options)
        raise ModelError(f"Cannot serve {options.name}: its upstream {cause}.") from None
    if not listed:
        client.address.prefer(client.address.path)
    if provider is None and await _is_ollama(client):
        provider = providers.OLLAMA
    owners = {str(model.get("owned_by")) for model in listed.values()}
    return client, provider or providers.owning(owners) or providers.UNKNOWN, listed


async def _list_models(client: UpstreamClient, headers: dict[str, str] | None = None) -> Listing:
    """Some servers list none. It raises only if the upstream cannot be reached, or refuses the key."""
    try:
        return {str(model["id"]): model for model in (await client.fetch("models", headers=headers))["data"]}
    except UpstreamError as error:
        if isinstance(error, UpstreamDownError) or error.status == 401:
            raise
    except (LookupError, TypeError):
        pass
    return {}


async def _list_as_anthropic(client: UpstreamClient, key: str, name: str) -> Listing:
    """Anthropic lists its models only under its own headers, and a key of OpenAI's may lack the right to list them.

    So the key is wrong only if a chat is refused for it too. One with no messages cannot be billed.
    """
    with suppress(UpstreamError):
        return await _list_models(client, {"X-Api-Key": key, "Anthropic-Version": "2023-06-01"})
    try:
        await client.fetch("chat/completions", {"model": name, "messages": []})
    except UpstreamError as error:
        if error.status == 401:
            raise
    return {}


async def _is_ollama(client: UpstreamClient) -> bool:
    """Open WebUI has the first route too, and only Ollama has both."""
    with suppress(UpstreamError):
        return "version" in await client.fetch("/api/version") and "models" in await client.fetch("/api/tags")
    return False


def _unauthorized(options: EngineOptions) -> str:
    return "does not accept the key" if options.upstream_key else "needs a key. Name its variable in --upstream-key-env"
