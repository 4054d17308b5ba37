"""The names of models, and the state of each, which is that of its engine that is nearest to serving."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from django.db.models import BooleanField, ExpressionWrapper

from requests_app.core.errors import invalid, quoted
from requests_app.models import Adapter, ModelRevision, Process
from requests_app.models.processes import LIVING

STATES = ("ready", "unloaded", "loading", "paused", "sleeping", "unavailable", "stopping", "failed", "stopped")


class ModelState(NamedTuple):
    state: str
    aliases: list[str] | None  # None unless the model comes from a config file, or has `--alias` or `--fallback`
    error: str | None


def model_states() -> dict[str, ModelState]:
    """By name. A model is left out a minute after its last engine has gone."""
    recent = Process.objects.engines().shared().expected()
    engines = recent.with_pause().defer("card", "token_gaps")
    found: dict[str, tuple[tuple[bool, int], ModelState]] = {}
    for engine in engines.annotate(is_living=ExpressionWrapper(LIVING, BooleanField())).order_by("-beat_at"):
        is_living = engine.is_living
        state = "unavailable" if engine.unable_since else engine.shown_state
        state = state if is_living or state == Process.State.FAILED else "stopped"
        rank = not is_living, STATES.index(state) if state in STATES else len(STATES)
        if engine.model not in found or rank < found[engine.model][0]:
            found[engine.model] = rank, ModelState(state, engine.aliases, engine.error)
    return {name: found[name][1] for name in sorted(found)}


def known_names() -> set[str]:
    """Of every model and adapter that has been served here."""
    adapters = Adapter.objects.ever_served().values_list("name", flat=True)
    return set(ModelRevision.objects.values_list("name", flat=True).union(adapters))


def short_model(name: str) -> str:
    """The name that the console shows."""
    return name.rstrip("/").rpartition("/")[2] or name


class ModelNames:
    """Tells which model an operator means by a name: its own, an alias, or its short name."""

    def __init__(self) -> None:
        states = model_states()
        self._known = {*states, *known_names()}
        living = {name: each for name, each in states.items() if each.state != "stopped"}
        self._aliases = {alias: name for name in living for alias in living[name].aliases or () if alias not in living}

    def unaliased(self, name: str) -> str:
        return self._aliases.get(name, name)

    def meanings(self, name: str) -> list[str]:
        if name in self._aliases or name in self._known:
            return [self.unaliased(name)]
        return sorted(each for each in self._known if short_model(each) == name)

    def full(self, name: str, param: str = "model") -> str:
        """A name that stands for no model is returned as it is."""
        if len(found := self.meanings(name)) > 1:
            raise invalid(param, f"has {quoted(name)}, which is short for several models. Give the whole name")
        return found[0] if found else name

    def known(self, name: str, param: str = "model") -> str:
        if not self.meanings(name):
            raise invalid(param, f"has {quoted(name)}, which is no model that has been served here. See /v1/models")
        return self.full(name, param)

    def for_list(self, names: Iterable[str], listed: Collection[str] | None) -> list[str]:
        """Checks what is new in a list of `models`. An alias stays one, so that the list follows it when it moves."""
        kept = {*self._aliases, *(listed or ())}
        return [name if name in kept else self.known(name, "models") for name in names]


def with_known_models(values: Mapping[str, Any], listed: Collection[str] | None = None) -> dict[str, Any]:
    """The limits of a key or a team, with their `models` checked. `listed` is what that list has had so far."""
    names = values.get("models")
    return {**values, "models": ModelNames().for_list(names, listed)} if names else dict(values)
