"""Settings, URLs and processes: what turns the application into a running server, or into a library for scripts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reins.library import *  # noqa: F403

__all__ = [  # noqa: F405
    "LLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "GenerationError",
    "Logprob",
    "PoolingParams",
    "PromptError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    """Every process of a server imports this package too, and has no use for the library."""
    if name not in __all__:
        raise AttributeError(f"module 'reins' has no attribute {name!r}")
    return getattr(import_module("reins.library"), name)
