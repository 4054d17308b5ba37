"""Gives a text model the tokens of images: their embeddings, and with multimodal RoPE their rows and columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from inference.interface.images import GRID
from inference.kernels.transfers import upload
from inference.models.vision import Vision
from inference.scheduler.media import COLUMN, IS_IMAGE, ROW
from inference.scheduler.metadata import BatchMetadata, add_images
from inference.scheduler.plan import Plan


class ImageInputs:
    """It hooks into the model's body. Its operators have fixed shapes, so a trace and a CUDA graph can hold them."""

    def __init__(self, body: Any, vision: Vision) -> None:
        self._stand_in, self.width = vision.stand_in, body.get_input_embeddings().embedding_dim
        self._given: tuple[Tensor, Tensor] | None = None
        body.get_input_embeddings().register_forward_hook(self._replace_embeddings)
        if vision.card.layout == GRID:
            body.rotary_emb.register_forward_pre_hook(self._add_places)

    def add_to(self, step: BatchMetadata, plan: Plan, embeddings: Tensor) -> BatchMetadata:
        """Returns the step with the marks of its images, and writes their rows of `embeddings`, on the device."""
        step, new = add_images(step, plan, self._stand_in)
        if new is not None:
            rows = upload(step.image_marks[:, IS_IMAGE].nonzero()[0], embeddings.device)
            embeddings[:, : self.width].index_copy_(0, rows, upload(new, embeddings.device).to(embeddings.dtype))
        return step

    @contextmanager
    def given(self, marks: Tensor, embeddings: Tensor) -> Iterator[None]:
        """Both have a row for each of the step's tokens. `embeddings` counts only in the rows of images."""
        self._given = marks, embeddings
        try:
            yield
        finally:
            self._given = None

    def _replace_embeddings(self, module: nn.Module, arguments: Any, own: Tensor) -> Tensor | None:
        if self._given is None:
            return None
        marks, embeddings = self._given
        return torch.where(marks[:, IS_IMAGE, None].bool(), embeddings, own)

    def _add_places(self, module: nn.Module, arguments: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor] | None:
        """The positions are [3, 1, tokens], for time, rows and columns. So far they are the same for all three."""
        if self._given is None:
            return None
        (states, positions), marks = arguments, self._given[0]
        return states, torch.stack((positions[0], positions[1] + marks[:, ROW], positions[2] + marks[:, COLUMN]))
