"""How providers differ in what they must be sent. This table is the only place that knows one from another.

The defaults are for a provider that is not in it. That one is offered every common spelling, and `dialect.py` learns
from its refusals which to leave out.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from inference.upstream.address import Address
from inference.upstream.chat import adaptations as needs
from inference.upstream.chat.adaptations import Adaptation
from inference.upstream.chat.apis import OLLAMA_API, OPENAI_API, ChatApi

LEAST_BUDGET = 1024  # that Anthropic takes
BUDGETS = {"minimal": LEAST_BUDGET, "low": 2048, "medium": 8192, "high": 16384}
# What stands in for an effort that is refused. Some models cannot stop thinking, and Groq's Qwen knows only "default".
NEAREST_EFFORTS = {"none": ["minimal", "low"], "minimal": ["low", "high", "default"]}


class Thinking(NamedTuple):
    """What the caller asked for, by whichever API."""

    enabled: bool
    effort: str | None
    budget: int | None
    max_tokens: int | None


# The field that says it, and its values. The first that has not been refused is sent.
Spelling = Callable[[Thinking], tuple[str, list[Any]]]


def effort(thinking: Thinking) -> tuple[str, list[Any]]:
    budget = thinking.budget or BUDGETS["medium"]
    by_budget = "low" if budget <= BUDGETS["low"] else "medium" if budget < BUDGETS["high"] else "high"
    wanted = (thinking.effort or by_budget) if thinking.enabled else "none"
    return "reasoning_effort", [wanted, *NEAREST_EFFORTS.get(wanted, ["high", "default"])]


def given_effort(thinking: Thinking) -> tuple[str, list[Any]]:
    """Beside a field that turns thinking on or off."""
    return effort(thinking) if thinking.enabled and thinking.effort else ("reasoning_effort", [])


def switch(thinking: Thinking) -> tuple[str, list[Any]]:
    return "thinking", [{"type": "enabled" if thinking.enabled else "disabled"}]


def budget(thinking: Thinking) -> tuple[str, list[Any]]:
    """Claude's budget must be below the output's limit. Its newer models take none."""
    if not thinking.enabled:
        return switch(thinking)
    tokens = thinking.budget or BUDGETS.get(thinking.effort or "medium", BUDGETS["high"])
    tokens = max(LEAST_BUDGET, min(tokens, (thinking.max_tokens or tokens + 1) - 1))
    return "thinking", [{"type": "enabled", "budget_tokens": tokens}, {"type": "adaptive"}]


def switch_or_budget(thinking: Thinking) -> tuple[str, list[Any]]:
    return "thinking", switch(thinking)[1] + budget(thinking)[1]


def template_argument(thinking: Thinking) -> tuple[str, list[Any]]:
    """Qwen's templates read the first name, and DeepSeek's the second."""
    return "chat_template_kwargs", [{"enable_thinking": thinking.enabled, "thinking": thinking.enabled}]


def reasoning_object(thinking: Thinking) -> tuple[str, list[Any]]:
    if not thinking.enabled:
        return "reasoning", [{"enabled": False}, {"effort": "minimal"}]
    given = (
        {"effort": thinking.effort} if thinking.effort else {"max_tokens": thinking.budget} if thinking.budget else {}
    )
    return "reasoning", [{"enabled": True} | given, {"enabled": True}]


def think(thinking: Thinking) -> tuple[str, list[Any]]:
    level = [thinking.effort] if thinking.effort in ("low", "medium", "high", "max") else []
    return "think", [*level, True] if thinking.enabled else [False]


@dataclass(frozen=True)
class Provider:
    name: str = ""
    address: str = ""  # a regular expression for the start of HOST/PATH?QUERY
    owner: str = ""  # the `owned_by` of all the models that it lists
    api: ChatApi = OPENAI_API
    key_header: str = ""  # it gets the key there too
    asks_for_usage: bool = True  # with `stream_options`. The others report it unasked
    salts: tuple[str, ...] = ("cache_salt", "prompt_cache_key")  # the first that is not refused is sent
    isolates: bool = False  # its salt keeps caches apart. `prompt_cache_key` only steers calls to different machines
    thinking: tuple[Spelling, ...] = (effort, switch_or_budget, template_argument)
    history: tuple[str, ...] = ("reasoning_content", "reasoning")  # the fields that get a turn's earlier reasoning
    cut_switch: str = "truncation"  # of embeddings and rerank: unless it is false, long inputs are cut
    adaptations: tuple[Adaptation, ...] = ()


def _hosted(name: str, address: str, **differences: Any) -> Provider:
    """Most hosted APIs follow OpenAI's in all that the table does not give."""
    usual: dict[str, Any] = {"salts": ("prompt_cache_key",), "thinking": (effort,), "history": (), "cut_switch": ""}
    return Provider(name, address, **usual | differences)


def _served(name: str, owner: str, **differences: Any) -> Provider:
    return Provider(name, owner=owner, thinking=(template_argument, given_effort), cut_switch="", **differences)


UNKNOWN = Provider()
ANTHROPIC = _hosted("Anthropic", r"api\.anthropic\.com/", salts=(), thinking=(budget,))
OLLAMA = _hosted(
    "Ollama", "", api=OLLAMA_API, salts=(), thinking=(think,), history=("thinking",), cut_switch="truncate"
)
_DEEPSEEK: dict[str, Any] = {
    "thinking": (switch, given_effort),
    "history": ("reasoning_content",),
    "adaptations": (needs.REASONING,),
}
PROVIDERS = (
    ANTHROPIC,
    _hosted("OpenAI", r"(\w+\.)?api\.openai\.com/", adaptations=(needs.NEWER_LIMIT,)),
    # These two serve models of many makers, so most of what they take must be learnt.
    Provider("Azure", r"[^/]+\.azure\.com/|.*[?&]api-version=", key_header="api-key", salts=("prompt_cache_key",)),
    _hosted("Databricks", r".*/serving-endpoints", salts=(), asks_for_usage=False, thinking=(effort, budget)),
    _hosted("xAI", r"([\w-]+\.)?api\.x\.ai/", owner="xai", history=("reasoning_content",)),
    _hosted("Moonshot", r"api\.moonshot\.(ai|cn)/", owner="moonshot", **_DEEPSEEK),
    _hosted("DeepSeek", r"api\.deepseek\.com/", owner="deepseek", salts=(), **_DEEPSEEK),
    _hosted(
        "OpenRouter",
        r"(\w+\.)?openrouter\.ai/",
        thinking=(reasoning_object,),
        history=("reasoning",),
        adaptations=(needs.NO_COMPRESSION,),
    ),
    _hosted("Gemini", r"generativelanguage\.googleapis\.com/", salts=()),
    _hosted(
        "Mistral",
        r"(api|codestral)\.mistral\.ai/",
        owner="mistralai",
        asks_for_usage=False,
        adaptations=(needs.RANDOM_SEED, needs.OUTPUT_DIMENSION, needs.SHORT_IDS, needs.THINKING_PARTS),
    ),
    _hosted("Groq", r"api\.groq\.com/", salts=(), history=("reasoning",)),
    _hosted("Cerebras", r"api\.cerebras\.ai/", history=("reasoning",)),
    _hosted("Voyage", r"api\.voyageai\.com/", cut_switch="truncation", adaptations=(needs.OUTPUT_DIMENSION,)),
    _served("llama.cpp", "llamacpp", salts=(), history=("reasoning_content",)),
    _served("vLLM", "vllm", salts=("cache_salt",), isolates=True),
    _served("SGLang", "sglang", salts=("cache_salt",), isolates=True, history=("reasoning_content",)),
    _served("Reins", "reins", salts=("cache_salt",), isolates=True, history=("reasoning_content",)),
)


def at(address: Address) -> Provider | None:
    text = f"{address.host}{address.path}/?{address.query}"
    return next((each for each in PROVIDERS if each.address and re.match(each.address, text)), None)


def owning(owners: set[str]) -> Provider | None:
    return next((each for each in PROVIDERS if each.owner and owners == {each.owner}), None)
