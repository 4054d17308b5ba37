"""What a sequence's images mean for its steps: its cache keys, its positions, and where a chunk may end."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from inference.interface.images import PromptImage
from inference.scheduler.blocks import BLOCK_SIZE

# The columns of a token's marks. ROW and COLUMN are its place in its image, with multimodal RoPE. AHEAD is how many
# later tokens it attends to, in the layers that are bidirectional within an image.
IS_IMAGE, ROW, COLUMN, AHEAD = range(MARKS := 4)
NO_MARKS = np.zeros((0, MARKS), np.int64)


class Media:
    """The images of one sequence. Whoever runs the vision tower fills in `embeddings`."""

    def __init__(self, images: Sequence[PromptImage]) -> None:
        self.images, self.end = images, images[-1].end
        self.embeddings: list[ndarray | None] = [None] * len(images)  # float32 [its tokens, hidden]
        self.rope_offset = -sum(map(_saved_positions, images))  # of the tokens after the last image
        self.block_keys: dict[int, bytes] = {}  # what the tokens do not say about a block in which images start
        for image in images:
            key = repr((image.digest, image.is_low_detail, image.runs)).encode()
            self.block_keys[image.start // BLOCK_SIZE] = self.block_keys.get(image.start // BLOCK_SIZE, b"") + key

    def missing(self, computed: int) -> list[int]:
        """The indexes of the images whose embeddings are needed to go on from this token, and are not there."""
        return [at for at, image in enumerate(self.images) if image.end > computed and self.embeddings[at] is None]

    def release(self, computed: int | None = None) -> None:
        """Drops the embeddings of the images that end by this token, or of all."""
        for at, image in enumerate(self.images):
            if computed is None or image.end <= computed:
                self.embeddings[at] = None

    def ready_until(self, start: int, end: int) -> int:
        """Shortens a chunk to the tokens that have their embeddings."""
        missing = self.missing(start)
        return min(end, max(start, self.images[missing[0]].start)) if missing else end

    def indivisible_at(self, end: int) -> tuple[int, int] | None:
        """The run of tokens that a chunk with this end would cut, although they attend to each other."""
        runs = (run for image in self.images if image.is_bidirectional for run in image.runs)
        return next((run for run in runs if run[0] < end < run[1]), None)

    def mark(self, start: int, marks: ndarray, rope_positions: ndarray) -> list[ndarray]:
        """Fills in the rows of a chunk from token `start` on. Returns the embeddings of its image tokens, in parts."""
        positions, parts = np.arange(start, start + len(marks)), []
        if self.rope_offset:
            rope_positions[:] = positions
        for image, embeddings in zip(self.images, self.embeddings, strict=True):
            if image.columns:
                rope_positions[max(0, image.end - start) :] -= _saved_positions(image)
            before = 0  # its rows in earlier runs
            for first, end in image.runs if image.start < start + len(marks) and image.end > start else ():
                rows = slice(max(0, first - start), max(0, end - start))
                if len(own := positions[rows] - first):
                    assert embeddings is not None
                    parts.append(embeddings[before + own[0] : before + own[-1] + 1])
                    marks[rows, IS_IMAGE], marks[rows, AHEAD] = 1, (end - 1 - first - own) * image.is_bidirectional
                    if image.columns:
                        rope_positions[rows] -= own
                        marks[rows, ROW], marks[rows, COLUMN] = np.divmod(own, image.columns)
                before += end - first
        return parts


def _saved_positions(image: PromptImage) -> int:
    """With multimodal RoPE, an image takes only as many positions as its longer side has tokens."""
    return image.tokens - max(image.columns, image.tokens // image.columns) if image.columns else 0
