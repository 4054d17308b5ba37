"""Loads an engine's backend, in the process that will step it."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from inference.interface.backend import Description, EngineBackend
from inference.interface.errors import ModelError, cause_of
from inference.interface.options import EngineOptions
from inference.scheduler.backend import ScheduledBackend


class Ready(NamedTuple):
    """What the worker is told about a backend that has loaded."""

    description: Description
    device: str
    details: str
    cache_tokens: int
    is_controlled: bool  # whether it takes a desired state


def describe(options: EngineOptions) -> Description:
    from inference.local.loading import describe_local

    return describe_local(options)


def load(options: EngineOptions, adapters: Mapping[str, Path]) -> tuple[EngineBackend, Ready]:
    """`adapters` has the folder of each, by its name. The engine gets it under the folder's name."""
    gc.disable()  # collecting while a million objects are being imported would add seconds to a restart
    # Imported here, since torch takes seconds, and only the process that runs a model needs it.
    if options.forwards:
        from inference.upstream.chat.loading import load_chat_upstream as load_backend
    elif options.upstream:
        from inference.upstream.loading import load_upstream as load_backend
    else:
        from inference.local.loading import load_local as load_backend

    loaded = load_backend(options)
    engine = loaded.engine
    for name, folder in adapters.items():
        with refusing_adapter(name):
            if not isinstance(engine, ScheduledBackend):
                raise ModelError("only a model that generates can have one")
            engine.add_adapter(folder.name, engine.read_adapter(folder))
    gc.collect()  # loading leaves tensors in cycles
    gc.enable()
    gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
    is_controlled = isinstance(engine, ScheduledBackend)
    return engine, Ready(loaded.description, loaded.device, loaded.details, engine.cache_tokens_total, is_controlled)


@contextmanager
def refusing_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(f"Cannot load the adapter {name}: {cause_of(error)}") from error
