from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.blocks import BLOCK_SIZE
from inference.scheduler import Span


@dataclass(frozen=True)
class Chunk:
    """Several new tokens of one sequence."""

    rows: slice  # where they are in the batch
    slots: Tensor  # the cache slots of the sequence's tokens, from its first to the chunk's last


@dataclass(frozen=True)
class Batch:
    """A step's tokens, packed end to end. Sequences with a single new token come first."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where their keys and values go
    sampled_rows: Tensor  # the tokens whose logits are wanted, in the plan's order
    single_blocks: Tensor  # [singles, blocks of the longest]
    single_lengths: list[int]  # each single's tokens, the new one included
    chunks: list[Chunk]
    memo: dict[Any, Any] = field(default_factory=dict)  # what attention works out once for all layers

    @classmethod
    def pack(cls, plan: list[Span], device: torch.device) -> "Batch":
        singles = [span for span in plan if span.end - span.start == 1]
        tokens = [span.sequence.tokens[span.start] for span in singles]
        positions = [span.start for span in singles]
        slots = [
            span.sequence.blocks[span.start // BLOCK_SIZE] * BLOCK_SIZE + span.start % BLOCK_SIZE for span in singles
        ]
        last_row = {span: row for row, span in enumerate(singles)}
        table = np.zeros((len(singles), max((len(span.sequence.blocks) for span in singles), default=0)), np.int64)
        for row, span in enumerate(singles):
            table[row, : len(span.sequence.blocks)] = span.sequence.blocks

        def tensor(values: Any) -> Tensor:
            return torch.from_numpy(np.asarray(values, np.int64)).to(device)

        chunks = []
        for span in plan:
            if span not in last_row:
                context = (np.array(span.sequence.blocks)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()
                first_row = len(tokens)
                tokens += span.sequence.tokens[span.start : span.end]
                positions += range(span.start, span.end)
                slots += context[span.start : span.end].tolist()
                chunks.append(Chunk(slice(first_row, len(tokens)), tensor(context[: span.end])))
                last_row[span] = len(tokens) - 1
        return cls(
            tokens=tensor(tokens),
            positions=tensor(positions),
            slots=tensor(slots),
            sampled_rows=tensor([last_row[span] for span in plan if span.samples]),
            single_blocks=tensor(table),
            single_lengths=[span.end for span in singles],
            chunks=chunks,
        )
