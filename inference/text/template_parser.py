import json
from collections.abc import Callable
from typing import Any

from inference.interface.card import REASONING_FIELDS
from inference.interface.errors import SequenceError
from inference.interface.params import SamplingParams
from inference.text.parsers import Parser


class TemplateParser(Parser):
    """Uses transformers' parser, for a model whose tokenizer has a `response_template`."""

    def __init__(self, params: SamplingParams, template: dict[str, Any], prompt: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        super().__init__(params)
        self._unreleased = ""  # the text since the last that was released, with its markers
        self._started: set[str] = set()
        try:
            self._parser: Any = ResponseParser(template, prefix=prompt, tools=params.tools)
        except Exception as error:
            message = f"The model's response template cannot read this prompt ({type(error).__name__})."
            raise SequenceError("invalid_value", message) from error
        for event in self._parser.initial_events:
            self._follow(event)
            if event["type"] == "region_chunk" and event["text"].strip():  # The output continues a prefilled text.
                self._started.add(self.part)

    def _push(self, text: str) -> None:
        # When the parser raises, it loses the other events of that call. One character at a time, there are none.
        for at, character in enumerate(text):
            if self._parser is None:
                self._emit("content", text[at:])
                return
            self._unreleased += character
            self._run(self._parser.feed, character)

    def _finish(self, is_cut: bool) -> None:
        if self._parser is not None and not (is_cut and self.part == "call_text"):
            self._run(lambda: self._parser.finalize()[1])

    def _run(self, parse: Callable[..., list[dict[str, Any]]], *text: str) -> None:
        try:
            events = parse(*text)
            for event in events:
                self._follow(event)
                if event["type"] == "region_chunk":
                    self._take(event["text"])
                elif event["type"] == "region_close" and event["field"] == "tool_calls" and self._params.tools:
                    self._end_call(_calls_in(event["value"]))
        except Exception:  # a model can write anything, so what its template cannot read is content from here on
            self._end_call([])
            self._emit("content", self._unreleased)
            self._parser, self.part = None, "content"
            return
        if events and self.part != "call_text":
            chunk = events[-1].get("text")  # the start of a marker may follow it
            self._unreleased = self._unreleased.partition(chunk)[2] if chunk else ""

    def _follow(self, event: dict[str, Any]) -> None:
        field = "content" if event["type"] == "region_close" else event["field"]
        calls = field == "tool_calls" and self._params.tools
        self.part = "reasoning" if field in REASONING_FIELDS else "call_text" if calls else "content"

    def _take(self, text: str) -> None:
        if self.part != "call_text" and self.part not in self._started and (text := text.lstrip()):
            self._started.add(self.part)
        self._emit(self.part, text)


def _calls_in(value: Any) -> list[tuple[str, str]]:
    """Raises unless each call has a name, and an object as its arguments."""
    functions = [each.get("function", each) for each in (value if isinstance(value, list) else [value])]
    return [
        (str(each["name"]), json.dumps({**(each.get("arguments") or {})}, ensure_ascii=False, allow_nan=False))
        for each in functions
    ]
