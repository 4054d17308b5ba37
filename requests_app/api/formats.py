"""OpenAI's replies and stream chunks for the two generation routes."""

from abc import ABC, abstractmethod
from typing import Any

from requests_app.models import Request


class Format(ABC):
    reply_object: str
    chunk_object: str

    def __init__(self, request: Request) -> None:
        self._head = {"id": request.public_id, "created": int(request.created_at.timestamp()), "model": request.model}

    def reply(self, choices: list[dict[str, Any]], usage: dict[str, int]) -> dict[str, Any]:
        return self._head | {"object": self.reply_object, "choices": choices, "usage": usage}

    def chunk(self, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        return self._head | {"object": self.chunk_object, "choices": choices, **more}

    @abstractmethod
    def choice(self, index: int, text: str, finish_reason: str | None) -> dict[str, Any]: ...

    @abstractmethod
    def delta(self, index: int, text: str, finish_reason: str | None) -> dict[str, Any]: ...

    @abstractmethod
    def opening(self, index: int) -> dict[str, Any] | None:
        """The delta that starts a choice, before it has any text."""


class ChatFormat(Format):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def choice(self, index: int, text: str, finish_reason: str | None) -> dict[str, Any]:
        return _choice(index, finish_reason, message={"role": "assistant", "content": text, "refusal": None})

    def delta(self, index: int, text: str, finish_reason: str | None) -> dict[str, Any]:
        return _choice(index, finish_reason, delta={"content": text} if text or not finish_reason else {})

    def opening(self, index: int) -> dict[str, Any]:
        return _choice(index, None, delta={"role": "assistant", "content": ""})


class CompletionFormat(Format):
    reply_object = chunk_object = "text_completion"

    def choice(self, index: int, text: str, finish_reason: str | None) -> dict[str, Any]:
        return _choice(index, finish_reason, text=text)

    delta = choice

    def opening(self, index: int) -> None:
        return None


def _choice(index: int, finish_reason: str | None, **content: Any) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
