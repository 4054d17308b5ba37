"""Reads Harmony, the format of gpt-oss. A turn is a series of messages, and each one's header says what it is."""

from inference.interface.params import SamplingParams
from inference.text.formats import HARMONY, HERMES, ReplyFormat
from inference.text.parsers import MarkerParser

BODY = "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
LONGEST_HEADER = 200


class HarmonyParser(MarkerParser):
    """The `analysis` channel is thinking, and a message to a function is a call. All else is content."""

    def __init__(self, params: SamplingParams, reply_format: ReplyFormat) -> None:
        super().__init__(params, reply_format)
        self._header = ""  # It is kept apart from the held text, which an abort would release.

    def _finish(self, is_cut: bool) -> None:
        if self._state == self._read_header:
            self._emit("content", "" if is_cut else self._header.removeprefix("<|start|>assistant"))
        else:
            super()._finish(is_cut)

    def _choose_part(self) -> bool:
        text = self.held.lstrip()
        if end := next((end for end in ENDS if text.startswith(end)), None):
            return self._leave_part(text[len(end) :])
        if text.startswith(HEADER_STARTS):
            self._header = ""
            return self._switch_to(self._read_header, "content", text)
        if any(marker.startswith(text) for marker in (*HEADER_STARTS, *ENDS)):
            return False
        return self._switch_to(self._read_content, "content", self.held)  # The prompt may have had the header.

    def _read_header(self) -> bool:
        self._header, self.held = self._header + self.held, ""
        header, has_body, _ = self._header[:LONGEST_HEADER].partition(BODY)
        if self._params.tools and HARMONY.opener in header:
            return self._open(HARMONY, self._header.partition(HARMONY.opener)[2])
        if has_body:
            part = "reasoning" if "<|channel|>analysis" in header else "content"
            return self._switch_to(self._read_content, part, self._header.partition(BODY)[2])
        return len(self._header) >= LONGEST_HEADER and self._switch_to(self._read_content, "content", self._header)

    @property
    def _content_markers(self) -> tuple[str, ...]:
        takes_calls = self._params.tools and self.part == "content"  # Tools that the template refused are in Hermes.
        return (*ENDS, HERMES.opener) if takes_calls else ENDS

    def _read_content(self) -> bool:
        marker = self._emit_until(self._content_markers)
        return (
            self._open(HERMES, self.held) if marker == HERMES.opener else bool(marker) and self._leave_part(self.held)
        )
