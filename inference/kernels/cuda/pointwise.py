"""The small operations between the linear layers, each fused into one kernel. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels.attention import LayerCache
from inference.kernels.cuda.inputs import Inputs

GATE_COLUMNS = 1024  # for one program
ROTATED_HEADS = 16  # likewise


def add_and_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` to the float32 `residual` in place, and returns the sum's RMS norm."""
    (tokens, width), out = update.shape, torch.empty_like(update)
    padded = triton.next_power_of_2(width)
    _add_and_norm[(tokens,)](residual, update, weight, out, eps, width, padded, num_warps=4 if padded < 2048 else 8)
    return out


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    value = tl.load(residual + at, inside, 0.0) + tl.load(update + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, value, inside)
    scale = tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    tl.store(out + at, value * scale * tl.load(weight + column, inside, 0.0), inside)


def gate(gate_up: Tensor) -> Tensor:
    """Returns silu(gate) * up, where `gate_up` holds the two side by side."""
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _gate[tokens, triton.cdiv(width, GATE_COLUMNS)](gate_up, out, width, GATE_COLUMNS)
    return out


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source, inside = gate_up + token * 2 * WIDTH + column, column < WIDTH
    value, up = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, value * tl.sigmoid(value) * up, inside)


def rotate_and_store(
    qkv: Tensor, head_norms: Tensor | None, eps: float, angles: Tensor | None, cache: LayerCache, inputs: Inputs
) -> Tensor:
    """Applies the per-head norms and RoPE, and caches the keys and values. Returns queries: [tokens, heads, size]."""
    key_heads, capacity, size = cache.keys.shape
    heads = qkv.shape[1] // size - 2 * key_heads
    queries = qkv.new_empty(len(qkv), heads, size)
    tensors = qkv, head_norms, angles, inputs.positions, inputs.slots, queries, cache.keys, cache.values
    shape = heads, key_heads, size // 2, triton.next_power_of_2(size // 2), ROTATED_HEADS
    _rotate_and_store[len(qkv), triton.cdiv(heads + 2 * key_heads, ROTATED_HEADS)](*tensors, capacity, eps, *shape)
    return queries


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    head_norms: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]  # the queries', the keys', then the values'
    inside, is_rotated = (at < HALF) & (head < HEADS + 2 * KEY_HEADS), head < HEADS + KEY_HEADS
    source = qkv + (token * (HEADS + 2 * KEY_HEADS) + head) * 2 * HALF + at
    low, high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    cached = (((head - HEADS) % KEY_HEADS).to(tl.int64) * capacity + tl.load(slots + token)) * 2 * HALF + at
    _store_halves(values + cached, low, high, inside & ~is_rotated, HALF)
    low, high, inside = low.to(tl.float32), high.to(tl.float32), inside & is_rotated
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1, keep_dims=True) / (2 * HALF) + eps)
        weight = head_norms + head * 2 * HALF + at
        low, high = low * scale * tl.load(weight, inside, 0.0), high * scale * tl.load(weight + HALF, inside, 0.0)
    if angles is not None:
        rope = angles + tl.load(positions + token) * 2 * HALF + at
        cosine, sine = tl.load(rope, at < HALF, 0.0), tl.load(rope + HALF, at < HALF, 0.0)
        low, high = low * cosine - high * sine, high * cosine + low * sine
    _store_halves(queries + (token * HEADS + head) * 2 * HALF + at, low, high, inside & (head < HEADS), HALF)
    _store_halves(keys + cached, low, high, inside & (head >= HEADS), HALF)


@triton.jit
def _store_halves(target: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(target, low, mask)
    tl.store(target + HALF, high, mask)
