from tokenizers import Tokenizer

from inference.text.detokenizer import Detokenizer


class TextStream:
    """A sequence's output text. It releases no part of a stop string, and ends before the first one."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], stops: list[str], markers: dict[int, str] | None = None
    ) -> None:
        """`markers` are special tokens whose text is wanted."""
        self._markers = markers or {}
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stops = stops
        self.held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """Returns the text that the token makes safe to send."""
        return self.push_text(self._detokenizer.push(token) + self._markers.get(token, ""))

    def push_text(self, new: str) -> str:
        text = self.held + new
        matches = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self.held = True, ""
            return text[: min(matches)]
        safe = min((start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self.held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """The output has ended, so the held text can no longer become a stop string."""
        held, self.held = self.held, ""
        return held


def start_of_partial_match(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
