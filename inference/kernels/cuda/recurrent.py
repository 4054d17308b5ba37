"""The convolution and the scan of recurrent layers. A program goes through a span for a part of the state.

A span of one token only reads and writes its state once. A longer one is computed in chunks, with matrix products. The
chunks are the blocks of the KV cache, so a state is saved only between two of them.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy import ndarray
from torch import Tensor

from inference.kernels.cuda.inputs import Inputs
from inference.kernels.plain.recurrent import States
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.metadata import NO_SAVE, BatchMetadata

PROMPTS_AT_ONCE = 8  # longer spans that get programs of their own. Those go on with the others, until a row of zeros
SINGLE_CHANNELS, CHUNK_CHANNELS = 512, 64  # for a program of a convolution
VALUES = 32  # of a head, for a program of a scan

_CHUNK, _LEVELS = tl.constexpr(BLOCK_SIZE), tl.constexpr(BLOCK_SIZE.bit_length() - 1)
_NO_SAVE = tl.constexpr(NO_SAVE)


def most_rows(tokens: int, sequences: int, has_prompts: bool) -> tuple[int, int]:
    """The room for the spans of one token, and for the others."""
    return min(tokens, sequences), has_prompts * (min(tokens // 2, sequences) + PROMPTS_AT_ONCE)


def divide(metadata: BatchMetadata) -> list[ndarray]:
    """The spans of one token, which come first, and the others."""
    return np.split(metadata.state_spans, [np.count_nonzero(metadata.state_spans[:, 1] == 1)])


class CudaRecurrence:
    """Serves one step. Each call is for the model's next layer, and leaves the rows of padding unwritten."""

    def __init__(self, states: States, inputs: Inputs) -> None:
        self._layers, self._inputs = iter(states.layers), inputs

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (channels, width), step, states = weight.shape, self._inputs, next(self._layers)
        inputs, out = inputs if inputs.stride(1) == 1 else inputs.contiguous(), inputs.new_empty(inputs.shape)
        tensors = step.positions, step.saves, states, states.stride(0), inputs, inputs.stride(0), weight.contiguous()
        shape = channels, width, triton.next_power_of_2(width - 1)
        grid = len(step.single_spans), triton.cdiv(channels, SINGLE_CHANNELS)
        _convolve[grid](step.single_spans, *tensors, bias, out, *shape, 1, SINGLE_CHANNELS)
        if len(step.longer_spans):
            grid = PROMPTS_AT_ONCE, triton.cdiv(channels, CHUNK_CHANNELS)
            _convolve[grid](step.longer_spans, *tensors, bias, out, *shape, BLOCK_SIZE, CHUNK_CHANNELS)
        return out

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor, delta: bool) -> Tensor:
        step, states, out = self._inputs, next(self._layers), values.new_empty(values.shape)
        (_, key_heads, key_size), (_, heads, value_size) = keys.shape, values.shape
        operands = map(Tensor.contiguous, (queries, keys, values, decays, rates))
        tensors = step.positions, step.saves, states, states.stride(0), *operands, out
        shape = key_heads, key_size, max(16, triton.next_power_of_2(key_size)), heads, value_size, VALUES, delta
        parts = heads, triton.cdiv(value_size, VALUES)
        _scan_token[len(step.single_spans), *parts](step.single_spans, *tensors, *shape)
        if len(step.longer_spans):
            precision = "ieee" if values.dtype == torch.float32 else "tf32"
            _scan_chunks[PROMPTS_AT_ONCE, *parts](step.longer_spans, *tensors, *shape, precision, num_stages=2)
        return out


@triton.jit
def _convolve(
    spans: tl.tensor,
    positions: tl.tensor,
    saves: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The state is the last WIDTH - 1 inputs, as [WIDTH - 1, CHANNELS]. KEPT is that count, padded."""
    span, column = spans + 3 * tl.program_id(0), (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    length, kept, is_channel = tl.load(span + 1), tl.arange(0, KEPT)[:, None], column < CHANNELS
    is_kept, places = (kept < WIDTH - 1) & is_channel, states + kept * CHANNELS + column
    while length > 0:
        first, own = tl.load(span), tl.load(span + 2) * slot_stride
        position = tl.load(positions + first)
        history = states + own + (WIDTH - 1) * CHANNELS + column
        source = inputs + first * stride + column, stride, history, length, position, is_channel
        for start in range(-(position % TOKENS), length, TOKENS):
            saved = tl.load(saves + first + start, start >= 0, _NO_SAVE)
            if saved != _NO_SAVE:
                tl.store(
                    places + saved * slot_stride, _read(source, start + 1 - WIDTH + kept, CHANNELS, WIDTH), is_kept
                )
            token, total = start + tl.arange(0, TOKENS)[:, None], tl.zeros([TOKENS, COLUMNS], tl.float32)
            if bias is not None:
                total += tl.load(bias + column, is_channel, 0.0).to(tl.float32)
            for tap in tl.static_range(WIDTH):
                factor = tl.load(weight + column * WIDTH + tap, is_channel, 0.0).to(tl.float32)
                total += factor * _read(source, token + 1 - WIDTH + tap, CHANNELS, WIDTH)
            tl.store(out + (first + token) * CHANNELS + column, total, (token >= 0) & (token < length) & is_channel)
        newest = _read(source, length + 1 - WIDTH + kept, CHANNELS, WIDTH)
        tl.debug_barrier()  # other threads of the program may still be reading the old state
        tl.store(places + own, newest, is_kept)
        if TOKENS == 1:
            length *= 0
        else:
            span += 3 * tl.num_programs(0)
            length = tl.load(span + 1)


@triton.jit
def _read(source: tl.tuple, token: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """These tokens' inputs. Those before the span come from the state, and those before the sequence are 0."""
    inputs, stride, history, length, position, is_channel = source
    new = tl.load(inputs + token * stride, (token >= 0) & (token < length) & is_channel, 0.0).to(tl.float32)
    return new + tl.load(history + token * CHANNELS, (token < 0) & (token > -WIDTH) & (position > 0) & is_channel, 0.0)


@triton.jit
def _scan_token(
    spans: tl.tensor,
    positions: tl.tensor,
    saves: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> None:
    """The state is [HEADS, KEY_SIZE, VALUE_SIZE], and a program has COLUMNS of one head's."""
    span, head = spans + 3 * tl.program_id(0), tl.program_id(1)
    if tl.load(span + 1) == 0:
        return
    row, line, column = tl.load(span), tl.arange(0, PADDED), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    places = states + (head * KEY_SIZE + line[:, None]) * VALUE_SIZE + column[None, :]
    is_real, own = (line < KEY_SIZE)[:, None] & (column < VALUE_SIZE)[None, :], tl.load(span + 2) * slot_stride
    state, saved = tl.load(places + own, is_real & (tl.load(positions + row) > 0), 0.0), tl.load(saves + row)
    if saved != _NO_SAVE:
        tl.store(places + saved * slot_stride, state, is_real)
    key_at, at = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + line, row * HEADS + head
    query, key = tl.load(queries + key_at, line < KEY_SIZE, 0.0), tl.load(keys + key_at, line < KEY_SIZE, 0.0)
    change = tl.load(values + at * VALUE_SIZE + column, column < VALUE_SIZE, 0.0).to(tl.float32)
    state *= tl.exp(tl.load(decays + at))
    if IS_DELTA:
        change -= tl.sum(state * key[:, None], axis=0)
    state += key[:, None] * (change * tl.load(rates + at))[None, :]
    tl.store(places + own, state, is_real)
    tl.store(out + at * VALUE_SIZE + column, tl.sum(state * query[:, None], axis=0), column < VALUE_SIZE)


@triton.jit
def _scan_chunks(
    spans: tl.tensor,
    positions: tl.tensor,
    saves: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_DELTA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A token reads the state from before its chunk, and attends to what the chunk's tokens have added since."""
    span, head, index = spans + 3 * tl.program_id(0), tl.program_id(1), tl.arange(0, _CHUNK)
    line, column = tl.arange(0, PADDED), (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    places = states + (head * KEY_SIZE + line[:, None]) * VALUE_SIZE + column
    is_real, length = (line < KEY_SIZE)[:, None] & (column < VALUE_SIZE), tl.load(span + 1)
    while length > 0:
        first, own = tl.load(span), tl.load(span + 2) * slot_stride
        position = tl.load(positions + first)
        state = tl.load(places + own, is_real & (position > 0), 0.0)
        for start in range(-(position % _CHUNK), length, _CHUNK):
            saved = tl.load(saves + first + start, start >= 0, _NO_SAVE)
            if saved != _NO_SAVE:
                tl.store(places + saved * slot_stride, state, is_real)
            # A row outside the span is read as zeros, which leave the state as it is.
            row, is_own = first + start + index, (start + index >= 0) & (start + index < length)
            key_at = ((row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE)[:, None] + line[None, :]
            at, is_key = row * HEADS + head, is_own[:, None] & (line < KEY_SIZE)[None, :]
            value_at, is_value = at[:, None] * VALUE_SIZE + column, is_own[:, None] & (column < VALUE_SIZE)
            query, key = tl.load(queries + key_at, is_key, 0.0), tl.load(keys + key_at, is_key, 0.0)
            decay, rate = tl.load(decays + at, is_own, 0.0), tl.load(rates + at, is_own, 0.0)[:, None]
            # The decay from each token to each later one. Subtracting running sums would lose the small ones.
            gaps = tl.cumsum(tl.where(index[:, None] > index[None, :], decay[:, None], 0.0), 0)
            between = tl.where(index[:, None] >= index[None, :], tl.exp(gaps), 0.0)
            since_start = tl.exp(tl.cumsum(decay, 0))[:, None]
            changes = rate * tl.load(values + value_at, is_value, 0.0).to(tl.float32)
            if IS_DELTA:  # each token's change depends on those before it, which makes a triangular system
                changes -= rate * since_start * tl.dot(key, state, input_precision=PRECISION)
                overlaps = rate * between * tl.dot(key, tl.trans(key), input_precision=PRECISION)
                changes = tl.dot(_invert(overlaps), changes, input_precision=PRECISION)
            scores = between * tl.dot(query, tl.trans(key), input_precision=PRECISION)
            found = since_start * tl.dot(query, state, input_precision=PRECISION)
            tl.store(out + value_at, tl.dot(scores, changes, found, input_precision=PRECISION), is_value)
            until_end = tl.sum(tl.where(index[:, None] == _CHUNK - 1, between, 0.0), axis=0)[:, None]
            state *= tl.exp(tl.sum(decay))
            state = tl.dot(tl.trans(key), changes * until_end, state, input_precision=PRECISION)
        tl.store(places + own, state, is_real)
        span += 3 * tl.num_programs(0)
        length = tl.load(span + 1)


@triton.jit
def _invert(matrix: tl.tensor) -> tl.tensor:
    """The inverse of the identity plus what is below the matrix's diagonal.

    Each round joins the inverses of neighbouring blocks on the diagonal. A series of powers would take as many
    products, but its terms grow large and cancel when a token repeats.
    """
    row, column = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, 0.0) - tl.where((row > column) & ((row ^ column) == 1), matrix, 0.0)
    for level in tl.static_range(1, _LEVELS):
        corners = tl.where((row > column) & ((row ^ column) >> level == 1), matrix, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="ieee"), inverse, input_precision="ieee")
    return inverse
