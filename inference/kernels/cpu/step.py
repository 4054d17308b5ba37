from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu import attention, linear
from inference.kernels.cpu.attention import Rules, attend, rotate_and_store
from inference.kernels.cpu.linear import Matrices, gated, look_up, normalize, project
from inference.kernels.cpu.target import SOURCES, entry, inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, take
from inference.scheduler.metadata import BatchMetadata

NORM_ROWS = 16  # in one task


class Weights(NamedTuple):
    hidden: int
    eps: float
    embeddings: Matrices
    norms: ndarray  # [2 * layers + 1, hidden], in the order of their use
    qkv: Matrices
    rules: Rules
    output: Matrices
    gate_up: Matrices
    down: Matrices
    head: Matrices


class Workspace(NamedTuple):
    """Each array has a row for each token of a step."""

    residual: ndarray
    normed: ndarray
    qkv: ndarray
    attended: ndarray
    gated: ndarray
    logits: ndarray
    linear: linear.Scratch
    attention: attention.Scratch


def count_phases(layers: int) -> int:
    return 8 * layers + 3


@inner
def _norm(seat: ThreadState, weights: Weights, number: int, rows: ndarray, space: Workspace) -> None:
    """Puts the norms of these rows of the residual in the first rows of `normed`. One phase."""
    while take(seat, -(-len(rows) // NORM_ROWS)):
        task = seat.state[TASK]
        for at in range(task * NORM_ROWS, min(len(rows), (task + 1) * NORM_ROWS)):
            normalize(space.residual[rows[at]], weights.norms[number], weights.hidden, weights.eps, space.normed[at])


def _build(sources: str) -> Callable[..., None]:
    @entry
    def step(
        seat: ThreadState,
        layout: BatchMetadata,
        rows: ndarray,
        weights: Weights,
        angles: ndarray,
        cache: ndarray,
        space: Workspace,
    ) -> None:
        """Stores the layout's keys and values, and leaves the logits of its sampled rows. rows: 0, 1, 2 and so on."""
        sources  # noqa: B018
        tokens, replace, add = len(rows), np.bool_(False), np.bool_(True)
        normed, scratch = space.normed[:tokens], space.linear
        while take(seat, tokens):
            row = seat.state[TASK]
            look_up(weights.embeddings, layout.tokens[row], space.residual[row])
        for layer in range(len(cache)):
            _norm(seat, weights, 2 * layer, rows, space)
            project(seat, normed, weights.qkv, layer, space.qkv, replace, scratch)
            rotate_and_store(seat, layout, space.qkv, angles, weights.rules, weights.eps, cache, layer, space.attention)
            attend(seat, layout, weights.rules, cache, layer, space.attended, space.attention)
            project(seat, space.attended[:tokens], weights.output, layer, space.residual, add, scratch)
            _norm(seat, weights, 2 * layer + 1, rows, space)
            gated(seat, normed, weights.gate_up, layer, space.gated, scratch)
            project(seat, space.gated[:tokens], weights.down, layer, space.residual, add, scratch)
        _norm(seat, weights, 2 * len(cache), layout.sampled, space)
        project(seat, normed[: len(layout.sampled)], weights.head, np.int64(0), space.logits, replace, scratch)

    return step


step = _build(SOURCES)
