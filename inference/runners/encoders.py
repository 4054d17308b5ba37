"""Runs a transformer over whole texts, to embed or rerank them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from inference.interface.card import RERANK
from inference.kernels.interface import Kernels
from inference.models.sentence import Recipe

MOST_PADDING = 1 / 8  # of a padded batch's longest text


class Text(NamedTuple):
    tokens: list[int]
    first_segment: int  # this many tokens have the type 0, and the rest 1
    unpooled: int = 0  # tokens at its start


class Encoder(Protocol):
    description: str

    def run(self, texts: Sequence[Text]) -> Tensor:
        """Returns a row for each text: its pooled states, or its logit."""


class PaddedEncoder:
    """Runs transformers' model, with its own attention, on texts of similar lengths together."""

    def __init__(self, source: Any, recipe: Recipe, takes_types: bool, kernels: Kernels) -> None:
        self.description, self._device = kernels.description, kernels.device
        self._source, self._recipe, self._takes_types = source, recipe, takes_types
        self._padding = getattr(source.config, "pad_token_id", None)

    def run(self, texts: Sequence[Text]) -> Tensor:
        rows: dict[int, Tensor] = {}
        for group in self._groups(texts):
            rows |= zip(group, self._run_padded([texts[index] for index in group]), strict=True)
        return torch.stack([rows[index] for index in range(len(texts))])

    def _groups(self, texts: Sequence[Text]) -> Iterator[list[int]]:
        """A decoder that scores texts finds their ends by the padding token, so without one it takes them singly."""
        group: list[int] = []
        for index in sorted(range(len(texts)), key=lambda index: -len(texts[index].tokens)):
            is_alone = self._padding is None and self._recipe.task == RERANK
            if group and (is_alone or len(texts[index].tokens) < (1 - MOST_PADDING) * len(texts[group[0]].tokens)):
                yield group
                group = []
            group.append(index)
        yield group

    def _run_padded(self, texts: list[Text]) -> Sequence[Tensor]:
        device, longest = self._device, len(texts[0].tokens)
        padded = [text.tokens + [self._padding or 0] * (longest - len(text.tokens)) for text in texts]
        lengths, firsts = torch.tensor([(len(text.tokens), text.first_segment) for text in texts], device=device).T
        places = torch.arange(longest, device=device)
        mask = places < lengths[:, None]
        inputs = {"input_ids": torch.tensor(padded, device=device), "attention_mask": mask.long()}
        if self._takes_types:
            inputs["token_type_ids"] = (mask & (places >= firsts[:, None])).long()
        output = self._source(**inputs)
        if self._recipe.task == RERANK:
            return output.logits.unbind()
        states = output.last_hidden_state
        return [self._recipe.pool(states[row, : len(text.tokens)], text.unpooled) for row, text in enumerate(texts)]
