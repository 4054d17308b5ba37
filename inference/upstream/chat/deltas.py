"""Reads the text, the reasoning and everything else in the chunks of one chat completion."""

import json
from typing import Any

from inference.interface.output import Marks
from inference.upstream.chat.calls import ToolCalls, unread
from inference.upstream.errors import unreadable
from inference.upstream.wire import optional

Json = dict[str, Any]

MOST_EXTRA_BYTES = 2**25  # of one choice
READ = (
    *("content", "refusal", "reasoning", "reasoning_content", "tool_calls", "function_call"),
    *("role", "index", "token_id", "channel"),  # these say nothing of the turn
)
READ_OF_CHOICE = ("index", "delta", "message", "finish_reason", "stop_reason", "matched_stop", "logprobs", "usage")
# Timings would tell a caller what was in the cache.
NOT_PASSED_ON = (
    *("choices", "id", "object", "created", "model", "system_fingerprint", "usage", "obfuscation"),
    *("timings", "prompt_progress", "__verbose", "x_groq", "time_info", "metrics"),
)


class Deltas:
    def __init__(self) -> None:
        self.calls = ToolCalls()
        self.has_opaque_parts = False
        self._unsigned: list[str] = []  # the thinking since the last signature
        self._last: dict[str, Json] = {"choice": {}, "reply": {}}
        self._extra_bytes = 0

    def take(self, event: Json, choice: Json) -> tuple[str, Marks]:
        delta = choice.get("delta") or choice.get("message") or {}
        text, thought, parts = self._read_content(delta.get("content"))
        details = (each.get("text") or each.get("summary") for each in delta.get("reasoning_details") or ())
        reasoning = (
            delta.get("reasoning_content") or delta.get("reasoning") or thought or "".join(filter(None, details))
        )
        calls = delta.get("tool_calls") or (
            [{"function": delta["function_call"]}] if delta.get("function_call") else []
        )
        extra = {
            "message": unread(delta | {"content_parts": parts}, READ),
            "choice": self._changed("choice", unread(choice, READ_OF_CHOICE)),
            "reply": self._changed("reply", unread(event, NOT_PASSED_ON)) if "choices" in event else {},
        }
        marks = {
            "reasoning": optional(str, reasoning),
            "refusal": optional(str, delta.get("refusal")),
            "call_text": "".join(map(self.calls.take, calls)),
            "extra": {place: fields for place, fields in extra.items() if fields},
        }
        self.has_opaque_parts |= bool(extra["message"])
        self._extra_bytes += len(json.dumps(marks["extra"])) if marks["extra"] else 0
        if self._extra_bytes > MOST_EXTRA_BYTES:
            raise unreadable(f"its unknown fields have more than {MOST_EXTRA_BYTES} bytes")
        return text, {name: value for name, value in marks.items() if value}

    def _changed(self, place: str, fields: Json) -> Json:
        changed = {name: value for name, value in fields.items() if self._last[place].get(name) != value}
        self._last[place] |= changed
        return changed

    def _read_content(self, content: Any) -> tuple[str, str, list[Json]]:
        """Its text, its thinking, and the parts that must go back as they came. Mistral and Databricks send parts."""
        if not isinstance(content, list):
            return optional(str, content) or "", "", []
        texts, thoughts, kept = [], [], []
        for part in content:
            if part.get("type") == "text":
                texts.append(part["text"])
            elif (field := {"thinking": "thinking", "reasoning": "summary"}.get(part.get("type"))) is None:
                kept.append(part)
            else:
                inner = part.get(field) or []
                thoughts.append(inner if isinstance(inner, str) else "".join(each.get("text") or "" for each in inner))
                kept += self._if_signed(part, field, thoughts[-1])
        return "".join(texts), "".join(thoughts), kept

    def _if_signed(self, part: Json, field: str, thought: str) -> list[Json]:
        """A signature comes with the last fragment of the thinking, and is for all of it."""
        self._unsigned.append(thought)
        inner = part.get(field)
        last = inner[-1] if isinstance(inner, list) and inner else {"type": "text"}
        if not (part.get("signature") or last.get("signature")):
            return []
        text, self._unsigned = "".join(self._unsigned), []
        return [part | {field: [last | {"text": text}] if isinstance(inner, list) else text}]
