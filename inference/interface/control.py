"""What operators want of a running engine, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

OWN_VERSION = "default"  # the name of the weights that an engine starts with
SLEEP = "sleep"  # the key of the outcome of going to sleep, or of waking

Tick = Callable[[], None]  # Long work calls it often, to show that it has not hung.


class Version(NamedTuple):
    """One set of weights, as this machine has it."""

    key: str  # A name may be used again, so this tells versions apart.
    name: str
    folder: Path | None  # of safetensors files that never change. None stands for the engine's own files


@dataclass(frozen=True)
class DesiredState:
    """It is complete, so an engine that has missed some changes needs only the latest."""

    serial: int
    scratch: Path  # a folder for the weights of an engine that sleeps
    is_halted: bool = False
    sleep_level: int = 0  # 0 is awake
    cache_resets: int = 0  # The caches are cleared whenever this changes.
    weights: Version | None = None  # None keeps those that are loaded
    candidate: Version | None = None  # to be checked, and not loaded yet
    adapters: Mapping[str, Path] = field(default_factory=dict)  # the folder of each LoRA adapter, by its key


class Reached(NamedTuple):
    """How far an engine has come."""

    serial: int | None  # of the last desired state that it has reached, but for its candidate and its adapters
    version: str | None  # the name of the weights that make its tokens from now on. None until there is an update
    outcomes: dict[str, str]  # for each version and adapter that it has tried: why it failed, or else an empty text
    is_asleep: bool


class ReplaceableWeights(Protocol):
    """The weights of an engine that generates here. Only `check` may be called while a step is under way."""

    def check(self, folder: Path | None) -> Any:
        """Reads the safetensors in the folder, or the engine's own files, and changes nothing.

        Returns what `load` takes, or raises if they could not be loaded.
        """

    def load(self, checked: Any, tick: Tick) -> None:
        """Overwrites the weights. If it raises, they are neither the old nor the new."""

    def sleep(self, level: int, scratch: Path, tick: Tick) -> None:
        """Frees the memory of the weights and of the KV cache, which must be empty. If it raises, it has freed none."""

    def wake(self, tick: Tick) -> None:
        """If it raises, they are still asleep."""
