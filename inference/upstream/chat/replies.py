"""Turns the chunks of an upstream's /v1/chat/completions into the pieces of one choice."""

import json
from dataclasses import dataclass, field
from typing import Any

from inference.interface.backend import EngineRequest
from inference.interface.output import Check, EngineOutput, Marks
from inference.interface.params import ANSWER
from inference.upstream.errors import UpstreamError, UpstreamLostError, unreadable
from inference.upstream.events import Event
from inference.upstream.wire import optional, read_count, read_logprobs

TOKEN_CHARACTERS = 4  # for an estimate
REASONS = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "model_length"], "length"),
    "content_filter": "content_filter",
}


@dataclass
class _Call:
    id: Any
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ChatReply:
    """Tool calls and the finish reason wait for the end of the stream, since the counts come after them."""

    def __init__(self, request: EngineRequest, index: int) -> None:
        self._request, self._params, self._index = request, request.params, index
        self.pieces = 0
        self.reason: str | None = None  # as the upstream gave it
        self._stop: str | None = None
        self._answer: list[str] = []
        self._calls: list[_Call] = []
        self._open_calls: dict[Any, _Call] = {}  # by the upstream's index
        self._tokens = self._reasoning_tokens = self._cached_tokens = 0
        self._prompt_tokens: int | None = None
        self._counted_reasoning: int | None = None
        self._is_counted = False  # the upstream's count covers all of the output so far

    def take(self, event: Event) -> EngineOutput | None:
        """Raises UpstreamError if a field has the wrong shape, so that nothing of that shape is stored."""
        try:
            choice = (event.get("choices") or [{}])[0]
            text, marks = self._read_delta(choice.get("delta") or {})
            if logprobs := read_logprobs(choice.get("logprobs") or {}) if self._params.top_logprobs is not None else []:
                marks["logprobs"] = [(token, p, top[: self._params.top_logprobs]) for token, p, top in logprobs]
            self.reason = optional(str, choice.get("finish_reason")) or self.reason
            if (stop := choice.get("stop_reason") or choice.get("matched_stop")) in self._params.stop:
                self._stop = stop
            length = len(text) + len(marks.get("reasoning", "")) + len(marks.get("call_text", ""))
            count = max(1, length // TOKEN_CHARACTERS - 1) if text or marks else 0
            self._tokens, self._is_counted = self._tokens + count, self._is_counted and not count
            self._read_usage(event.get("usage") or {})
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise unreadable("a chunk has the wrong shape") from None
        return self._piece(text, marks, count if "reasoning" in marks else 0) if count else None

    def finish(self) -> EngineOutput:
        """The last piece. Run its `checks` before it is stored."""
        if self.reason is None:
            raise UpstreamLostError("ended a stream with no finish reason")
        if not (reason := REASONS.get(self.reason)):
            raise UpstreamError(f"ended its output for the reason: {self.reason[:40]}")
        calls = self._whole_calls(is_cut=reason != "stop")
        if reason == "stop" and self._params.must_call and not calls:
            raise UpstreamError("wrote no tool call, although one is required")
        marks: Marks = {"calls": calls} if calls else {"stop": self._stop} if self._stop else {}
        reasoning = self._reasoning_tokens if self._counted_reasoning is None else self._counted_reasoning
        output = self._piece("", marks, min(reasoning, self._tokens) - self._reasoning_tokens)
        output.finish_reason = "tool_calls" if calls and reason == "stop" else reason
        answers = [(call["name"], call["arguments"]) for call in calls]
        answers += [(ANSWER, "".join(self._answer))] if output.finish_reason == "stop" else []
        schemas, owner = self._params.checked_schemas, self._request.owner
        may_be_cut = bool(self._params.stop)  # most servers do not say whether a stop string ended the output
        output.checks = [
            Check(schemas[n], text, may_be_cut and n == ANSWER, owner) for n, text in answers if n in schemas
        ]
        return output

    def _read_delta(self, delta: dict[str, Any]) -> tuple[str, Marks]:
        text = optional(str, delta.get("content") or delta.get("refusal")) or ""
        if ANSWER in self._params.checked_schemas:
            self._answer.append(text)
        reasoning = optional(str, delta.get("reasoning_content") or delta.get("reasoning"))
        call_text = "".join(map(self._read_call, delta.get("tool_calls") or ()))
        return text, {name: value for name, value in (("reasoning", reasoning), ("call_text", call_text)) if value}

    def _read_call(self, part: dict[str, Any]) -> str:
        """Some servers give every call the index 0, or none, and tell them apart only by their ids."""
        call, function = self._open_calls.get(part.get("index")), part.get("function") or {}
        name, arguments = optional(str, function.get("name")) or "", function.get("arguments") or ""
        if call is None or (name and call.name and part.get("id") not in (None, "", call.id)):
            self._calls.append(call := _Call(part.get("id")))
            self._open_calls[part.get("index")] = call
        name = "" if name == call.name else name  # some servers repeat it in every chunk
        call.name += name
        call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        return name + call.arguments[-1]

    def _read_usage(self, usage: dict[str, Any]) -> None:
        prompt, completion = (read_count(usage.get(name)) for name in ("prompt_tokens", "completion_tokens"))
        if not prompt or completion is None:  # some servers fill every chunk's usage with zeros
            return
        if max(prompt, completion) >= 2**31:
            raise ValueError
        self._prompt_tokens, self._tokens, self._is_counted = prompt, completion, True
        cached = read_count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        self._cached_tokens = min(cached or 0, prompt)
        self._counted_reasoning = read_count((usage.get("completion_tokens_details") or {}).get("reasoning_tokens"))

    def _whole_calls(self, is_cut: bool) -> list[dict[str, Any]]:
        """An output that was cut short has no calls. Their text stays in the record."""
        whole = []
        for index, call in enumerate([] if is_cut else self._calls[: None if self._params.parallel_tool_calls else 1]):
            arguments = "".join(call.arguments).strip() or "{}"
            if not (call.name and _is_object(arguments)):
                raise UpstreamError("wrote a tool call that has no name, or whose arguments are not a JSON object")
            origin = {"origin": self._params.tool_origins[call.name]} if call.name in self._params.tool_origins else {}
            whole.append({"index": index, "name": call.name, "arguments": arguments} | origin)
        return whole

    def _piece(self, text: str, marks: Marks, reasoning_tokens: int) -> EngineOutput:
        self.pieces += 1
        self._reasoning_tokens += reasoning_tokens
        return EngineOutput(
            self._request.key,
            self._index,
            self.pieces - 1,
            [""],  # no later attempt replays it
            [text],
            [marks or None],
            self._tokens,
            cached_tokens=self._cached_tokens,
            is_estimate=not self._is_counted,
            reasoning_tokens=reasoning_tokens,
            prompt_tokens=self._prompt_tokens,
        )


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
