"""What the kernels of LoRA adapters share. They add each token's own adapter to the result of a product.

A *segment* is the outputs of one linear layer within a product, which may compute several layers at once. An adapter
has a table with a row for each segment of the model. Kernels reach its weights through the address of that table, so
adapters of any number and rank need no slots, and loading one changes no program or graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

MOST_RANK = 512
# The columns of an adapter's table. RANK is 0 where it leaves a segment alone. START and WIDTH are among the outputs.
TABLE_COLUMNS = 4
ADDRESS, RANK, START, WIDTH = range(TABLE_COLUMNS)
NO_ROW = -1


class LowRank(NamedTuple):
    """It adds `inputs @ down.T @ up.T` to a layer's result."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], multiplied by the adapter's scale


class Segment(NamedTuple):
    number: int  # its row in a table
    outputs: range
    pair: LowRank


Segments = Sequence[Segment]  # those that an adapter changes


def band_rows(addresses: ndarray, size: int) -> ndarray:
    """Cuts the rows that have an adapter into bands, each of which has one adapter and at most `size` rows.

    Returns int64 [1 + bands, 1 + size]. Its first number counts the bands. Each band has its adapter's address, and
    then its rows in order, padded with NO_ROW.
    """
    rows = addresses.argsort(kind="stable")[len(addresses) - np.count_nonzero(addresses) :]
    own = addresses[rows]
    places = (np.arange(len(own)) - own.searchsorted(own)) % size
    numbers = (places == 0).cumsum()
    bands = np.full((1 + np.count_nonzero(places == 0), 1 + size), NO_ROW, np.int64)
    bands[0, 0], bands[numbers, 0], bands[numbers, 1 + places] = len(bands) - 1, own, rows
    return bands
