"""Reads the file of `reins serve --config`, and refuses any mistake in it before a process starts."""

import difflib
import json
import time
import tomllib
from argparse import ArgumentTypeError
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from requests_app.core import limits
from requests_app.core.supervision import Assignment
from requests_app.management import base
from requests_app.management.engine_flags import FLAGS, engine_arguments, engine_options

_FLAG_KEYS = ("loras" if name == "lora" else name for name in FLAGS)
KEYS = (*_FLAG_KEYS, "aliases", "fallbacks", "on_demand", "idle_unload", "upstream_order")
PER_UPSTREAM = ("upstream", "upstream_model", "upstream_key_env", "extra_body")  # each of these may be a list
QUIET_SECONDS, MOST_READS = 0.2, 25  # a file counts as written once it has stayed the same for so long


class ConfigError(Exception):
    """The message is one line, written for the operator."""


@dataclass(frozen=True)
class EngineConfig:
    flags: dict[str, Any]
    options: EngineOptions
    assignment: Assignment

    @property
    def arguments(self) -> list[str]:
        return engine_arguments(self.flags)

    @property
    def variables(self) -> dict[str, str]:
        """An upstream gets only the key that its own entry names, so that no provider is sent another's."""
        return {} if self.flags["upstream_key_env"] == "REINS_UPSTREAM_KEY" else {"REINS_UPSTREAM_KEY": ""}

    @property
    def share(self) -> float:
        """Of its GPU's memory, as the file names it or leaves it."""
        return self.flags["gpu_memory_share"] or 0

    def runs_like(self, other: "EngineConfig") -> bool:
        """Whether one process can serve for both. `options` has a template's text and a key, and no computed share."""
        own, others = (replace(each.options, loras=tuple(sorted(each.options.loras))) for each in (self, other))
        return own == others

    @property
    def gpu(self) -> str | None:
        """The GPU that it uses, if the machine has one."""
        device = self.options.device
        return None if self.options.upstream or device == "cpu" else device if ":" in device else "cuda:0"


def read(path: Path) -> list[EngineConfig]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    entries = document.pop("models", None)
    if document:
        raise ConfigError(f"{path} has the unknown key {next(iter(document))!r}. Each model starts with [[models]].")
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise ConfigError(f"{path} lists no models. Each model starts with [[models]].")
    engines: list[EngineConfig] = []
    owners: dict[str, int] = {}
    for number, entry in enumerate(entries, 1):
        try:
            own = [read_engine(each, path.parent) for each in _one_for_each_upstream(entry)]
            for name in own[0].options.name, *own[0].assignment.aliases, *dict(own[0].options.loras):
                if name in owners:
                    raise ConfigError(f"the name {name!r} is already taken, by model {owners[name]}.")
                if not limits.is_name(name):
                    raise ConfigError(f"the name {name!r} must have 1 to {limits.NAME_LENGTH} printable characters.")
                owners[name] = number
        except (ConfigError, ModelError) as error:
            raise ConfigError(f"{path}, model {number}: {error}") from None
        engines += own
    return _with_shares(_with_full_names(engines, owners, path), path)


def read_when_written(path: Path) -> list[EngineConfig]:
    """The first part of a file that is being written may be valid, and a reload would remove the models after it."""
    for _ in range(MOST_READS):
        stamp = _stamp(path)
        time.sleep(QUIET_SECONDS)
        try:
            engines = read(path)
        except ConfigError:
            if _stamp(path) == stamp:
                raise
        else:
            if _stamp(path) == stamp:
                return engines
    raise ConfigError(f"{path} is still being written.")


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _with_full_names(engines: list[EngineConfig], numbers: dict[str, int], path: Path) -> list[EngineConfig]:
    """A fallback may be named by an alias. `numbers` has each name's place in the file."""
    names = {numbers[each.options.name]: each.options.name for each in engines}
    resolved = []
    for each in engines:
        own = numbers[each.options.name]
        for name in each.assignment.fallbacks:
            if numbers.get(name, own) == own:
                others = ", ".join(other for number, other in names.items() if number != own) or "none"
                message = f"`fallbacks` has {name!r}, which is no other model of this file. The others are: {others}."
                raise ConfigError(f"{path}, model {own}: {message}")
        fallbacks = list(dict.fromkeys(names[numbers[name]] for name in each.assignment.fallbacks))
        resolved.append(replace(each, assignment=replace(each.assignment, fallbacks=fallbacks)))
    return resolved


def _one_for_each_upstream(entry: dict[str, Any]) -> list[dict[str, Any]]:
    if (order := entry.get("upstream_order", "spread")) not in ("spread", "first"):
        raise ConfigError(f"`upstream_order` must be spread or first, not {order!r}.")
    if "upstream_order" in entry and "upstream" not in entry:
        raise ConfigError("`upstream_order` needs `upstream`.")
    if not isinstance(urls := entry.get("upstream"), list):
        return [entry]
    lists = {name: entry[name] for name in PER_UPSTREAM if isinstance(entry.get(name), list)}
    for name, values in lists.items():
        if len(values) != len(urls) or not values:
            raise ConfigError(f"`{name}` must have a value for each upstream.")
    entries = [entry | dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    return [each | {"upstream_rank": rank} if order == "first" and rank else each for rank, each in enumerate(entries)]


def read_engine(entry: dict[str, Any], folder: Path) -> EngineConfig:
    for name in entry:
        if name not in KEYS:
            close = difflib.get_close_matches(name, KEYS, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(KEYS)}."
            raise ConfigError(f"there is no key {name!r}. {hint}")
    if "model" not in entry:
        raise ConfigError("`model` is missing.")
    flags: dict[str, Any] = {
        name: _read_flag(name, entry[name]) if name in entry else FLAGS[name].get("default") for name in FLAGS
    }
    for name in ("model", "chat_template") if flags["upstream_api"] != "chat" else ():
        if flags[name] and (beside := folder / flags[name]).exists():
            flags[name] = str(beside.absolute())
    flags["lora"] = _read_loras(entry.get("loras", {}), folder) or None
    assignment = _read_assignment(entry)
    if flags["upstream"] and (assignment.on_demand or assignment.idle_seconds):
        raise ConfigError("`on_demand` and `idle_unload` have no meaning with `upstream`, as nothing is loaded.")
    return EngineConfig(flags, engine_options(flags), assignment)


def _read_flag(name: str, value: Any) -> Any:
    if name == "extra_body":
        value = json.dumps(value, default=str)
    if type(value) not in (str, int, float):
        raise ConfigError(f"`{name}` must be one text or number.")
    try:
        value = FLAGS[name].get("type", str)(str(value))
    except ArgumentTypeError as error:
        raise ConfigError(f"`{name}` {error}.") from None
    if value not in (choices := FLAGS[name].get("choices", [value])):
        raise ConfigError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")
    return value


def _read_loras(loras: Any, folder: Path) -> list[str]:
    if not isinstance(loras, dict) or not all(
        isinstance(path, str) and "=" not in name for name, path in loras.items()
    ):
        raise ConfigError('`loras` must give a path for each name, as in {support = "/adapters/support"}.')
    paths = {
        name: (folder / path).absolute() if path and (folder / path).exists() else path for name, path in loras.items()
    }
    return [_read_flag("lora", f"{name}={path}") for name, path in paths.items()]


def _read_assignment(entry: dict[str, Any]) -> Assignment:
    aliases, on_demand, idle_seconds = entry.get("aliases", []), entry.get("on_demand", False), None
    if not isinstance(aliases, list) or not all(isinstance(alias, str) for alias in aliases):
        raise ConfigError('`aliases` must be a list of names, such as ["default"].')
    if not isinstance(fallbacks := entry.get("fallbacks", []), list) or not all(type(x) is str for x in fallbacks):
        raise ConfigError('`fallbacks` must be a list of the names of other models, such as ["small"].')
    if not isinstance(on_demand, bool):
        raise ConfigError("`on_demand` must be true or false, without quotes.")
    if "idle_unload" in entry:
        try:
            idle_seconds = base.duration(str(entry["idle_unload"]), needs_unit=True).total_seconds()
        except ArgumentTypeError as error:
            raise ConfigError(f"`idle_unload` {error}.") from None
        if idle_seconds < 1:
            raise ConfigError("`idle_unload` must be at least 1s. To keep the model loaded, leave it out.")
    return Assignment(aliases, on_demand, idle_seconds, fallbacks)


def _with_shares(engines: list[EngineConfig], path: Path) -> list[EngineConfig]:
    """The models on one GPU that name no share of its memory divide the rest equally."""
    left: dict[str, float] = {}
    unnamed = Counter(each.gpu for each in engines if not each.options.gpu_memory_share)
    for each in engines:
        if each.gpu:
            left[each.gpu] = left.get(each.gpu, 1) - (each.options.gpu_memory_share or 0)
    for gpu, share in left.items():
        if share < (1e-6 if unnamed[gpu] else -1e-6):
            raise ConfigError(f"{path}: the values of `gpu_memory_share` on {gpu} leave too little for all its models.")
    shared = []
    for each in engines:
        flags = each.flags
        if each.gpu and not each.options.gpu_memory_share:
            flags = flags | {"gpu_memory_share": left[each.gpu] / unnamed[each.gpu]}
        shared.append(replace(each, flags=flags))
    return shared
