"""A choice's output is stored as a list of pieces, usually one for each token."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from inference.interface.output import Logprob, Marks

Piece = tuple[str, Marks | None]  # its content, and whatever else it has


@dataclass
class OutputDelta:
    """Consecutive pieces of one choice, merged."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_text: str = ""  # the text of a tool call that is not complete
    logprobs: list[Logprob] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "OutputDelta":
        output, texts = cls(), []
        for text, marks in pieces:
            texts.append(text)
            if marks:
                output.reasoning += marks.get("reasoning", "")
                output.calls += marks.get("calls", ())
                output.call_text = ("" if "calls" in marks else output.call_text) + marks.get("call_text", "")
                output.logprobs += marks.get("logprobs", ())
                output.token_ids += marks.get("token_ids", ())
        output.text = "".join(texts)
        return output


def is_visible(piece: Piece) -> bool:
    """Whether a client is sent anything for the piece. A tool call is sent only once it is complete."""
    text, marks = piece
    return bool(text) or any(value for name, value in (marks or {}).items() if name != "call_text")
