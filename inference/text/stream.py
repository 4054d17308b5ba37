from tokenizers import Tokenizer

from inference.text.detokenizer import Detokenizer


class TextStream:
    """A sequence's output text. It releases no part of a stop string, and ends before the first one."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: list[str]) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stops = stops
        self.held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """Returns the text that the token makes safe to send."""
        text = self.held + self._detokenizer.push(token)
        matches = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self.held = True, ""
            return text[: min(matches)]
        safe = min((_start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self.held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """The output has ended, so the held text can no longer become a stop string."""
        held, self.held = self.held, ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
