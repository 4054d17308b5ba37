"""Replaces the weights of a model that is serving, and gives its memory away while it sleeps."""

import io
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from inference.interface.control import Tick
from inference.layers.tower import build_tower_skeleton
from inference.local.images import ImageEncoder
from inference.runners import refilling
from inference.runners.offloading import Offloaded
from inference.runners.runner import ModelRunner, Sizes
from inference.scheduler.blocks import BLOCK_SIZE
from inference.weights.source import Tensors, WeightSource

ASLEEP = Sizes(BLOCK_SIZE, 1, BLOCK_SIZE, BLOCK_SIZE, BLOCK_SIZE)  # about the least that a runner can have


class Checked(NamedTuple):
    text: Tensors
    tower: Tensors | None  # None if the model has no vision tower, or if the new files leave it as it is


class LocalWeights:
    """The ReplaceableWeights of an Engine."""

    def __init__(
        self,
        runner: ModelRunner,
        sizes: Sizes,
        images: ImageEncoder | None,
        source: WeightSource,
        build_skeleton: Callable[[], Any],
    ) -> None:
        self._runner, self._sizes, self._images = runner, sizes, images
        self._source, self._build_skeleton, self._kernels = source, build_skeleton, runner.model.kernels
        self._offloaded: Offloaded | None = None

    def check(self, folder: Path | None) -> Checked:
        source = self._source.with_weights_in(folder)
        text, tower = refilling.check(self._runner.model.filled, self._kernels, source.tensors(self._skeleton)), None
        if self._images and source.has_tower:
            tower = refilling.check(
                self._images.tower.filled, self._kernels, source.tower_tensors(self._tower_skeleton)
            )
        return Checked(text, tower)

    def load(self, checked: Checked, tick: Tick) -> None:
        refilling.refill(self._runner.model.filled, self._kernels, checked.text, tick)
        self._runner.refresh()
        if self._images and checked.tower:
            refilling.refill(self._images.tower.filled, self._kernels, checked.tower, tick)
            self._images.forget()

    def sleep(self, level: int, scratch: Path, tick: Tick) -> None:
        """At level 1, a GPU's weights go to the host's memory. Otherwise they go to a file that has no name."""
        store: IO[bytes] = io.BytesIO()
        if level > 1 or self._runner.device.type == "cpu":
            scratch.mkdir(parents=True, exist_ok=True)
            store = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        parts = [self._runner.model.filled, *([self._images.tower.filled] if self._images else [])]
        self._runner.allocate(ASLEEP)
        try:
            self._offloaded = Offloaded(
                [each for part in parts for each in refilling.packed_tensors(part)], store, tick
            )
        except BaseException:
            store.close()
            self._runner.allocate(self._sizes)
            raise
        torch.cuda.empty_cache()

    def wake(self, tick: Tick) -> None:
        assert self._offloaded
        try:
            self._offloaded.restore(tick)
            self._runner.allocate(self._sizes)
        except BaseException:
            self._offloaded.free()
            torch.cuda.empty_cache()
            raise
        self._offloaded.close()
        self._offloaded = None

    @cached_property
    def _skeleton(self) -> Any:
        """Stored tensors are matched against a model that has none of our layers in it yet."""
        return self._build_skeleton()

    @cached_property
    def _tower_skeleton(self) -> Any:
        assert self._images
        return build_tower_skeleton(self._images.vision.config, self._kernels.activations)
