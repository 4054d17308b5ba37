"""/v1/messages: its protocol and its routes."""

import secrets
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from rest_framework.response import Response

from requests_app.admission import catalog
from requests_app.admission.counting import chat_tokens
from requests_app.admission.forwarding import estimate_tokens
from requests_app.admission.requests import GenerationRequest, RequestContext
from requests_app.api.anthropic.blocks import ContentBlocks, GatheredBlocks
from requests_app.api.anthropic.bodies import CountTokensBody, MessageBody, MessageOptions
from requests_app.api.base import ApiView, GenerationView
from requests_app.api.event_streams import build, size_of
from requests_app.api.protocol import Json, Protocol
from requests_app.api.schemas import BOOLEAN, EVENTS, HELLO, INTEGER, named, obj, operation
from requests_app.core import limits
from requests_app.core.errors import CODES
from requests_app.lifecycle.outputs import Piece
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.streaming.broker import ChoiceUpdate, FinalState, Subscription

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}


class MessagesProtocol(Protocol):
    endpoint = Request.Endpoint.MESSAGES
    id_headers = ("X-Request-Id", "Request-Id")

    @staticmethod
    def encode_error(error: Json) -> Json:
        kind = _ERROR_TYPES.get(CODES[error["code"]][0], "invalid_request_error")
        # Claude Code shortens its history when it reads these words.
        start = "prompt is too long: " if error["code"] == "context_length_exceeded" else ""
        return {"type": "error", "error": error | {"type": kind, "message": start + error["message"]}}

    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        context = context.with_body(body, f"msg_{secrets.token_hex(12)}", self.endpoint)
        metadata = body.get("metadata") if isinstance(body, dict) else None
        user = metadata.get("user_id") if isinstance(metadata, dict) else None
        return replace(context, claimed_end_user=user[: limits.NAME_LENGTH]) if user and type(user) is str else context

    def parse(self, context: RequestContext) -> GenerationRequest:
        self.streams = MessageOptions.read(context.body).stream
        self._max_tokens = context.body.get("max_tokens")
        return MessageBody.read(context.body).translate(context)

    def begin(self, request: Request) -> list[str]:
        self._blocks = ContentBlocks(request.public_id)
        return _frames([{"type": "message_start", "message": _message(request)}, {"type": "ping"}])

    def encode(self, subscription: Subscription, updates: list[ChoiceUpdate]) -> list[str]:
        frames = _frames(self._events(updates))
        self.around_text = _around_text(self._blocks.open_text) if self._blocks.open_text is not None else None
        return frames

    def keep_alive(self) -> list[str]:
        return _frames([{"type": "ping"}])

    def finish(self, subscription: Subscription) -> list[str]:
        final = subscription.result()
        delta = self._blocks.carrier.shown() | self._ending(final)
        ending = {"type": "message_delta", "delta": delta, "usage": _usage(final)}
        last = self.encode_error(final.error) if final.error else {"type": "message_stop"}
        return _frames([*self._blocks.close(), ending, last])

    async def reply(self, request: Request, subscription: Subscription) -> Json:
        self._blocks, gathered = ContentBlocks(request.public_id), GatheredBlocks()

        def gather(events: Iterable[Json]) -> None:
            for event in events:
                gathered.add(event)

        async for updates in subscription.updates():
            await build(size_of(updates), gather, self._events(updates))
        gather(self._blocks.close())
        final = subscription.result()
        message = self._blocks.carrier.shown() | _message(request) | self._ending(final)
        return message | {"content": gathered.content, "usage": _usage(final)}

    def _events(self, updates: list[ChoiceUpdate]) -> Iterable[Json]:
        """A warm-up has no content, even from a chat upstream."""
        return (event for piece in _pieces(updates) if self._max_tokens for event in self._blocks.add(piece))

    def _ending(self, final: FinalState) -> Json:
        """An error has no stop reason, so that no client takes the message for a whole one."""
        [reason] = final.finish_reasons
        reason = None if final.error else _STOP_REASONS.get(reason or "", reason)
        if reason == "max_tokens" and type(self._max_tokens) is int and final.completion_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        if reason == "end_turn" and self._blocks.has_refused:
            reason = "refusal"
        if reason == "end_turn" and self._blocks.stop_sequence:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._blocks.stop_sequence}
        return {"stop_reason": reason, "stop_sequence": None}


@operation("message", "Create a message", named("Message"), MessageBody, HELLO, streams=EVENTS, admits=True)
class MessagesView(GenerationView):
    protocol = MessagesProtocol


class CountTokensView(ApiView):
    protocol = MessagesProtocol
    ends_with_client = True

    @operation(
        "count_tokens",
        "Count a message's prompt tokens",
        obj({"counts_estimated": BOOLEAN}, input_tokens=INTEGER),
        CountTokensBody,
        HELLO,
    )
    def post(self, request: Any) -> Response:
        body = CountTokensBody.read(self.read_body())
        chat, model = body.chat(), catalog.resolve(body.model or None)
        if model.card.forwards:
            return Response({"input_tokens": estimate_tokens(chat), "counts_estimated": True})
        encoder = model.encoder
        tools = [] if chat.tool_choice.mode == "none" else chat.tools.for_template
        most = max(limits.TOKENIZED_LENGTH, 8 * encoder.card.max_length)
        return Response({"input_tokens": len(chat_tokens(chat, tools, encoder, self.caller, most))})


def _message(request: Request) -> Json:
    """How much of the prompt is in the cache is known only once the request runs, so the last event has that."""
    usage = {"input_tokens": request.prompt_tokens, "output_tokens": 0}
    return {
        **{"id": request.public_id, "type": "message", "role": "assistant", "model": request.model, "content": []},
        **{"stop_reason": None, "stop_sequence": None},
        "usage": usage | {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0},
    }


def _usage(final: FinalState) -> Json:
    """Anthropic's `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": final.prompt_tokens - final.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": final.cached_tokens,
        "output_tokens": final.completion_tokens,
        "output_tokens_details": {"thinking_tokens": final.reasoning_tokens},
    }


def _pieces(updates: list[ChoiceUpdate]) -> Iterable[Piece]:
    """Joins each run of plain text, so that it takes one event."""
    for is_marked, run in groupby((piece for update in updates for piece in update.pieces), lambda p: bool(p[1])):
        pieces = list(run)
        yield from pieces if is_marked else [("".join(text for text, _ in pieces), None)]


@lru_cache(maxsize=64)
def _around_text(index: int) -> tuple[bytes, bytes]:
    [frame] = _frames([{"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": ""}}])
    before, _, after = frame.rpartition('""')
    return before.encode(), after.encode()


def _frames(events: Iterable[Json]) -> list[str]:
    return [f"event: {event['type']}\ndata: {compact_json(event)}\n\n" for event in events]
