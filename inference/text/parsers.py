"""Splits an assistant's turn, as it arrives, into thinking, content and tool calls."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from inference.interface.output import Marks
from inference.interface.params import SamplingParams

CALL_TAGS = ("<tool_call>", "</tool_call>")
SEPARATORS = " \t\r\n,;[]"  # between calls that have no tags

_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_CALL_STARTS = ('{"name":"', '{"type":"function"')  # without white space


class Parser(ABC):
    part = "content"  # where the next text would go: "content", "reasoning" or "call_text"
    held = ""  # text that is kept back, because it may be the start of a marker

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._calls = 0
        self._parts: dict[str, Any] = {}

    def read(self, text: str, finish_reason: str | None) -> tuple[str, Marks, str | None]:
        """Returns the content that the text releases, its marks, and the finish reason as it then stands."""
        self._parts = {}
        self._push(text)
        if finish_reason and not self._has_all_calls:
            self._finish(is_cut=finish_reason != "stop")
        if self._has_all_calls or (self._calls and finish_reason == "stop"):
            finish_reason = "tool_calls"
        return self._parts.pop("content", ""), self._parts, finish_reason

    @abstractmethod
    def _push(self, text: str) -> None: ...

    @abstractmethod
    def _finish(self, is_cut: bool) -> None:
        """The output has ended. A call that was cut off stays call_text, and a malformed one becomes content."""

    @property
    def _has_all_calls(self) -> bool:
        return self._calls > 0 and not self._params.parallel_tool_calls

    def _emit(self, part: str, text: str) -> None:
        if text and not self._has_all_calls:
            self._parts[part] = self._parts.get(part, "") + text

    def _end_call(self, calls: list[tuple[str, str]]) -> None:
        """Takes the name and arguments of each complete call. An empty list means that the text was no call."""
        self._parts.pop("call_text", None)
        made = self._parts.setdefault("calls", [])
        for name, arguments in calls:
            if not self._has_all_calls:
                made.append({"index": self._calls, "name": name, "arguments": arguments})
                self._calls += 1


class MarkerParser(Parser):
    """Reads thinking in tags, and JSON calls in <tool_call> tags (Hermes, Qwen) or bare (Llama 3, or a schema)."""

    def __init__(self, params: SamplingParams, think_tags: tuple[str, str]) -> None:
        super().__init__(params)
        self._think_tags = think_tags
        self._may_think = params.thinking == "possible"
        self._state = self._read_thinking if params.thinking == "open" else self._choose_part
        self._is_fresh = True  # nothing of the current part has been emitted
        self._follows_part = False  # thinking or a call has come before
        self._call = ""  # the text of the current call, with its tag
        self._call_emitted = 0
        self.part = "reasoning" if params.thinking == "open" else "content"

    def _push(self, text: str) -> None:
        self.held += text
        while self._state():
            pass

    def _finish(self, is_cut: bool) -> None:
        if self._state not in (self._read_tagged, self._read_bare):
            part = "content" if self.part == "call_text" and not is_cut else self.part
            self._emit(part, self.held.rstrip() if self._follows_part else self.held)
        elif not is_cut:
            _, tag, inside = self._call.partition(CALL_TAGS[0])  # models often leave out the last tag
            calls = _read_calls(inside.strip()) if self._call.startswith(tag) else []
            self._end_call(calls)
            self._emit("content", "" if calls else self._call)

    # These methods are the states. Each consumes what it can of the held text, and returns whether the state changed.

    def _choose_part(self) -> bool:
        """Finds out which part comes next: at the start, and after thinking or a call."""
        if self._follows_part:
            self.held = self.held.lstrip(SEPARATORS if self._calls else None)
        text = self.held.lstrip()
        opener, tools = self._think_tags[0], self._params.tools
        if self._may_think and text.startswith(opener):
            self._may_think = False
            return self._switch_to(self._read_thinking, "reasoning", text[len(opener) :])
        if self._params.schema is not None and not self._calls and not text.startswith("["):
            tools = []  # under a schema calls come in a list, so this is content
        bare = "".join(text[:200].removeprefix("[").split())
        if tools and bare.startswith(_CALL_STARTS):
            self._call, self._call_emitted = "", 0
            return self._switch_to(self._read_bare, "call_text", text)
        if not text or (self._may_think and opener.startswith(text)):
            return False
        if tools and len(text) < 200 and any(start.startswith(bare) for start in _CALL_STARTS):
            self.part = "call_text" if self._calls or self._params.must_call else "content"
            return False
        self._may_think = False
        return self._switch_to(self._read_content, "content", self.held)

    def _read_thinking(self) -> bool:
        if self._is_fresh:
            self.held = self.held.lstrip()
        return self._emit_until(self._think_tags[1]) and self._leave_part(self.held)

    def _read_content(self) -> bool:
        if not self._params.tools or self._params.schema is not None:
            self._emit("content", self.held)
            self.held = ""
            return False
        if not self._emit_until(CALL_TAGS[0]):
            return False
        self._call, self._call_emitted = CALL_TAGS[0], 0
        return self._switch_to(self._read_tagged, "call_text", self.held)

    def _read_tagged(self) -> bool:
        opener, closer = CALL_TAGS
        end = self._take_call_text() - len(closer)
        while (end := self._call.find(closer, max(0, end + 1))) >= 0:  # the tag may stand inside a string
            if calls := _read_calls(self._call[len(opener) : end].strip()):
                self._end_call(calls)
                return self._leave_part(self._call[end + len(closer) :])
        return False

    def _read_bare(self) -> bool:
        new = self._take_call_text()
        if "}" not in self._call[new:]:
            return False
        start = self._call.index("{")
        try:
            end = json.JSONDecoder().raw_decode(self._call, start)[1]
        except (ValueError, RecursionError):
            return False
        call = _read_call(self._call[start:end])
        if call and any(tool["function"]["name"] == call[0] for tool in self._params.tools):
            self._end_call([call])
            return self._leave_part(self._call[end:])
        self._end_call([])
        return self._switch_to(self._read_content, "content", self._call)

    def _take_call_text(self) -> int:
        """Moves the held text into the call. Returns where in the call it starts."""
        before, self._call, self.held = len(self._call), self._call + self.held, ""
        self._emit("call_text", self._call[self._call_emitted :])
        self._call_emitted = len(self._call)
        return before

    def _emit_until(self, marker: str) -> bool:
        """Emits the text before the marker, less trailing white space. Returns whether the marker has come."""
        before, found, after = self.held.partition(marker)
        text = (before if found else before[: start_of_partial_match(before, marker)]).rstrip()
        self._emit(self.part, text)
        self._is_fresh = self._is_fresh and not text
        self.held = after if found else self.held[len(text) :]
        return bool(found)

    def _leave_part(self, rest: str) -> bool:
        self._follows_part = True
        return self._switch_to(self._choose_part, "content", rest)

    def _switch_to(self, state: Any, part: str, text: str) -> bool:
        self._state, self.part, self.held, self._is_fresh = state, part, text, True
        return True


def start_of_partial_match(text: str, marker: str) -> int:
    """Where the longest end of `text` that is also a start of `marker` begins. With none, the length of `text`."""
    at = text.find(marker[0], max(0, len(text) - len(marker)))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)


def _read_calls(text: str) -> list[tuple[str, str]]:
    """Reads one call, or a list of them. It returns none unless it can read all."""
    try:
        texts = [json.dumps(each, ensure_ascii=False) for each in json.loads(text)] if text.startswith("[") else [text]
    except (ValueError, RecursionError):
        return []
    calls = [call for each in texts if (call := _read_call(each))]
    return calls if len(calls) == len(texts) else []


def _read_call(text: str) -> tuple[str, str] | None:
    """Returns the name, and the arguments as the model wrote them, so that no number loses a digit."""
    decoder = json.JSONDecoder(strict=True, parse_constant=_refuse)
    try:
        call = decoder.decode(text)
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):  # some models write them as a JSON string
            text, arguments = f'"arguments": {arguments}', decoder.decode(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            return None
        for key in _ARGUMENTS.finditer(text):
            value, end = decoder.raw_decode(text, key.end())
            if value == arguments:
                return name, text[key.end() : end]
        return name, json.dumps(arguments, ensure_ascii=False)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
