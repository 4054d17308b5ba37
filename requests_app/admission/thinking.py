"""Reads whether a caller wants thinking, and how much, in whichever API's or provider's way the body says it."""

from typing import Any

Json = dict[str, Any]

FIELD = "reins_thinking"  # of a forwarded body. The engine replaces it with what its upstream understands

# The first that a body has decides.
_SWITCHES = (
    *(("thinking", "type"), ("thinking",), ("think",), ("enable_thinking",), ("reasoning", "enabled")),
    *(("chat_template_kwargs", "enable_thinking"), ("chat_template_kwargs", "thinking")),
)
_EFFORTS = ("reasoning_effort",), ("reasoning", "effort"), ("output_config", "effort"), ("think",)
_BUDGETS = ("thinking", "budget_tokens"), ("reasoning", "max_tokens"), ("thinking_budget",)


def wanted_in(body: Json) -> Json | None:
    """The thinking that the body asks for: `enabled`, and perhaps `effort` and `budget`. None if it does not say."""
    switch, effort, budget = (
        _first(body, _SWITCHES, bool, str),
        _first(body, _EFFORTS, str),
        _first(body, _BUDGETS, int),
    )
    if switch is None and effort is None and budget is None:
        return None
    if switch in (False, "disabled") or (switch is None and (effort == "none" or budget == 0)):
        return {"enabled": False}
    amounts = {"effort": effort != "none" and effort, "budget": budget and budget > 0 and budget}
    return {"enabled": True} | {name: value for name, value in amounts.items() if value}


def _first(body: Json, paths: tuple[tuple[str, ...], ...], *types: type) -> Any:
    for path in paths:
        value: Any = body
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        if type(value) in types and value != "":
            return value
    return None
