"""Reads a streamed reply: server-sent events with each event's JSON on one line, or only lines of JSON."""

import codecs
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from inference.upstream.errors import UpstreamError, unreadable

Event = dict[str, Any]


class EventReader:
    def __init__(self, longest_line: int, is_json_lines: bool = False) -> None:
        self.is_done = False  # `[DONE]` has come, and whatever follows it is ignored
        self._longest_line, self._is_json_lines = longest_line, is_json_lines
        self._line = bytearray()

    def feed(self, data: bytes) -> Iterator[Event]:
        """The events that these bytes complete. It raises UpstreamError at one that cannot be read."""
        for part in data.splitlines(keepends=True):
            if self.is_done:
                return
            content = part.rstrip(b"\r\n")
            self._line += content
            if len(self._line) > self._longest_line:
                raise unreadable(f"a line has more than {self._longest_line} bytes")
            if len(content) < len(part):
                line, self._line = self._line, bytearray()
                yield from self._read(line)

    def close(self) -> Iterator[Event]:
        """The last line may lack its ending. If it cannot be read, the stream broke off in it."""
        with suppress(UpstreamError):
            yield from self.feed(b"\n")

    def _read(self, line: bytearray) -> Iterator[Event]:
        name, _, value = (b"data", b"", line) if self._is_json_lines else line.partition(b":")
        if name.removeprefix(codecs.BOM_UTF8) not in (b"data", b"error") or not (value := value.strip()):
            return
        if value == b"[DONE]":
            self.is_done = True
        elif name == b"error":  # older builds of llama.cpp send an error in a field of its own
            yield {"error": read_object(value) or "no cause"}
        else:
            yield read_object(value)


def read_object(data: bytes | bytearray) -> dict[str, Any]:
    """Gemini puts an error in a list. Any other list, such as TEI's scores, is returned under `data`."""
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        raise unreadable("it is not JSON") from None
    if isinstance(found, list):
        return found[0] if found and isinstance(found[0], dict) and "error" in found[0] else {"data": found}
    if not isinstance(found, dict):
        raise unreadable("it is not a JSON object")
    return found
