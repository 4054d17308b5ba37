"""The forward pass. Every thread of the pool runs `step`, and the threads share the tasks of each phase."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu import attention, linear
from inference.kernels.cpu.attention import LayerParams, attend, rotate_and_store
from inference.kernels.cpu.linear import Packed, gated, look_up, normalize, project
from inference.kernels.cpu.target import entry, inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task
from inference.scheduler.metadata import BatchMetadata

NORM_ROWS = 16  # in one task


class Weights(NamedTuple):
    hidden: int
    eps: float
    embeddings: Packed
    norms: ndarray  # [2 * layers + 1, hidden], in the order in which they are used
    qkv: Packed
    params: LayerParams
    output: Packed
    gate_up: Packed
    down: Packed
    head: Packed


class Buffers(NamedTuple):
    """The activations, with a row for each token of a step, and the kernels' scratch space."""

    rows: ndarray  # 0, 1, 2 and so on, because a kernel cannot allocate
    residual: ndarray
    normed: ndarray
    qkv: ndarray
    attended: ndarray
    gated: ndarray
    logits: ndarray
    linear: linear.Scratch
    attention: attention.Scratch


def count_phases(layers: int, is_quantized: bool) -> int:
    """Must match `step`: the embedding, eight for each layer, the last norm and the head."""
    return 8 * layers + 3 + is_quantized * (4 * layers + 1)  # each quantized linear layer first rounds its input


@inner
def _norm(thread: ThreadState, weights: Weights, number: int, rows: ndarray, work: Buffers) -> None:
    """One phase: normalizes these rows of the residual into the first rows of `normed`."""
    while next_exclusive_task(thread, -(-len(rows) // NORM_ROWS)):
        task = thread.state[TASK]
        for at in range(task * NORM_ROWS, min(len(rows), (task + 1) * NORM_ROWS)):
            normalize(work.residual[rows[at]], weights.norms[number], weights.hidden, weights.eps, work.normed[at])


@entry
def step(
    thread: ThreadState, batch: BatchMetadata, weights: Weights, angles: ndarray, cache: ndarray, work: Buffers
) -> None:
    """Stores the batch's keys and values in the cache, and leaves its sampled rows' logits in `work.logits`."""
    tokens, replace, add = len(batch.tokens), np.bool_(False), np.bool_(True)
    rows, normed, scratch = work.rows[:tokens], work.normed[:tokens], work.linear
    while next_exclusive_task(thread, tokens):
        row = thread.state[TASK]
        look_up(weights.embeddings, batch.tokens[row], work.residual[row])
    for layer in range(len(cache)):
        _norm(thread, weights, 2 * layer, rows, work)
        project(thread, normed, weights.qkv, layer, work.qkv, replace, scratch)
        rotate_and_store(thread, batch, work.qkv, angles, weights.params, weights.eps, cache, layer, work.attention)
        attend(thread, batch, weights.params, cache, layer, work.attended, work.attention)
        project(thread, work.attended[:tokens], weights.output, layer, work.residual, add, scratch)
        _norm(thread, weights, 2 * layer + 1, rows, work)
        gated(thread, normed, weights.gate_up, layer, work.gated, scratch)
        project(thread, work.gated[:tokens], weights.down, layer, work.residual, add, scratch)
    _norm(thread, weights, 2 * len(cache), batch.sampled, work)
    project(thread, normed[: len(batch.sampled)], weights.head, np.int64(0), work.logits, replace, scratch)
