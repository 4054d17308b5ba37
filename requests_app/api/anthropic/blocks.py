"""A message's content blocks, and the events that build them."""

from collections.abc import Iterator
from typing import Any

from requests_app.api import opaque
from requests_app.api.openai import shapes
from requests_app.lifecycle.outputs import Piece

Event = dict[str, Any]


class ContentBlocks:
    """Turns pieces into events. It keeps no text, so a long stream takes no memory."""

    def __init__(self, public_id: str) -> None:
        self.stop_sequence: str | None = None
        self.has_refused = False
        self.carrier = opaque.Carrier()
        self._public_id = public_id
        self._index = -1
        self._open: str | None = None  # the type of the block that is being written

    @property
    def open_text(self) -> int | None:
        """The index of the block that is being written, if it is a text."""
        return self._index if self._open == "text" else None

    def add(self, piece: Piece) -> Iterator[Event]:
        text, marks = piece[0], piece[1] or {}
        self.stop_sequence = marks.get("stop", self.stop_sequence)
        if "extra" in marks:
            self.carrier.add(marks["extra"])
        if "refusal" in marks:
            self.has_refused, text = True, text + marks["refusal"]
        if marks.get("reasoning"):
            yield from self._write("thinking", marks["reasoning"])
        if text:
            yield from self._write("text", text)
        for call in marks.get("calls", ()):
            call_id = shapes.call_id(self._public_id, 0, call).replace("call_", "toolu_", 1)
            yield from self._start({"type": "tool_use", "id": call_id, "name": call["name"], "input": {}})
            yield self._delta("input_json_delta", partial_json=call["arguments"])
            yield from self._stop()

    def close(self) -> Iterator[Event]:
        yield from self._stop()
        yield from self._carry(is_last=True)

    def _carry(self, is_last: bool = False) -> Iterator[Event]:
        """Opaque parts that came with no thinking get a block of their own."""
        if packed := self.carrier.take_packed(with_citations=is_last):
            yield from self._start({"type": "redacted_thinking", "data": packed})
            yield from self._stop()

    def _stop(self) -> Iterator[Event]:
        if self._open == "thinking":  # Clients drop thinking that has no signature.
            yield self._delta("signature_delta", signature=self.carrier.take_packed() or self._public_id)
        for found in self.carrier.take_citations() if self._open == "text" else ():
            citation = {"type": "web_search_result_location", "url": found.get("url", ""), "title": found.get("title")}
            citation |= {"cited_text": found.get("content") or "", "encrypted_index": opaque.pack(found)}
            yield self._delta("citations_delta", citation=citation)
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        if self._open != kind:
            yield from self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        yield self._delta(f"{kind}_delta", **{kind: text})

    def _start(self, block: dict[str, Any]) -> Iterator[Event]:
        yield from self._stop()
        yield from self._carry() if block["type"] in ("text", "tool_use") else ()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: Any) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}


class GatheredBlocks:
    """Puts the events together again, for a reply that is not streamed."""

    def __init__(self) -> None:
        self.content: list[dict[str, Any]] = []
        self._parts: dict[str, list[str]] = {}  # of each field of the open block

    def add(self, event: Event) -> None:
        if event["type"] == "content_block_start":
            self.content.append(event["content_block"])
        elif "citation" in event.get("delta", ()):
            self.content[-1].setdefault("citations", []).append(event["delta"]["citation"])
        elif event["type"] == "content_block_delta":
            [name] = event["delta"].keys() - {"type"}
            self._parts.setdefault(name, []).append(event["delta"][name])
        else:
            fields: dict[str, Any] = {name: "".join(parts) for name, parts in self._parts.items()}
            if "partial_json" in fields:
                fields["input"] = shapes.parsed(fields.pop("partial_json"))
            self.content[-1] |= fields
            self._parts = {}
