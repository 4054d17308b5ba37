"""The fields of a body that its response repeats."""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from requests_app.core import json_text

IN_MEMORY_BYTES = 2**15

# Each field, with the value that a response gives for one that was left out.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p", "user"]),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}, "top_logprobs": 0},
    **{"text": {"format": {"type": "text"}}, "reasoning": {"effort": None, "summary": None}},
}


def repeated_in(body: dict[str, Any]) -> dict[str, Any]:
    return {name: usual if body.get(name) is None else body[name] for name, usual in DEFAULTS.items()}


class KeptFields:
    """Keeps the fields for a response's last event. Thousands may be waiting, so large ones go to a temporary file."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._data = json_text.dumps(fields).encode()
        self.size = len(self._data)
        if self.size > IN_MEMORY_BYTES:
            with suppress(OSError):  # With a full disk they stay in memory.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                if self._file.write(self._data) == self.size:
                    self._data = b""

    def read(self) -> dict[str, Any]:
        return json_text.loads((self._data or os.pread(self._file.fileno(), self.size, 0)).decode())
