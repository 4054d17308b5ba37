from typing import NamedTuple

from torch import Tensor


class Schedule(NamedTuple):
    """How one kind of attention layer divides a step among programs. Rows of zeros are padding."""

    # [tasks, 6], for each split of each query tile: the tile's first row, its length, its start in `blocks`, its number
    # of splits, this split's number, and the index of its first row's partial result
    singles: Tensor  # for the tiles of one token
    talls: Tensor  # for the others
    merges: Tensor  # [tokens that are split, 3]: the row, the index of its first partial result, and its splits


class Inputs(NamedTuple):
    """What the kernels read of a step. The first six are as in BatchMetadata."""

    tokens: Tensor
    positions: Tensor
    rope_positions: Tensor
    slots: Tensor
    window_slots: Tensor
    sampled: Tensor
    length: Tensor  # [1]: how many of the tokens are not padding
    # For recurrent layers, and otherwise empty. The spans are BatchMetadata's `state_spans`, and then rows of zeros.
    saves: Tensor
    single_spans: Tensor
    longer_spans: Tensor
    image_marks: Tensor  # as in BatchMetadata, but it is empty only if the model takes no images
    schedules: list[Schedule]  # one for each of the model's tilings
    blocks: Tensor  # the block tables, and then those of the layers with a window
