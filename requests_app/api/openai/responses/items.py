"""A response's output items, and the events that build them."""

import re
import secrets
from collections.abc import Iterator
from typing import Any

from inference.interface.output import Logprob
from requests_app.api.opaque import Carrier
from requests_app.api.openai import shapes
from requests_app.api.openai.tools import SEARCH, custom_input
from requests_app.lifecycle.outputs import OutputDelta, Piece

Item = dict[str, Any]
Event = dict[str, Any]

KEPT_LOGPROBS = 5000  # alternatives included. `stored_logprobs` reads any more from the database
PLACEHOLDER = f"logprobs-{secrets.token_hex(16)}"  # No client sees it, so no body or output can have it.

_ID = re.compile(r"(?:msg|rs|fc)_([0-9a-f]{24})_[0-9]+")


def response_of(item_id: Any) -> str | None:
    """The id of the response that an item's id comes from."""
    found = _ID.fullmatch(item_id) if isinstance(item_id, str) else None
    return f"resp_{found[1]}" if found else None


def as_list(sent: Any) -> list[Any]:
    """The items of a valid `input`."""
    return [{"role": "user", "content": sent}] if isinstance(sent, str) else sent or []


def is_reference(item: Item) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item and "id" in item)


class OutputItems:
    """Builds the items one piece at a time, so that the events are the same however the pieces were batched."""

    def __init__(self, public_id: str) -> None:
        self._public_id = public_id
        self._done: list[Item] = []
        self._open: str | None = None  # what is being written: "message", "refusal" or "reasoning"
        self._texts: list[str] = []
        self._logprobs: list[dict[str, Any]] = []
        self._logprob_count = 0  # of the open item, whether they are kept or not
        self._room = KEPT_LOGPROBS
        self._unsent: list[Logprob] = []  # of the tokens that have produced no text yet
        self._annotations: list[dict[str, Any]] = []
        self.carrier = Carrier()

    def so_far(self) -> list[Item]:
        return [*self._done, *([self._item("in_progress", [self._part()])] if self._open else [])]

    def add(self, piece: Piece) -> Iterator[Event]:
        output = OutputDelta.of([piece])
        if not (output.reasoning or output.calls or output.call_text or output.refusal):
            self._unsent += output.logprobs
        for extra in output.extras:
            self.carrier.add(extra)
        if output.reasoning:
            yield from self._write("reasoning", output.reasoning)
        if output.text:
            yield from self._write("message", output.text)
        if output.refusal:
            yield from self._write("refusal", output.refusal)
        for call in output.calls:
            yield from self._close("completed")
            yield from self._carry()
            yield from self._call(call)

    def add_plain(self, texts: list[str]) -> Event | None:
        """If the texts only continue a message, it adds them, and returns the event for each with an empty `delta`."""
        if self._open != "message" or self._unsent:
            return None
        self._texts += texts
        return self._text_event("delta", [], delta="")

    def end(self, is_complete: bool) -> Iterator[Event]:
        if is_complete and not self._done and not self._open:
            yield from self._start("message")
        yield from self._close("completed" if is_complete else "incomplete")
        yield from self._carry(is_last=True)

    def _carry(self, is_last: bool = False) -> Iterator[Event]:
        """Opaque parts that came with no thinking get an item of their own."""
        if packed := self.carrier.take_packed(with_citations=is_last):
            item = {"id": self._id("reasoning"), "type": "reasoning", "summary": [], "content": []}
            yield self._event("output_item.added", item=item | {"status": "in_progress"})
            yield from self._finish(item | {"status": "completed", "encrypted_content": packed})

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        if self._open != kind:
            yield from self._close("completed")
            yield from self._carry() if kind != "reasoning" else ()
            yield from self._start(kind)
        logprobs, self._unsent = shapes.logprobs(self._unsent), []
        self._texts.append(text)
        self._logprob_count += len(logprobs)
        self._room -= sum(1 + len(each["top_logprobs"]) for each in logprobs)
        self._logprobs += logprobs if self._room >= 0 else []
        yield self._text_event("delta", logprobs, delta=text)

    def _start(self, kind: str) -> Iterator[Event]:
        self._open, self._texts, self._logprobs, self._logprob_count = kind, [], [], 0
        self._annotations = []
        yield self._event("output_item.added", item=self._item("in_progress", []))
        yield self._event("content_part.added", item_id=self._id(), content_index=0, part=self._part())

    def _close(self, status: str) -> Iterator[Event]:
        if not self._open:
            return
        for citation in self.carrier.take_citations() if self._open == "message" else ():
            annotation = citation | {"type": "url_citation"}
            place = {"item_id": self._id(), "content_index": 0, "annotation_index": len(self._annotations)}
            self._annotations.append(annotation)
            yield self._event("output_text.annotation.added", **place, annotation=annotation)
        part, field = self._part(), "refusal" if self._open == "refusal" else "text"
        yield self._text_event("done", part.get("logprobs"), **{field: part[field]})
        yield self._event("content_part.done", item_id=self._id(), content_index=0, part=part)
        packed = self._open == "reasoning" and self.carrier.take_packed()
        yield from self._finish(self._item(status, [part]) | ({"encrypted_content": packed} if packed else {}))

    def _call(self, call: dict[str, Any]) -> Iterator[Event]:
        origin, own_id = call.get("origin") or {"type": "function", "name": call["name"]}, self._id()
        names = {field: origin[field] for field in ("name", "namespace") if field in origin}
        item: Item = {"id": own_id, "call_id": shapes.call_id(self._public_id, 0, call)}
        if origin["type"] == SEARCH:
            item |= {"type": "tool_search_call", "execution": "client", "arguments": shapes.parsed(call["arguments"])}
            yield self._event("output_item.added", item=item | {"status": "in_progress"})
            yield from self._finish(item | {"status": "completed"})
            return
        kind, field, text = "function_call", "arguments", call["arguments"]
        if origin["type"] == "custom":
            kind, field, text = "custom_tool_call", "input", custom_input(text)
        item |= {"type": kind, **names}
        yield self._event("output_item.added", item=item | {field: "", "status": "in_progress"})
        yield self._event(f"{kind}_{field}.delta", item_id=own_id, delta=text)
        yield self._event(f"{kind}_{field}.done", item_id=own_id, name=origin["name"], **{field: text})
        yield from self._finish(item | {field: text, "status": "completed"})

    def _finish(self, item: Item) -> Iterator[Event]:
        event = self._event("output_item.done", item=item)
        self._done.append(item)
        self._open = None
        yield event

    def _id(self, kind: str | None = None) -> str:
        prefix = {"message": "msg", "refusal": "msg", "reasoning": "rs", None: "fc"}[kind or self._open]
        return f"{prefix}_{self._public_id.removeprefix('resp_')}_{len(self._done)}"

    def _item(self, status: str, content: list[dict[str, Any]]) -> Item:
        item: Item = {"id": self._id(), "type": "message", "status": status, "content": content}
        return item | ({"type": "reasoning", "summary": []} if self._open == "reasoning" else {"role": "assistant"})

    def _part(self) -> dict[str, Any]:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self._texts)}
        if self._open == "refusal":
            return {"type": "refusal", "refusal": "".join(self._texts)}
        logprobs: Any = list(self._logprobs)
        if len(logprobs) < self._logprob_count:
            logprobs = f"{PLACEHOLDER} {self._public_id} {len(self._done)} {self._logprob_count}"
        text, annotations = "".join(self._texts), list(self._annotations)
        return {"type": "output_text", "text": text, "annotations": annotations, "logprobs": logprobs}

    def _text_event(self, step: str, logprobs: Any, **text: str) -> Event:
        if self._open != "message":
            kind = "refusal" if self._open == "refusal" else "reasoning_text"
            return self._event(f"{kind}.{step}", item_id=self._id(), content_index=0, **text)
        return self._event(f"output_text.{step}", item_id=self._id(), content_index=0, logprobs=logprobs, **text)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "output_index": len(self._done), **fields}
