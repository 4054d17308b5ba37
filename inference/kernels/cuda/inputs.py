from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """What the kernels read of a step. All but `tasks` and `merges` are as in BatchMetadata."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sampled: Tensor
    # [tasks, 6], for each split of each query tile: the tile's first row, its length (0 in padding), its start in
    # `blocks`, its number of splits, this split's number, and the place of its first row's partial result
    tasks: Tensor
    merges: Tensor  # [tokens, 2]: the place of each token's first partial result, and its number of splits
    blocks: Tensor
