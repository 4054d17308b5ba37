"""How a model takes images, and an image as an engine is given it."""

from dataclasses import dataclass, field

# The ways in which an image becomes tokens. `inference.text.image_layouts` has the arithmetic of each.
TILES, GRID, ROWS, SQUARE, AREA = "tiles", "grid", "rows", "square", "area"
LOW_DETAIL_SIDE = 512  # an image with `detail: low` is shrunk to about a square of this side
LOW_DETAIL_TOKENS = 70  # the least that Gemma 4 was trained with


@dataclass(frozen=True)
class ImageCard:
    """All that a process without the model's processor needs, to know which tokens an image takes."""

    layout: str
    placeholder: str  # what the chat template writes for an image
    token: str  # the one whose embedding is replaced by a row from the vision tower
    numbers: dict[str, int] = field(default_factory=dict)  # the processor's settings that the layout reads
    opener: str = ""  # the token before the image's own
    closer: str = ""
    is_bidirectional: bool = False  # in some layers, the tokens of an image also attend to those after them


@dataclass(frozen=True)
class PromptImage:
    """An image at its place in a prompt."""

    digest: str  # the SHA-256 of its file
    is_low_detail: bool
    runs: list[tuple[int, int]]  # the start and end of each run of tokens that take the tower's rows, in their order
    columns: int = 0  # of its tokens, if their positions have a row and a column, as with multimodal RoPE
    is_bidirectional: bool = False
    data: bytes = field(default=b"", repr=False, compare=False)  # its file

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def tokens(self) -> int:
        return sum(end - start for start, end in self.runs)
