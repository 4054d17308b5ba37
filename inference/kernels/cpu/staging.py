"""The inputs of a linear layer, converted once into the forms that its product reads, and sorted by expert.

The staged rows are cut into bands, each of which one task multiplies by COLUMNS outputs. A band has one expert.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.integers import RECORD_BYTES, round_group
from inference.kernels.cpu.simd import LANES, floats_at, keep_first, load, store
from inference.kernels.cpu.target import inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task
from inference.kernels.quantized import GROUP
from inference.scheduler.metadata import BatchMetadata

BAND_ROWS = 48  # few enough to stay in the L2 cache while the weights stream past


class Staged(NamedTuple):
    """The forms that a product does not read are empty. Rows are zero-padded to whole groups."""

    inputs: int
    floats: ndarray  # [rows, inputs and padding]
    halves: ndarray  # the same in bfloat16
    records: ndarray  # rounded to 8 bits, as [bands, groups, rows of the band]


class Routing(NamedTuple):
    """A pair is a token and one of its experts, and is numbered `token * top + choice`."""

    top: int  # or 0 for a layer with no experts, whose staged rows are the tokens in order
    experts: int
    pairs: ndarray  # the pair of each staged row
    bands: ndarray  # [bands, 3]: the expert, the first staged row, and the number of rows, which may be 0
    places: ndarray  # [experts], for sorting


class Route(NamedTuple):
    chosen: ndarray  # float32 [tokens, top and padding]
    routing: Routing


class Stage(NamedTuple):
    x: ndarray  # a row for each token
    choice_stride: int  # how far apart the inputs of a token's experts are in its row
    routing: Routing
    staged: Staged


@inner
def stage_row(x: Any, staged: Staged, row: int, band_first: int, band_rows: int) -> None:
    """`x` points to the inputs of this staged row."""
    inputs, floats, halves, records = staged
    groups = -(-inputs // GROUP)
    for group in range(groups):
        at = group * GROUP
        low, high = load(x, at), load(x, at + LANES)
        if at + GROUP > inputs:
            low, high = keep_first(low, inputs - at, 0), keep_first(high, inputs - at - LANES, 0)
        if len(halves):
            store(halves, row * halves.shape[1] + at, low)
            store(halves, row * halves.shape[1] + at + LANES, high)
        if len(floats):
            store(floats, row * floats.shape[1] + at, low)
            store(floats, row * floats.shape[1] + at + LANES, high)
        if len(records):
            round_group(low, high, records, (band_first * groups + group * band_rows + row - band_first) * RECORD_BYTES)


@inner
def band_around(row: int, rows: int) -> tuple[int, int]:
    """The first row and the length of this row's band, in a layer with no experts."""
    bands = -(-rows // BAND_ROWS)
    return _even_part(((row + 1) * bands - 1) // rows, bands, rows)


@inner
def _even_part(part: int, parts: int, rows: int) -> tuple[int, int]:
    return part * rows // parts, (part + 1) * rows // parts - part * rows // parts


@inner
def count_bands(routing: Routing, tokens: int) -> int:
    """With experts it is an upper bound, because a late thread must find the same number of tasks as the others did."""
    pairs = tokens * routing.top
    return min(pairs, routing.experts - 1 + -(-pairs // BAND_ROWS)) if routing.top else -(-tokens // BAND_ROWS)


@inner
def read_band(routing: Routing, tokens: int, band: int) -> tuple[int, int, int]:
    """The expert, the first staged row and the number of rows."""
    if not routing.top:
        first, rows = _even_part(band, -(-tokens // BAND_ROWS), tokens)
        return 0, first, rows
    # A late thread may read the bands of a later layer. Its result is dropped, but it must stay within the arrays.
    expert, first, rows = routing.bands[band, 0], routing.bands[band, 1], routing.bands[band, 2]
    return min(expert, routing.experts - 1), first, min(rows, tokens * routing.top - first)


def route(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    """An op of one task, which sorts the pairs by expert, and cuts them into bands."""
    chosen, routing = pointer[0]
    top, experts, pairs, bands, places = routing
    while next_exclusive_task(thread, np.int64(1)):
        for expert in range(experts):
            places[expert] = 0
        for pair in range(tokens * top):
            places[_expert_of(chosen, pair, top, experts)] += 1
        band = start = 0
        for expert in range(experts):
            count, places[expert] = places[expert], start
            parts = -(-count // BAND_ROWS)
            for part in range(parts):
                first, rows = _even_part(part, parts, count)
                bands[band, 0], bands[band, 1], bands[band, 2] = expert, start + first, rows
                band += 1
            start += count
        for unused in range(band, count_bands(routing, tokens)):
            bands[unused, 2] = 0
        for pair in range(tokens * top):
            expert = _expert_of(chosen, pair, top, experts)
            pairs[places[expert]] = pair
            places[expert] += 1


@inner
def _expert_of(chosen: ndarray, pair: int, top: int, experts: int) -> int:
    return max(0, min(int(chosen[pair // top, pair % top]), experts - 1))


def stage(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    """An op that stages each band."""
    x, choice_stride, routing, staged = pointer[0]
    while next_exclusive_task(thread, count_bands(routing, tokens)):
        _, first, rows = read_band(routing, tokens, thread.state[TASK])
        for row in range(first, first + rows):
            token, choice = divmod(routing.pairs[row], routing.top) if routing.top else (row, 0)
            address = np.int64(x.ctypes.data) + token * x.strides[0] + 4 * choice * choice_stride
            stage_row(floats_at(address), staged, row, first, rows)
