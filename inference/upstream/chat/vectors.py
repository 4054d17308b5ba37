"""Forwards a request to embed or rerank, a slice of its inputs at a time, so that no reply is huge."""

import base64
from typing import Any

import numpy as np

from inference.interface.backend import EngineRequest
from inference.interface.card import EMBED
from inference.interface.output import EngineOutput
from inference.upstream.chat.apis import ChatApi
from inference.upstream.chat.usage import find_cut
from inference.upstream.errors import UpstreamError, unreadable
from inference.upstream.wire import read_count

SLICE = 64  # inputs


class VectorCalls:
    def __init__(self, request: EngineRequest, api: ChatApi) -> None:
        self._key, self._body, self._api = request.key, request.params.forwarded or {}, api
        self._embeds = request.params.task == EMBED
        self.route, self._field = (api.embed_route, "input") if self._embeds else (api.rerank_route, "documents")
        self.pieces = len(request.choices[0].pieces)
        self._tokens: int | None = None if self.pieces else 0  # None once the count of any slice is unknown

    def next_body(self) -> dict[str, Any]:
        return self._body | {self._field: self._body[self._field][self.pieces : self.pieces + SLICE]}

    def take(self, reply: dict[str, Any], sent: dict[str, Any]) -> tuple[EngineOutput, UpstreamError | None]:
        """Results that are wrong have been billed too. So they come with their counts, and an error to fail with."""
        inputs = self.next_body()[self._field]
        try:
            reply = self._api.read_vectors(reply) if self._embeds else reply
            vectors, usage = self._read(reply, len(inputs)), reply.get("usage") or {}
            tokens = read_count(usage.get("prompt_tokens") or usage.get("total_tokens"))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise unreadable("it does not have one result for each input") from None
        self._tokens = self._tokens + tokens if self._tokens is not None and tokens and tokens < 2**31 else None
        error = find_cut(sent, inputs, tokens) if tokens else None
        if (wanted := self._body.get("dimensions")) and vectors.shape[1] != wanted:
            error = UpstreamError(f"was asked for {wanted} dimensions, and gave {vectors.shape[1]}")
        self.pieces += len(inputs)
        is_last = bool(error) or self.pieces == len(self._body[self._field])
        output = EngineOutput(
            self._key,
            0,
            self.pieces - len(inputs),
            [""] * len(inputs),
            [""] * len(inputs),
            [None] * len(inputs),
            token_count=0,
            finish_reason="stop" if is_last and not error else None,
            is_estimate=not (is_last and self._tokens),
            prompt_tokens=self._tokens,
            vectors=[row.tobytes() for row in vectors],
        )
        return output, error

    def _read(self, reply: dict[str, Any], count: int) -> np.ndarray:
        items = reply["results"] if "results" in reply else reply["data"]
        by_index = {item.get("index", place if self._embeds else None): item for place, item in enumerate(items)}
        name = "embedding" if self._embeds else "relevance_score" if "relevance_score" in items[0] else "score"
        rows = [by_index[index][name] for index in range(count)]
        rows = [np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row for row in rows]
        vectors = np.array(rows if self._embeds else [[row] for row in rows], "<f4")
        if len(items) != count or vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
            raise ValueError
        return vectors
