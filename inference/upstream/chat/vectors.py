"""Forwards a request to embed or rerank, a slice of its inputs at a time, so that no reply is huge."""

import base64
from typing import Any

import numpy as np

from inference.interface.backend import EngineRequest
from inference.interface.card import EMBED
from inference.interface.output import EngineOutput
from inference.upstream.errors import UpstreamError, unreadable
from inference.upstream.wire import read_count

SLICE = 64  # inputs


class VectorCalls:
    def __init__(self, request: EngineRequest) -> None:
        self._key, self._body = request.key, request.params.forwarded or {}
        self._embeds = request.params.task == EMBED
        self.path, self._field = ("/embeddings", "input") if self._embeds else ("/rerank", "documents")
        self.pieces = len(request.choices[0].pieces)
        self._tokens: int | None = None if self.pieces else 0  # None once the count of any slice is unknown

    def next_body(self) -> dict[str, Any]:
        return self._body | {self._field: self._body[self._field][self.pieces : self.pieces + SLICE]}

    def take(self, reply: dict[str, Any]) -> EngineOutput:
        count = min(SLICE, len(self._body[self._field]) - self.pieces)
        try:
            vectors, usage = self._read(reply, count), reply.get("usage") or {}
            tokens = read_count(usage.get("prompt_tokens") or usage.get("total_tokens"))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise unreadable("it does not have one result for each input") from None
        if (wanted := self._body.get("dimensions")) and vectors.shape[1] != wanted:
            raise UpstreamError(f"was asked for {wanted} dimensions, and gave {vectors.shape[1]}")
        self._tokens = self._tokens + tokens if self._tokens is not None and tokens and tokens < 2**31 else None
        self.pieces += count
        is_last = self.pieces == len(self._body[self._field])
        return EngineOutput(
            self._key,
            0,
            self.pieces - count,
            [""] * count,
            [""] * count,
            [None] * count,
            token_count=0,
            finish_reason="stop" if is_last else None,
            is_estimate=not (is_last and self._tokens),
            prompt_tokens=self._tokens if is_last else None,
            vectors=[row.tobytes() for row in vectors],
        )

    def _read(self, reply: dict[str, Any], count: int) -> np.ndarray:
        items = reply["data"] if self._embeds else reply["results"]
        by_index = {item.get("index", place if self._embeds else None): item for place, item in enumerate(items)}
        rows = [by_index[index]["embedding" if self._embeds else "relevance_score"] for index in range(count)]
        rows = [np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row for row in rows]
        vectors = np.array(rows if self._embeds else [[row] for row in rows], "<f4")
        if len(items) != count or vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
            raise ValueError
        return vectors
