"""OpenAI's replies and stream chunks for chat and for completions."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from typing import Any

from requests_app.lifecycle.pieces import OutputDelta, token_text
from requests_app.models import Request


class Format(ABC):
    reply_object: str
    chunk_object: str

    def __init__(self, request: Request, body: dict[str, Any]) -> None:
        self._head = {"id": request.public_id, "created": int(request.created_at.timestamp()), "model": request.model}
        self._public_id = request.public_id
        self._has_logprobs = body.get("logprobs") is not None and body["logprobs"] is not False
        self._has_ids = body.get("return_token_ids") is True

    def reply(self, choices: list[dict[str, Any]], usage: dict[str, Any]) -> dict[str, Any]:
        return self._head | {"object": self.reply_object, "choices": choices, "usage": usage}

    def chunk(self, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        return self._head | {"object": self.chunk_object, "choices": choices, **more}

    @abstractmethod
    def choice(self, index: int, said: OutputDelta, finish_reason: str | None) -> dict[str, Any]: ...

    @abstractmethod
    def deltas(self, index: int, said: OutputDelta, finish_reason: str | None) -> list[dict[str, Any]]: ...

    @abstractmethod
    def opening(self, index: int) -> dict[str, Any] | None:
        """The delta that starts a choice, before it has any text."""

    @abstractmethod
    def _logprobs(self, index: int, said: OutputDelta) -> dict[str, Any]: ...

    def _choice(self, index: int, said: OutputDelta, finish_reason: str | None, **content: Any) -> dict[str, Any]:
        logprobs = self._logprobs(index, said) if self._has_logprobs else None
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}
        return choice | {"token_ids": said.token_ids} if self._has_ids else choice


class ChatFormat(Format):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def choice(self, index: int, said: OutputDelta, finish_reason: str | None) -> dict[str, Any]:
        content = None if said.calls and not said.text else said.text
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None} | self._others(index, said)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(index, said, finish_reason, message=message)

    def deltas(self, index: int, said: OutputDelta, finish_reason: str | None) -> list[dict[str, Any]]:
        """Each call has a chunk to itself, and so has the finish after one. OpenAI's stream helpers rely on that."""
        if not said.calls:
            return [self._delta(index, said, finish_reason)]
        parts = [replace(said, calls=said.calls[:1]), *(OutputDelta(calls=[call]) for call in said.calls[1:])]
        found = [self._delta(index, part, None) for part in parts]
        return [*found, self._delta(index, OutputDelta(), finish_reason)] if finish_reason else found

    def _delta(self, index: int, said: OutputDelta, finish_reason: str | None) -> dict[str, Any]:
        others = self._others(index, said)
        content = {"content": said.text} if said.text or not (finish_reason or others) else {}
        return self._choice(index, said, finish_reason, delta=content | others)

    def opening(self, index: int) -> dict[str, Any]:
        return self._choice(index, OutputDelta(), None, delta={"role": "assistant", "content": ""}) | {"logprobs": None}

    def _others(self, index: int, said: OutputDelta) -> dict[str, Any]:
        """Clients are divided on what the thinking is called."""
        others: dict[str, Any] = dict.fromkeys(
            ["reasoning", "reasoning_content"] if said.reasoning else [], said.reasoning
        )
        return others | {"tool_calls": said.tool_calls(self._public_id, index)} if said.calls else others

    def _logprobs(self, index: int, said: OutputDelta) -> dict[str, Any]:
        return {"content": said.logprobs(), "refusal": None}


class CompletionFormat(Format):
    reply_object = chunk_object = "text_completion"

    def __init__(self, request: Request, body: dict[str, Any]) -> None:
        super().__init__(request, body)
        self._lengths: Counter[int] = Counter()  # by choice: the characters of the tokens that have been scored

    def choice(self, index: int, said: OutputDelta, finish_reason: str | None) -> dict[str, Any]:
        return self._choice(index, said, finish_reason, text=said.text)

    def deltas(self, index: int, said: OutputDelta, finish_reason: str | None) -> list[dict[str, Any]]:
        return [self.choice(index, said, finish_reason)]

    def opening(self, index: int) -> None:
        return None

    def _logprobs(self, index: int, said: OutputDelta) -> dict[str, Any]:
        offsets = []
        for token, _, _ in said.scores:
            offsets.append(self._lengths[index])
            self._lengths[index] += sum(not 0x80 <= ord(byte) < 0xC0 for byte in token)  # each character's first byte
        return {
            "tokens": [token_text(token) for token, _, _ in said.scores],
            "token_logprobs": [logprob for _, logprob, _ in said.scores],
            "top_logprobs": [
                None if logprob is None else {token_text(each): value for each, value in [*top, (token, logprob)]}
                for token, logprob, top in said.scores
            ],
            "text_offset": offsets,
        }
