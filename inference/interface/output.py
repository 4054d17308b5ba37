import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

# What a piece has besides its content, as JSON. Any of:
#   reasoning   text
#   calls       the tool calls that it makes whole, as {"index", "name", "arguments"}. Even if empty, it ends call_text
#   call_text   text of a call that is not whole yet, which no client is sent
#   logprobs    a Score for each of its tokens, after those of an echoed prompt
#   token_ids   if they were asked for
Marks = dict[str, Any]

# A token's bytes as Latin-1 text, its log probability, and the likeliest tokens as pairs of the same.
Logprob = tuple[str, float | None, list[tuple[str, float]]]


@dataclass(slots=True)
class Output:
    """One piece of a choice: one token, unless an upstream gave only text, or it is only an echo."""

    key: Hashable
    position: int  # how many pieces the sequence had before this one
    token: int | str  # what to replay: the token, or else the text as it came
    text: str  # the content that it released
    held: str  # what is kept back, because it may be the start of a stop string or of a marker
    finish_reason: str | None
    cached_tokens: int
    marks: Marks | None = None
    held_part: str = "content"  # or the mark that the held text belongs to
    surplus: int = 0  # the choice's tokens so far, less its pieces
    is_estimate: bool = False  # of that count
    at: float = field(default_factory=time.monotonic, compare=False)
