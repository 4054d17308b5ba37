"""Splits an assistant's turn, as it arrives, into thinking, content and tool calls."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from inference.interface.output import Marks
from inference.interface.params import SamplingParams
from inference.text import arguments, call_readers
from inference.text.call_readers import Call
from inference.text.formats import BARE, CallSyntax, ReplyFormat

SEPARATORS = " \t\r\n,;[]"  # between calls that have no tags
MOST_CLOSERS = 64  # how many closers are tried as the end of one call, since each try reads the whole call

_CALL_STARTS = ('{"name":"', '{"type":"function"')  # without white space
_BARE_NAME = re.compile(r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]*)"')
_OBJECT_START = re.compile(r"\{")
_JSON_START = re.compile(r"\[\s*\{|\{")


class OpenCall(NamedTuple):
    """A call that the model is in the middle of."""

    number: int  # It differs for each call that a parser opens.
    syntax: CallSyntax
    text: str  # what has come since the opener


class Parser(ABC):
    part = "content"  # where the next text would go: "content", "reasoning" or "call_text"
    held = ""  # text that is kept back, because it may be the start of a marker

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._calls = 0
        self._parts: dict[str, Any] = {}

    @property
    def open_call(self) -> OpenCall | None:
        return None

    def read(self, text: str, finish_reason: str | None) -> tuple[str, Marks, str | None]:
        """Returns the content that the text releases, its marks, and the finish reason as it then stands."""
        self._parts = {}
        self._push(text)
        if finish_reason and not self._has_all_calls:
            self._finish(is_cut=finish_reason != "stop")
        if self._has_all_calls or (self._calls and finish_reason == "stop"):
            finish_reason = "tool_calls"
        return self._parts.pop("content", ""), self._parts, finish_reason

    def read_unmarked(self, texts: list[str]) -> list[str] | None:
        """A quick `read` of each text, if they only continue the current `part`. Otherwise it changes nothing."""
        return None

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

    def _end_call(self, calls: list[Call]) -> None:
        """Takes the name and arguments of each complete call. An empty list means that the text was no call."""
        self._parts.pop("call_text", None)
        made = self._parts.setdefault("calls", [])
        for name, written in calls:
            if not self._has_all_calls:
                made.append({"index": self._calls, "name": name, "arguments": written})
                if origin := self._params.tool_origins.get(name):
                    made[-1]["origin"] = origin
                self._calls += 1


class MarkerParser(Parser):
    """Reads thinking in tags, and calls between a format's markers or as bare JSON (Llama 3, or a schema)."""

    def __init__(self, params: SamplingParams, reply_format: ReplyFormat) -> None:
        super().__init__(params)
        self._think_tags = reply_format.think_tags
        self._syntaxes = {syntax.opener: syntax for syntax in reply_format.syntaxes}
        self._markers = [*self._syntaxes, *reply_format.skipped] if params.tools and params.schema is None else []
        self._may_think = params.thinking == "possible"
        self._state = self._read_thinking if params.thinking == "open" else self._choose_part
        self._is_fresh = True  # nothing of the current part has been emitted
        self._follows_part = False  # thinking or a call has come before
        self._syntax = BARE
        self._call = ""  # the text of the current call, with its opener
        self._call_emitted = self._closers_tried = self._opened = 0
        self.part = "reasoning" if params.thinking == "open" else "content"

    @property
    def open_call(self) -> OpenCall | None:
        if self._state == self._read_tagged:
            return OpenCall(self._opened, self._syntax, self._call[len(self._syntax.opener) :])
        # Bare JSON may be content, until it names a tool.
        named = self._state == self._read_bare and _BARE_NAME.search(self._call, 0, 400)
        if named and named[1] in self._parameters:
            return OpenCall(self._opened, BARE, self._call[named.start(1) :])
        return None

    def read_unmarked(self, texts: list[str]) -> list[str] | None:
        if (markers := self._awaited_markers) is None or self._has_all_calls:
            return None
        held, whole = self.held, self.held + "".join(texts)
        if not markers:
            return None if held else texts
        if self._is_fresh or any(marker[0] in whole for marker in markers):
            return None
        released = []
        for text in texts:  # White space is kept back, because it is dropped before a marker.
            released.append((text := held + text).rstrip())
            held = text[len(released[-1]) :]
        self.held = held
        return released

    @property
    def _awaited_markers(self) -> Sequence[str] | None:
        """The markers that would end the thinking or the content that is being read."""
        if self._state == self._read_thinking:
            return self._think_tags[1:]
        return self._content_markers if self._state == self._read_content else None

    @property
    def _content_markers(self) -> Sequence[str]:
        return self._markers

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return {tool["function"]["name"]: tool["function"].get("parameters") for tool in self._params.tools}

    def _push(self, text: str) -> None:
        self.held += text
        while self._state():
            pass

    def _finish(self, is_cut: bool) -> None:
        if self._state not in (self._read_tagged, self._read_bare):
            part = "content" if self.part == "call_text" and not is_cut else self.part
            self._emit(part, self.held.rstrip() if self._follows_part else self.held)
        elif not is_cut:
            calls = [] if self._syntax is BARE else self._read_calls(len(self._call))  # Models often omit the closer.
            self._end_call(calls)
            self._emit("content", "" if calls else self._call)

    # These methods are the states. Each consumes what it can of the held text, and returns whether the state changed.

    def _choose_part(self) -> bool:
        """Finds out which part comes next: at the start, and after thinking or a call."""
        if self._follows_part:
            self.held = self._after_separators(self.held) if self._calls else self.held.lstrip()
        text = self.held.lstrip()
        opener, tools = self._think_tags[0], self._params.tools
        if self._may_think and text.startswith(opener):
            self._may_think = False
            return self._switch_to(self._read_thinking, "reasoning", text[len(opener) :])
        if self._params.schema is not None and not self._calls and not text.startswith("["):
            tools = []  # under a schema calls come in a list, so this is content
        bare = "".join(text[:200].removeprefix("[").split())
        if tools and bare.startswith(_CALL_STARTS):
            return self._open(BARE, text)
        if not text or (self._may_think and opener.startswith(text)):
            return False
        if tools and len(text) < 200 and any(start.startswith(bare) for start in _CALL_STARTS):
            self.part = "call_text" if self._calls or self._params.must_call else "content"
            return False
        if any(marker.startswith(text) and marker != text for marker in self._markers):
            self.part = "call_text" if self._calls else "content"
            return False
        self._may_think = False
        return self._switch_to(self._read_content, "content", self.held)

    def _read_thinking(self) -> bool:
        if self._is_fresh:
            self.held = self.held.lstrip()
        return bool(self._emit_until(self._think_tags[1:])) and self._leave_part(self.held)

    def _read_content(self) -> bool:
        if not self._markers:
            self._emit("content", self.held)
            self.held = ""
            return False
        if not (marker := self._emit_until(self._markers)):
            return False
        return (
            self._open(self._syntaxes[marker], self.held) if marker in self._syntaxes else self._leave_part(self.held)
        )

    def _read_tagged(self) -> bool:
        new, closer = self._take_call_text(), self._syntax.closer
        if closer is None:
            end = self._end_of_json(new, _JSON_START)
            return end is not None and self._close(end, end)
        end = max(new - len(closer), len(self._syntax.opener) - 1)
        while (end := self._call.find(closer, end + 1)) >= 0:  # the closer may stand inside a string
            if self._close(end, end + len(closer)):
                return True
        return False

    def _read_bare(self) -> bool:
        if (end := self._end_of_json(self._take_call_text(), _OBJECT_START)) is None:
            return False
        call = call_readers.read_object(self._call[self._call.index("{") : end])
        if call and call[0] in self._parameters:
            self._end_call([call])
            return self._leave_part(self._call[end:])
        self._end_call([])
        return self._switch_to(self._read_content, "content", self._call)

    def _open(self, syntax: CallSyntax, text: str) -> bool:
        self._syntax, self._call, self._call_emitted, self._closers_tried = syntax, syntax.opener, 0, 0
        self._opened += 1
        return self._switch_to(self._read_bare if syntax is BARE else self._read_tagged, "call_text", text)

    def _close(self, end: int, after: int) -> bool:
        """Ends the call, if its text up to `end` can be read."""
        self._closers_tried += 1
        if self._closers_tried > MOST_CLOSERS or not (calls := self._read_calls(end)):
            return False
        self._end_call(calls)
        return self._leave_part(self._call[after:])

    def _read_calls(self, end: int) -> list[Call]:
        return self._syntax.read(self._call[len(self._syntax.opener) : end], self._as_json)

    def _as_json(self, tool: str, name: str, text: str) -> str:
        is_held = bool((self._params.call_schemas or {}).get(tool))
        return arguments.as_json(text, name, self._parameters.get(tool), is_held)

    def _end_of_json(self, new: int, start: re.Pattern[str]) -> int | None:
        """Where the call's first JSON value ends, if the text from `new` on may have completed it."""
        added = self._call[new:]
        if ("}" not in added and "]" not in added) or not (found := start.search(self._call)):
            return None
        try:
            return json.JSONDecoder().raw_decode(self._call, found.start())[1]
        except (ValueError, RecursionError):
            return None

    def _after_separators(self, text: str) -> str:
        """Skips the separators between calls, but not one that starts a marker, as in `[TOOL_CALLS]`."""
        for at in range(len(text) - len(text.lstrip(SEPARATORS))):
            if any(marker.startswith(text[at : at + len(marker)]) for marker in self._markers):
                return text[at:]
        return text.lstrip(SEPARATORS)

    def _take_call_text(self) -> int:
        """Moves the held text into the call. Returns where in the call it starts."""
        before, self._call, self.held = len(self._call), self._call + self.held, ""
        self._emit("call_text", self._call[self._call_emitted :])
        self._call_emitted = len(self._call)
        return before

    def _emit_until(self, markers: Sequence[str]) -> str | None:
        """Emits the text before the first marker, less trailing white space. Returns the marker, if one has come."""
        held = self.held
        end, found = min(((at, marker) for marker in markers if (at := held.find(marker)) >= 0), default=(0, None))
        if found is None:
            end = min(start_of_partial_match(held, marker) for marker in markers)
        text = held[:end].rstrip()
        self._emit(self.part, text)
        self._is_fresh = self._is_fresh and not text
        self.held = held[end + len(found) :] if found else held[len(text) :]
        return found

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
