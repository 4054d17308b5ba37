"""The CPU kernels' inner loops, compiled by Numba. Every row length is a multiple of LANES."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit, prange
from numpy import ndarray

from inference.blocks import BLOCK_SIZE
from inference.kernels.simd import LANES, exp, load, splat, store, total

compiled = njit(cache=True, nogil=True, error_model="numpy")
compiled_parallel = njit(cache=True, nogil=True, error_model="numpy", parallel=True)


@compiled
def add_and_norm(residual: ndarray, update: ndarray, weight: ndarray, eps: float, out: ndarray) -> None:
    tokens, width = residual.shape
    for token in range(tokens):
        row = token * width
        squares = splat(0)
        for at in range(row, row + width, LANES):
            value = load(residual, at) + load(update, at)
            store(residual, at, value)
            squares += value * value
        scale = splat(1 / np.sqrt(total(squares) / width + eps))
        for at in range(0, width, LANES):
            store(out, row + at, load(residual, row + at) * scale * load(weight, at))


@compiled
def gate(gate_up: ndarray, out: ndarray) -> None:
    tokens, width = out.shape
    for token in range(tokens):
        for at in range(0, width, LANES):
            value = load(gate_up, 2 * token * width + at)
            up = load(gate_up, (2 * token + 1) * width + at)
            store(out, token * width + at, value / (splat(1) + exp(splat(0) - value)) * up)


@compiled
def rotate_and_store(
    qkv: ndarray, cos: ndarray, sin: ndarray, keys: ndarray, values: ndarray, slots: ndarray, queries: ndarray
) -> None:
    tokens, heads, size = queries.shape
    key_heads, capacity, _ = keys.shape
    half = size // 2
    for token in range(tokens):
        for head in range(heads + key_heads):
            source = (token * qkv.shape[1] + head) * size
            if head < heads:
                target, start = queries, (token * heads + head) * size
            else:
                target, start = keys, ((head - heads) * capacity + slots[token]) * size
                for at in range(0, size, LANES):
                    store(values, start + at, load(qkv, source + key_heads * size + at))
            for at in range(0, half, LANES):
                low, high = load(qkv, source + at), load(qkv, source + half + at)
                cosine, sine = load(cos, token * half + at), load(sin, token * half + at)
                store(target, start + at, low * cosine - high * sine)
                store(target, start + half + at, high * cosine + low * sine)


@cache
def single_attention(size: int, group: int) -> Callable[..., None]:
    """Attention for sequences with one new token, compiled for a head size and for query heads per key head.

    A task is one key head of one sequence, so its keys and values come from memory once for the whole group.
    """

    @compiled_parallel
    def attend(
        queries: ndarray,
        keys: ndarray,
        values: ndarray,
        blocks: ndarray,
        positions: ndarray,
        order: ndarray,
        scale: float,
        window: int,
        out: ndarray,
    ) -> None:
        key_heads, capacity, _ = keys.shape
        for task in prange(len(order) * key_heads):
            row, head = order[np.int64(task) // key_heads], np.int64(task) % key_heads
            end = positions[row] + 1
            begin = max(0, end - window)
            first_block, block_count = begin // BLOCK_SIZE, (end - 1) // BLOCK_SIZE - begin // BLOCK_SIZE + 1
            width = block_count * BLOCK_SIZE
            first_number = (row * key_heads + head) * group * size

            query = np.empty(group * size, np.float32)
            for at in range(0, group * size, LANES):
                store(query, at, load(queries, first_number + at) * splat(scale))

            scores = np.full((group, width), -np.inf, np.float32)
            for position in range(begin, end):
                slot = blocks[row, position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                key = (head * capacity + slot) * size
                for member in range(group):
                    products = load(query, member * size) * load(keys, key)
                    for at in range(LANES, size, LANES):
                        products += load(query, member * size + at) * load(keys, key + at)
                    scores[member, np.uint64(position - first_block * BLOCK_SIZE)] = total(products)

            sums = np.empty(group, np.float32)
            for member in range(group):
                highest = np.float32(-np.inf)
                for at in range(width):
                    highest = max(highest, scores[member, at])
                weights = splat(0)
                for at in range(member * width, (member + 1) * width, LANES):
                    weight = exp(load(scores, at) - splat(highest))
                    store(scores, at, weight)
                    weights += weight
                sums[member] = total(weights)

            mixed = np.zeros(group * size, np.float32)
            for block in range(block_count):
                start = (first_block + block) * BLOCK_SIZE
                value = (head * capacity + blocks[row, first_block + block] * BLOCK_SIZE) * size
                for member in range(group):
                    for at in range(0, size, 2 * LANES):
                        low, high = load(mixed, member * size + at), load(mixed, member * size + at + LANES)
                        for offset in range(max(0, begin - start), min(BLOCK_SIZE, end - start)):
                            weight = splat(scores[member, np.uint64(block * BLOCK_SIZE + offset)])
                            low += weight * load(values, value + offset * size + at)
                            high += weight * load(values, value + offset * size + at + LANES)
                        store(mixed, member * size + at, low)
                        store(mixed, member * size + at + LANES, high)

            for at in range(0, group * size, LANES):
                store(out, first_number + at, load(mixed, at) / splat(sums[at // size]))

    return attend
