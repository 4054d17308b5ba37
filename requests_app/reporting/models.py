"""The state of each model, which is that of its engine that is nearest to serving."""

from typing import NamedTuple

from django.db.models import BooleanField, ExpressionWrapper
from django.db.models.functions import Now

from requests_app.models import Process
from requests_app.models.processes import LIVING, RESTART_TIME

STATES = ("ready", "unloaded", "loading", "paused", "unavailable", "stopping", "failed", "stopped")


class ModelState(NamedTuple):
    state: str
    aliases: list[str] | None  # None unless the model comes from a config file
    error: str | None


def model_states() -> dict[str, ModelState]:
    """By name. A model is left out a minute after its last engine has gone."""
    engines = (
        Process.objects.engines().filter(beat_at__gt=Now() - RESTART_TIME).with_pause().defer("card", "token_gaps")
    )
    found: dict[str, tuple[tuple[bool, int], ModelState]] = {}
    for engine in engines.annotate(is_living=ExpressionWrapper(LIVING, BooleanField())).order_by("-beat_at"):
        is_living = engine.is_living
        state = "unavailable" if engine.unable_since else engine.shown_state
        state = state if is_living or state == Process.State.FAILED else "stopped"
        rank = not is_living, STATES.index(state) if state in STATES else len(STATES)
        if engine.model not in found or rank < found[engine.model][0]:
            found[engine.model] = rank, ModelState(state, engine.aliases, engine.error)
    return {name: found[name][1] for name in sorted(found)}


def unaliased(model: str) -> str:
    """A record has its model's own name, whichever alias it was called by."""
    states = {name: each for name, each in model_states().items() if each.state != "stopped"}
    return next((name for name, each in states.items() if model in (each.aliases or ()) and model not in states), model)
