"""Turns the chunks of an upstream's chat completion into the pieces of one choice."""

from typing import Any, NamedTuple

from inference.interface.backend import EngineRequest
from inference.interface.output import Check, EngineOutput, Marks
from inference.interface.params import ANSWER
from inference.upstream.chat.apis import ChatApi
from inference.upstream.chat.deltas import Deltas
from inference.upstream.chat.drafts import Draft
from inference.upstream.chat.usage import Usage, find_cut, prompt_texts, read_usage, usage_in
from inference.upstream.errors import UpstreamError, UpstreamLostError, unreadable
from inference.upstream.events import Event
from inference.upstream.wire import optional, read_logprobs

TOKEN_CHARACTERS = 4  # for an estimate
REASONS = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"], "stop"),
    **dict.fromkeys(["tool_calls", "tool_call", "tool_use", "function_call"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "model_length", "model_context_window_exceeded"], "length"),
    **dict.fromkeys(["content_filter", "content_filtered", "safety", "refusal", "sensitive"], "content_filter"),
    **dict.fromkeys(["recitation", "prohibited_content", "blocklist", "spii"], "content_filter"),
}


class Ending(NamedTuple):
    reason: str
    marks: Marks
    checks: list[Check]  # they must pass before the last piece is made


class ChatReply:
    """Tool calls and the finish reason wait for the end of the stream, since the counts come after them."""

    def __init__(self, request: EngineRequest, index: int, api: ChatApi, draft: Draft) -> None:
        self._request, self._params, self._index, self._api, self._draft = request, request.params, index, api, draft
        self.pieces = 0
        self.reason: str | None = None  # as the upstream gave it
        self.usage: Usage | None = None
        self._deltas, self._has_choice, self._has_refusal = Deltas(), False, False
        self._stop: str | None = None
        self._answer: list[str] = []
        self._early: list[Marks] = []  # extras that came before any output. A call with only those can still be put off
        self._counts: dict[str, Any] = {}
        self.tokens = self._reasoning_tokens = 0
        self._is_counted = False  # the upstream's count covers all of the output so far

    def take(self, event: Event) -> list[EngineOutput]:
        """Raises UpstreamError if a field has the wrong shape, so that nothing of that shape is stored."""
        usage = self.usage
        try:
            event = self._api.read_chunk(event)
            choice = (event.get("choices") or [{}])[0]
            text, marks = self._deltas.take(event, choice)
            if logprobs := read_logprobs(choice.get("logprobs") or {}) if self._params.top_logprobs is not None else []:
                marks["logprobs"] = [(token, p, top[: self._params.top_logprobs]) for token, p, top in logprobs]
            self.reason = optional(str, choice.get("finish_reason")) or self.reason
            if (stop := choice.get("stop_reason") or choice.get("matched_stop")) in self._params.stop:
                self._stop = stop
            length = len(text) + sum(len(marks.get(name, "")) for name in ("reasoning", "call_text", "refusal"))
            count = max(1, length // TOKEN_CHARACTERS - 1) if length or logprobs else 0
            self._count(count, usage_in(event, choice))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise unreadable("a chunk has the wrong shape") from None
        self._has_choice, self._has_refusal = self._has_choice or bool(choice), self._has_refusal or "refusal" in marks
        self._answer += [text] if ANSWER in self._params.checked_schemas else []
        # An abort may come before the next text, so counts that come in the middle are stored at once.
        has_new_counts = self.usage != usage and self.reason is None
        if count or (self.pieces and (marks or has_new_counts)):
            return self._pieces(text, marks, count if "reasoning" in marks else 0)
        self._early += [marks] if marks else []
        return []

    def end(self, is_done: bool) -> Ending:
        """`is_done`: the upstream has said that nothing follows, which some do in place of a finish reason."""
        if self.reason is None and not (is_done and self._has_choice):
            raise UpstreamLostError("ended a stream with no finish reason")
        if cut := self.usage and find_cut(self._draft.body, prompt_texts(self._draft.body), self.usage.prompt):
            raise cut
        params = self._params
        given = self.reason or ("length" if self.tokens >= (params.max_tokens or 2**31) else "stop")
        if not (reason := REASONS.get(given.lower().partition(":")[0])):
            raise UpstreamError(f"ended its output for the reason: {given[:80]}")
        most = 0 if reason != "stop" else None if params.parallel_tool_calls else 1  # a cut output has no calls
        calls = self._deltas.calls.whole(most, params.tool_origins, self._deltas.has_opaque_parts)
        is_answer = reason == "stop" and not calls and not self._has_refusal
        if is_answer and params.must_call:
            raise UpstreamError("wrote no tool call, although one is required")
        answers = [(call["name"], call["arguments"]) for call in calls] + [(ANSWER, "".join(self._answer))] * is_answer
        schemas, owner = params.checked_schemas, self._request.owner
        may_be_cut = bool(params.stop)  # most servers do not say whether a stop string ended the output
        checks = [Check(schemas[n], text, may_be_cut and n == ANSWER, owner) for n, text in answers if n in schemas]
        marks: Marks = {"calls": calls} if calls else {"stop": self._stop} if self._stop else {}
        return Ending("tool_calls" if calls else reason, marks, checks)

    def last_pieces(self, ending: Ending | None = None) -> list[EngineOutput]:
        """The choice's last pieces, which have the final counts. With no ending, the choice is about to fail."""
        counted = self.usage and self.usage.reasoning
        reasoning = min(counted or self._reasoning_tokens, self.tokens)
        outputs = self._pieces("", ending.marks if ending else {}, reasoning - self._reasoning_tokens)
        outputs[-1].finish_reason = ending.reason if ending else None
        return outputs

    def _count(self, estimate: int, counts: dict[str, Any]) -> None:
        """Some servers count the prompt in their first chunk, and the output in their last."""
        self.tokens, self._is_counted = self.tokens + estimate, self._is_counted and not estimate
        self._counts |= counts
        if counts and (usage := read_usage(self._counts)):
            self.usage = usage
            if usage.completion or not self.tokens:
                self.tokens, self._is_counted = usage.completion, True

    def _pieces(self, text: str, marks: Marks, reasoning_tokens: int) -> list[EngineOutput]:
        early, self._early = self._early, []
        self._reasoning_tokens += reasoning_tokens
        return [*(self._piece("", each, 0) for each in early), self._piece(text, marks, reasoning_tokens)]

    def _piece(self, text: str, marks: Marks, reasoning_tokens: int) -> EngineOutput:
        self.pieces += 1
        return EngineOutput(
            self._request.key,
            self._index,
            self.pieces - 1,
            [""],  # no later attempt replays it
            [text],
            [marks or None],
            self.tokens,
            cached_tokens=self.usage.cached if self.usage else 0,
            is_estimate=not self._is_counted,
            reasoning_tokens=reasoning_tokens,
            prompt_tokens=self.usage.prompt if self.usage else None,
            hides_cached=bool(self._request.cache_scope) and not self._draft.is_isolated,
            omitted_fields=() if self.pieces > 1 else tuple(each[:64] for each in sorted(self._draft.omitted)[:32]),
        )
