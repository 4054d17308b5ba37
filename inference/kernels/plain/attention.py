"""The paged KV cache, and causal attention over it in plain torch, for any device."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.kernels.interface import NO_WINDOW, AttentionSpec, CacheSpec
from inference.kernels.transfers import Batch
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.media import AHEAD

GATHER_TOKENS = 32768  # the most cached tokens, padding included, that one group of decodes copies


@dataclass(frozen=True)
class LayerCache:
    """One layer's paged keys and values: [heads, slots, size], where slot = block * BLOCK_SIZE + offset.

    The memory starts uninitialised, so a slot must never be read before it is written, not even under a mask.
    """

    keys: Tensor
    values: Tensor

    @classmethod
    def allocate(cls, shape: CacheSpec, slots: int, dtype: torch.dtype, device: torch.device) -> "LayerCache":
        return cls(
            torch.empty(shape.heads, slots, shape.key_size, dtype=dtype, device=device),
            torch.empty(shape.heads, slots, shape.value_size, dtype=dtype, device=device),
        )

    def store(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """keys, values: [tokens, heads, size]."""
        self.keys.index_copy_(1, slots, keys.transpose(0, 1).to(self.keys.dtype))
        self.values.index_copy_(1, slots, values.transpose(0, 1).to(self.values.dtype))


def allocate_caches(
    specs: list[AttentionSpec], slots: int, window_slots: int, dtype: torch.dtype, device: torch.device
) -> list[LayerCache]:
    """One for each layer. A layer that shares another's keys and values gets that layer's."""
    caches: list[LayerCache] = []
    for spec in specs:
        if spec.shares is None:
            caches.append(LayerCache.allocate(spec.cache, window_slots if spec.cache.window else slots, dtype, device))
        else:
            caches.append(caches[spec.shares])
    return caches


def attend(queries: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec) -> Tensor:
    """queries: [tokens, heads, size]. Each span must be one query tile, with its keys and values already cached."""
    out = queries.new_empty(*queries.shape[:2], cache.values.shape[2])
    _attend_decodes(queries, cache, batch, spec, out)
    _attend_prefills(queries, cache, batch, spec, out)
    return out


def _attend_decodes(queries: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, out: Tensor) -> None:
    key = ("decodes", spec.cache.window)
    if key not in batch.memo:
        batch.memo[key] = _group_decodes(batch, spec.cache.window, queries.dtype)
    for rows, slots, mask in batch.memo[key]:
        keys, values = (
            stored.index_select(1, slots.flatten()).unflatten(1, slots.shape).transpose(0, 1)
            for stored in (cache.keys, cache.values)
        )
        # Treat the query heads that share a key head as its query tokens: [decodes, key heads, group, size].
        grouped = queries[rows].unflatten(1, (keys.shape[1], -1))
        out[rows] = _attention(grouped, keys, values, mask, spec, (keys.shape[1], -1, 1)).flatten(1, 2)


def _attend_prefills(queries: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, out: Tensor) -> None:
    window, looks_ahead = spec.cache.window or NO_WINDOW, spec.looks_ahead and len(batch.image_marks) > 0
    for first_row, length, table in batch.host.query_tiles[batch.decodes :].tolist():
        rows, key = slice(first_row, first_row + length), ("prefill", first_row, window, looks_ahead)
        if key not in batch.memo:
            position = int(batch.host.positions[first_row])
            seen = torch.arange(max(0, position + 1 - window), position + length, device=queries.device)
            # SDPA's own `is_causal` aligns top-left, which is wrong for a chunk that follows cached tokens.
            distance = seen[-length:, None] - seen
            least = -batch.image_marks[rows, AHEAD, None] if looks_ahead else 0
            visible = (distance >= least) & (distance < window)
            batch.memo[key] = _slots(batch, spec.cache.window, table, seen), _additive(visible, queries.dtype)
        slots, mask = batch.memo[key]
        keys, values = cache.keys.index_select(1, slots), cache.values.index_select(1, slots)
        result = _attention(queries[rows].transpose(0, 1)[None], keys[None], values[None], mask, spec, (-1, 1, 1))
        out[rows] = result[0].transpose(0, 1)


def _group_decodes(batch: Batch, window: int | None, dtype: torch.dtype) -> list[tuple[slice, Tensor, Tensor]]:
    """Returns each group's rows, their cache slots [rows, tokens], and the mask that hides the padding."""
    spans = (batch.host.positions[: batch.decodes] + 1).clip(max=window or NO_WINDOW).tolist()
    size = max(1, GATHER_TOKENS // max(spans, default=1))
    groups = []
    for start in range(0, len(spans), size):
        rows = slice(start, min(start + size, len(spans)))
        newest = batch.positions[rows, None]
        positions = newest - torch.arange(max(spans[rows]), device=newest.device)
        visible = positions >= 0
        # Padding repeats a written slot.
        slots = _slots(batch, window, batch.query_tiles[rows, 2:], positions.clamp(min=0))
        groups.append((rows, slots, _additive(visible, dtype)[:, None, None]))
    return groups


def _slots(batch: Batch, window: int | None, table: Tensor | int, positions: Tensor) -> Tensor:
    blocks = batch.window_blocks if window else batch.blocks
    return blocks[table + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: AttentionSpec, sinks_shape: tuple[int, ...]
) -> Tensor:
    """Queries, keys and values are [batch, heads, tokens, size]. `sinks_shape` lines the sinks up with the queries."""
    group, is_usual = queries.shape[1] // keys.shape[1], not spec.softcap and spec.sinks is None
    if group > 1 and not (is_usual and queries.is_cpu):  # CUDA's masked kernel wants equal head counts
        keys, values, group = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1), 1
    if is_usual:
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale, enable_gqa=group > 1)
    scores = queries.float() @ keys.mT.float() * spec.scale
    scores = (torch.tanh(scores / spec.softcap) * spec.softcap if spec.softcap else scores) + mask
    total = scores.logsumexp(dim=-1, keepdim=True)
    total = total if spec.sinks is None else total.logaddexp(spec.sinks.view(sinks_shape))
    return (scores - total).exp().to(values.dtype) @ values
