"""Compares a config file with the engines that are running."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reins.supervisor import web_count
from reins.supervisor.children import AssignedEngine
from reins.supervisor.config import EngineConfig
from requests_app.core.supervision import Assignment


class ReloadPlan:
    """It goes by engines, so a model keeps those of its upstreams that are as they were."""

    def __init__(self, running: Sequence[AssignedEngine], wanted: Sequence[EngineConfig]) -> None:
        self.kept: dict[AssignedEngine, EngineConfig] = {}
        self.outgoing = list(running)
        self.incoming: list[EngineConfig] = []
        after: dict[str, Assignment] = {}
        for config in wanted:
            if engine := next((each for each in self.outgoing if each.config.runs_like(config)), None):
                self.outgoing.remove(engine)
                self.kept[engine] = config
            else:
                self.incoming.append(config)
            # A folder gives its model another name once it is deleted, but a running engine keeps the one it has.
            after[engine.model if engine else config.options.name] = config.assignment
        before = {each.model: each.config.assignment for each in running}
        touched = {each.model for each in self.outgoing} | {each.options.name for each in self.incoming}
        untouched = [name for name in after if name not in touched]
        self.added = [name for name in after if name not in before]
        self.removed = [name for name in before if name not in after]
        self.restarted = [name for name in after if name in before and name in touched]
        self.updated = [name for name in untouched if before[name] != after[name]]
        self.left_alone = [name for name in untouched if before[name] == after[name]]
        self._holders = {alias: name for name in after if name in before for alias in before[name].aliases}

    @property
    def changes(self) -> dict[str, list[str]]:
        changes = {"added": self.added, "changed": self.restarted + self.updated, "removed": self.removed}
        return {verb: names for verb, names in changes.items() if names}

    def on_trial(self, config: EngineConfig) -> EngineConfig:
        """An alias of another model that stays goes on working there, until the new engine has loaded."""
        name = config.options.name
        aliases = [alias for alias in config.assignment.aliases if self._holders.get(alias, name) == name]
        return replace(config, assignment=replace(config.assignment, aliases=aliases))

    def summary(self) -> Iterator[str]:
        groups = {
            "Added": self.added,
            "Changed, with a new engine": self.restarted,
            "Changed, with no restart": self.updated,
            "Removed": self.removed,
            "Left alone": self.left_alone,
        }
        return (f"{title}: {', '.join(names)}" for title, names in groups.items() if names)

    def warnings(self) -> Iterator[str]:
        """A restart would free the memory, but the model's streams would notice it."""
        for engine, config in self.kept.items():
            if engine.is_ready and config.share < engine.config.share and not web_count.computes_on_cpu(config.options):
                yield (
                    f"{engine.model} keeps its GPU memory until its next start, though its share falls from "
                    f"{engine.config.share:.2g} to {config.share:.2g}. Setting its `gpu_memory_share` restarts it."
                )
