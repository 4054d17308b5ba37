"""The fields of a body that its response repeats."""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from requests_app.admission.requests import is_stored
from requests_app.api.openai.tools import is_hosted
from requests_app.core import json_text, limits

Json = dict[str, Any]

IN_MEMORY_BYTES = 2**15

# Each field, with the value that a response gives for one that was left out.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id", "user"]),
    **dict.fromkeys(["max_tool_calls", "prompt_cache_key", "safety_identifier"]),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}, "top_logprobs": 0},
    **{"temperature": 1.0, "top_p": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    **{"text": {}, "reasoning": {}, "store": True},
}
FIELDS = (*DEFAULTS, "conversation")  # a response has the last only if its body does
MODEL_DEFAULTS = ("temperature", "top_p")  # a model can have its own


def repeated_in(body: Json, sampling: Json) -> Json:
    """Fills in what clients may leave out, and a response must have. The body may not have been validated."""
    usual = DEFAULTS | {name: sampling[name] for name in MODEL_DEFAULTS if name in sampling}
    fields = {name: usual[name] if body.get(name) is None else body[name] for name in usual}
    text, tools = _object(fields["text"]), fields["tools"] if isinstance(fields["tools"], list) else []
    if conversation := conversation_in(body):
        fields["conversation"] = {"id": conversation}
    return fields | {
        "store": is_stored(body),
        "tools": [_tool(tool) for tool in tools[: limits.TOOLS] if isinstance(tool, dict) and not is_hosted(tool)],
        "tool_choice": _choice(fields["tool_choice"]),
        "text": {name: value for name, value in text.items() if value is not None} | {"format": _format(text)},
        "reasoning": {"effort": None, "summary": None} | _object(fields["reasoning"]),
    }


def conversation_in(body: Any) -> str | None:
    """The id that a body gives as a string or as `{"id": …}`. The body may not have been validated."""
    sent = _object(body).get("conversation")
    public_id = sent.get("id") if isinstance(sent, dict) else sent
    return public_id if isinstance(public_id, str) and len(public_id) <= limits.NAME_LENGTH else None


def _tool(sent: Json) -> Json:
    if sent.get("type") not in ("function", None):
        return sent
    tool = {"description": None, "parameters": None} | sent | _object(sent.get("function"))
    return tool | {"type": "function", "strict": tool.get("strict") is True}


def _choice(sent: Any) -> Any:
    if not isinstance(sent, dict):
        return sent
    if sent.get("type") == "allowed_tools":
        return {"mode": "auto"} | sent | _object(sent.get("allowed_tools"))
    return sent | _object(sent.get("function")) | {"type": sent.get("type") or "function"}


def _format(text: Json) -> Json:
    sent = _object(text.get("format")) or {"type": "text"}
    if sent.get("type") != "json_schema":
        return sent
    given = {name: value for name, value in (sent | _object(sent.get("json_schema"))).items() if value is not None}
    return {"name": "output", "description": None, "strict": True} | given


def _object(sent: Any) -> Json:
    return sent if isinstance(sent, dict) else {}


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
