"""The part of `from reins import LLM` that runs in the script. It imports neither Django nor torch."""

from reins.library.host import PromptError
from reins.library.llm import LLM, GenerationError
from reins.library.params import PoolingParams, SamplingParams, StructuredOutputsParams
from reins.library.results import CompletionOutput, EmbeddingRequestOutput, Logprob, RequestOutput

__all__ = [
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
