"""A choice's output is a list of pieces, usually one for each token. This is what a run of them says."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from inference.interface.output import Logprob, Marks

Piece = tuple[str, Marks | None]  # its content, and whatever else it has


@dataclass
class OutputDelta:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_text: str = ""  # of a call that is not whole
    scores: list[Logprob] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "OutputDelta":
        said = cls()
        texts = []
        for text, marks in pieces:
            texts.append(text)
            if marks:
                said.reasoning += marks.get("reasoning", "")
                said.calls += marks.get("calls", ())
                said.call_text = ("" if "calls" in marks else said.call_text) + marks.get("call_text", "")
                said.scores += marks.get("logprobs", ())
                said.token_ids += marks.get("token_ids", ())
        said.text = "".join(texts)
        return said

    def tool_calls(self, public_id: str, choice: int) -> list[dict[str, Any]]:
        """In OpenAI's form for streams, which has an `index`."""
        return [
            {
                "index": call["index"],
                "id": call_id(public_id, choice, call["index"]),
                "type": "function",
                "function": {"name": call["name"], "arguments": call["arguments"]},
            }
            for call in self.calls
        ]

    def logprobs(self) -> list[dict[str, Any]]:
        """In the form of OpenAI's chat route."""
        return [
            _entry(token, logprob) | {"top_logprobs": [_entry(*e) for e in top]} for token, logprob, top in self.scores
        ]

    def extras(self, public_id: str, choice: int) -> dict[str, Any]:
        """What the websocket and the record have beside the text, where there is any."""
        found: dict[str, Any] = {"reasoning": self.reasoning, "tool_calls": self.tool_calls(public_id, choice)}
        found |= {"logprobs": self.logprobs(), "token_ids": self.token_ids}
        return {name: value for name, value in found.items() if value}


def is_news(piece: Piece) -> bool:
    """Whether a client is sent anything for it."""
    text, marks = piece
    return bool(text) or any(value for name, value in (marks or {}).items() if name != "call_text")


def call_id(public_id: str, choice: int, ordinal: int) -> str:
    return f"call_{hashlib.sha256(f'{public_id}/{choice}/{ordinal}'.encode()).hexdigest()[:24]}"


def token_text(spelt: str) -> str:
    """A token that is part of a character is written as OpenAI writes it."""
    data = spelt.encode("latin-1")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _entry(spelt: str, logprob: float | None) -> dict[str, Any]:
    return {"token": token_text(spelt), "logprob": logprob, "bytes": list(spelt.encode("latin-1"))}
