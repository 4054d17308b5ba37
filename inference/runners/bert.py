"""The fused path for BERT and its close relatives on a CPU: one compiled call for each step, with no padding."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.interface.card import RERANK
from inference.kernels.cpu import encoder, linear
from inference.kernels.cpu.kernels import CpuKernels, Packed, Workspace, look_up_op
from inference.kernels.cpu.matmul import COLUMNS
from inference.kernels.cpu.memory import STORAGE, zeros
from inference.kernels.cpu.program import Op, Program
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
    """`source` is a model that has been filled with the kernels' unquantized products, which this one shares."""

    def __init__(
        self, source: Any, kernels: CpuKernels, recipe: Recipe, takes_types: bool, step_tokens: int, longest: int
    ) -> None:
        self.description, self._config, self._pool = kernels.description, source.config, shared_pool()
        self._recipe, self._takes_types, self._longest = recipe, takes_types, longest
        self._only_first = recipe.task == RERANK or (recipe.modes == ["cls"] and recipe.pools_prompt)
        if recipe.task == RERANK:
            pooler = source.base_model.pooler
            self._head = torch.nn.Sequential(*[pooler] * (pooler is not None), source.classifier)
        tokens, hidden, heads = max(step_tokens, longest), source.config.hidden_size, source.config.num_attention_heads
        self._words, self._added = zeros((tokens, 1), np.float32), zeros((tokens, 2), np.int64)
        self._states, attended = zeros((tokens, hidden), np.float32), _inputs(tokens, hidden, kernels)
        self._attention = encoder.allocate_attention(self._pool.threads, heads, hidden, longest, attended)
        self._program = Program(list(self._ops(source.base_model, kernels)))

    def run(self, texts: Sequence[Text]) -> Tensor:
        lengths = [len(text.tokens) for text in texts]
        if max(lengths) > self._longest or (tokens := sum(lengths)) > len(self._states) or not min(lengths):
            raise ValueError("the step has too many tokens, or an empty text")  # kernels check no index
        rows = np.concatenate([self._rows(text) for text in texts])
        self._words[:tokens], self._added[:tokens] = rows[:, :1], rows[:, 1:]
        self._attention.starts[1 : len(texts) + 1] = list(accumulate(lengths))
        self._program.run(self._pool, tokens, len(texts))
        states = torch.from_numpy(self._states[: len(texts) if self._only_first else tokens])
        if self._recipe.task == RERANK:
            return self._head(states[:, None])
        if self._only_first:
            return states.clone()
        parts = zip(states.split(lengths), texts, strict=True)
        return torch.stack([self._recipe.pool(own, text.unpooled) for own, text in parts])

    def _ops(self, base: Any, kernels: CpuKernels) -> Iterator[Op]:
        states, attention, tables, layers = self._states, self._attention, base.embeddings, base.encoder.layer
        (tokens, hidden), work = states.shape, Workspace(self._pool.threads, len(states), zeros)
        normed = _inputs(tokens, hidden, kernels)
        activated = _inputs(tokens, _packed(layers[0].intermediate.dense).padded_outputs, kernels)
        table = torch.cat((tables.position_embeddings.weight, tables.token_type_embeddings.weight)).numpy()

        def normalize(norm: Any, added: np.ndarray = self._added[:, :0]) -> Op:
            weights = norm.weight.numpy(), norm.bias.numpy(), float(norm.eps)
            return Op(encoder.normalize, encoder.Norm(*weights, states, normed, table, added))

        yield look_up_op(tables.word_embeddings.table.product.packed, self._words, states)
        yield normalize(tables.LayerNorm, self._added)
        for layer in layers:
            yield work.multiply(_packed(layer.attention.self.query.merged.linear), attention.qkv, x=normed)
            yield Op(encoder.attend, attention, is_sampled=True)
            if gathers := self._only_first and layer is layers[-1]:
                yield Op(encoder.gather, encoder.Gather(attention.starts, states, attention.attended), is_sampled=True)
            rest = (
                work.multiply(_packed(layer.attention.output.dense), states, finish=linear.ADD, x=attention.attended),
                normalize(layer.attention.output.LayerNorm),
                work.multiply(_packed(layer.intermediate.dense), activated, finish=linear.GELU, x=normed),
                work.multiply(_packed(layer.output.dense), states, finish=linear.ADD, x=activated),
                normalize(layer.output.LayerNorm),
            )
            yield from (op._replace(is_sampled=gathers) for op in rest)

    def _rows(self, text: Text) -> np.ndarray:
        """For each token, its word, and the rows of the table of positions and types that are added to that."""
        config, tokens, positions = self._config, np.array(text.tokens), np.arange(len(text.tokens))
        if tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise ValueError("a token is outside the vocabulary")
        types = (positions >= text.first_segment) & self._takes_types
        if config.model_type != "bert":  # RoBERTa counts from its padding token's id, and skips that token
            counts = tokens != config.pad_token_id
            positions = counts.cumsum() * counts + config.pad_token_id
        return np.stack((tokens, positions, config.max_position_embeddings + types), axis=1)


def _inputs(tokens: int, width: int, kernels: CpuKernels) -> np.ndarray:
    # The padding keeps rows from lying a power of two apart, where they would evict each other from the L1 cache.
    return zeros((tokens, width + 2 * LANES), kernels.input_dtype)


def _packed(layer: Any) -> Packed:
    return layer.runs[0].product.packed
