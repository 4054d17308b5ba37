"""Loads an engine's backend, in the process that will step it."""

import gc
from typing import NamedTuple

from inference.interface.backend import Description, EngineBackend
from inference.interface.options import EngineOptions


class Ready(NamedTuple):
    """What the worker is told about a backend that has loaded."""

    description: Description
    device: str
    details: str
    cache_tokens: int


def describe(options: EngineOptions) -> Description:
    from inference.local.loading import describe_local

    return describe_local(options)


def load(options: EngineOptions) -> tuple[EngineBackend, Ready]:
    gc.disable()  # collecting while a million objects are being imported would add seconds to a restart
    # Imported here, since torch takes seconds, and only the process that runs a model needs it.
    if options.forwards:
        from inference.upstream.chat.loading import load_chat_upstream as load_backend
    elif options.upstream:
        from inference.upstream.loading import load_upstream as load_backend
    else:
        from inference.local.loading import load_local as load_backend

    loaded = load_backend(options)
    gc.collect()  # loading leaves tensors in cycles
    gc.enable()
    gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
    return loaded.engine, Ready(loaded.description, loaded.device, loaded.details, loaded.engine.cache_tokens_total)
