"""The fused path for BERT and its close relatives on a CPU: one compiled call for each step, with no padding."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.interface.card import RERANK
from inference.kernels.cpu import encoder, linear, target
from inference.kernels.cpu.matmul import COLUMNS
from inference.kernels.cpu.memory import STORAGE
from inference.kernels.cpu.simd import LANES
from inference.kernels.cpu.thread_pool import shared_pool
from inference.models.sentence import Recipe
from inference.runners.encoders import Text

FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert")


def is_supported(config: Any, device: torch.device, dtype: torch.dtype, trusts_code: bool) -> bool:
    return (
        config.model_type in FAMILIES
        and not (trusts_code and getattr(config, "auto_map", None))
        and (device.type, config.hidden_act, config.is_decoder) == ("cpu", "gelu", False)
        and dtype in STORAGE
        and config.hidden_size % COLUMNS == config.hidden_size // config.num_attention_heads % LANES == 0
    )


class FusedEncoder:
    description = f"fused path, {target.NAME} kernels"

    def __init__(self, source: Any, recipe: Recipe, takes_types: bool, step_tokens: int, longest: int) -> None:
        self._recipe, self._takes_types, self._longest = recipe, takes_types, longest
        self._config, self._dtype, self._pool = source.config, source.dtype, shared_pool()
        self._weights = _pack(source.base_model)
        self._only_first = recipe.task == RERANK or (recipe.modes == ["cls"] and recipe.pools_prompt)
        if recipe.task == RERANK:
            pooler = source.base_model.pooler
            self._head = torch.nn.Sequential(*[pooler] * (pooler is not None), source.classifier)
        inputs = np.int16 if source.dtype == torch.bfloat16 and target.HAS_BFLOAT16 else np.float32
        self._work = encoder.allocate(self._weights, self._pool.threads, max(step_tokens, longest), longest, inputs)

    def run(self, texts: Sequence[Text]) -> Tensor:
        lengths = [len(text.tokens) for text in texts]
        if max(lengths) > self._longest or sum(lengths) > len(self._work.states) or not min(lengths):
            raise ValueError("the step has too many tokens, or an empty text")  # kernels check no index
        rows = np.concatenate([self._rows(text) for text in texts])
        batch = encoder.Batch(rows, np.array([0, *accumulate(lengths)]), self._only_first)
        phases = encoder.count_phases(self._config.num_hidden_layers)
        self._pool.run(encoder.encode, phases, batch, self._weights, self._work)
        states = torch.from_numpy(self._work.states[: len(texts) if self._only_first else len(rows)])
        if self._recipe.task == RERANK:
            return self._head(states[:, None].to(self._dtype))
        if self._only_first:
            return states.clone()
        parts = zip(states.split(lengths), texts, strict=True)
        return torch.stack([self._recipe.pool(own, text.unpooled) for own, text in parts])

    def _rows(self, text: Text) -> np.ndarray:
        """For each token, the rows of the embeddings for its word, its position and its type."""
        config, tokens, positions = self._config, np.array(text.tokens), np.arange(len(text.tokens))
        if tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise ValueError("a token is outside the vocabulary")
        types = (positions >= text.first_segment) & self._takes_types
        if config.model_type != "bert":  # RoBERTa counts from its padding token's id, and skips that token
            counts = tokens != config.pad_token_id
            positions = counts.cumsum() * counts + config.pad_token_id
        first_type = config.vocab_size + config.max_position_embeddings
        return np.stack((tokens, config.vocab_size + positions, first_type + types), axis=1)


def _pack(base: Any) -> "encoder.Weights":
    config, tables, layers = base.config, base.embeddings, base.encoder.layer

    def stack(*paths: str) -> linear.Matrices:
        parts = [[layer.get_submodule(path) for path in paths] for layer in layers]
        outputs, inputs = parts[0][0].weight.shape
        matrices = linear.allocate(len(layers), len(paths) * outputs, inputs, STORAGE[base.dtype])
        for index, own in enumerate(parts):
            linear.pack(matrices, index, torch.cat([part.weight for part in own]), torch.cat([p.bias for p in own]))
        return matrices

    embeddings = tables.word_embeddings, tables.position_embeddings, tables.token_type_embeddings
    norms = [tables.LayerNorm, *(part.LayerNorm for layer in layers for part in (layer.attention.output, layer.output))]
    return encoder.Weights(
        heads=config.num_attention_heads,
        eps=float(config.layer_norm_eps),
        embeddings=torch.cat([each.weight for each in embeddings]).float().numpy(),
        norms=torch.stack([torch.stack((norm.weight, norm.bias)) for norm in norms]).float().numpy(),
        qkv=stack("attention.self.query", "attention.self.key", "attention.self.value"),
        output=stack("attention.output.dense"),
        up=stack("intermediate.dense"),
        down=stack("output.dense"),
    )
