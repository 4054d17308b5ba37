"""Reads a conversation's items: those that its client added, and those of its turns, which come from their records.

Nothing is written when a turn ends. The commit that ends a response is what puts it in its conversation, so it is
there exactly once, whichever process dies.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from requests_app.api.openai.responses import items
from requests_app.api.openai.responses.builder import stored_output, stored_texts
from requests_app.api.openai.responses.items import Item
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.core.json_members import members
from requests_app.models import Conversation, Request
from requests_app.operations.conversations import MOST_ENTRIES, no_such_conversation

CONVERSATION_ID = re.compile(r"conv_[0-9a-f]{24}")
SCAN_DISCOUNT = 16  # A turn's tools and instructions are only scanned, so they count for this much less than its input.

_ITEM_ID = re.compile(r"[a-z]{2,4}_((?:warm_)?[0-9a-f]{24})(_(?:in)?[0-9]{1,9})?")
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


class Entry(NamedTuple):
    """An added item, or a turn. Entries sort in the conversation's order."""

    at: datetime
    is_turn: bool
    pk: int


def find_conversation(caller: Caller, public_id: str, param: str | None = None) -> Conversation:
    """The conversation with this id. It must be the caller's own, even for an operator."""
    own = Conversation.objects.filter(caller.scope())
    if not CONVERSATION_ID.fullmatch(public_id) or (found := own.filter(public_id=public_id).first()) is None:
        raise no_such_conversation(public_id, param)
    return found


def turn_of(item_id: str) -> str | None:
    """The id of the response that an item came with. An added item has none."""
    found = _ITEM_ID.fullmatch(item_id)
    return f"resp_{found[1]}" if found and found[2] else None


def as_listed(sent: Item, stem: str | None = None) -> Item:
    """A valid input item in the form that a list gives, with an id of ours. `stem` is the id without its prefix."""
    kind = sent.get("type") or "message"
    own = {"id": f"{_PREFIXES.get(kind, 'item')}_{stem or secrets.token_hex(12)}", "type": kind}
    item = sent | own | {"status": "incomplete" if sent.get("status") == "incomplete" else "completed"}
    if kind == "message":
        content = sent.get("content")
        parts = [content] if isinstance(content, str) else content or []
        item["content"] = [_as_part(part, sent["role"] == "assistant") for part in parts]
    elif kind == "reasoning":
        item["summary"] = sent.get("summary") or []
    return item


def _as_part(sent: Any, is_output: bool) -> dict[str, Any]:
    part = {"text": sent} if isinstance(sent, str) else sent
    if part.get("type") not in (None, "", "text", "input_text", "output_text"):
        return {"detail": "auto"} | part if part["type"] == "input_image" else part
    return {"annotations": []} | part | {"type": "output_text"} if is_output else part | {"type": "input_text"}


class History:
    """Use it within one database snapshot. `count` is told the size of all that is read, and may raise."""

    def __init__(self, conversation: Conversation, count: Callable[[int], None], has_logprobs: bool = False) -> None:
        self._conversation, self._count, self._has_logprobs = conversation, count, has_logprobs
        self._referred: dict[str, dict[str, Item]] = {}  # by the response's id, and then the item's

    def require_room(self, param: str) -> None:
        if sum(entry.is_turn for entry in self._entries) >= MOST_ENTRIES:
            raise invalid(param, f"has {MOST_ENTRIES} turns, which is the most. Start another conversation")

    def items(self, after: str | None = None, newest_first: bool = False) -> Iterator[Item]:
        """`after` may name an item that has since been removed."""
        step, entries = -1 if newest_first else 1, self._entries
        if after is not None:
            start = self._entry_of(after, "after")
            first = next(self._read([start]))[::step]
            ids = [item["id"] for item in first]
            yield from self._visible(first[ids.index(after) + 1 :] if after in ids else [])
            entries = [entry for entry in entries if (entry < start if newest_first else entry > start)]
        for found in self._read(entries[::step]):
            yield from self._visible(found[::step])

    def item(self, item_id: str) -> Item:
        for item in self._visible(next(self._read([self._entry_of(item_id)]))):
            if item["id"] == item_id:
                return item
        raise self._no_such_item(item_id)

    def among(self, ids: Collection[str]) -> set[str]:
        """Which of these ids belong to items of the conversation."""
        if not (ours := set(filter(_ITEM_ID.fullmatch, ids))):
            return set()
        added = self._conversation.items.filter(size__isnull=False).values_list("public_id", flat=True)
        turns = Request.objects.filter(conversation=self._conversation.public_id).values_list("pk", "public_id")
        named = set(map(turn_of, ours))
        pks = {pk for pk, public_id in turns if public_id in named}
        found = self._read([entry for entry in self._entries if entry.is_turn and entry.pk in pks])
        return ours & {*added, *(item["id"] for some in found for item in self._visible(some))}

    def last_turn(self) -> Entry | None:
        return next((entry for entry in reversed(self._entries) if entry.is_turn), None)

    def since_input(self, turn: Entry) -> Iterator[Item]:
        """The turn's output, and all items after it."""
        yield from self._visible(self._output(Request.objects.get(pk=turn.pk)))
        for found in self._read([entry for entry in self._entries if entry > turn]):
            yield from self._visible(found)

    def digest(self, before: Entry | None = None) -> str | None:
        """It stays the same for as long as the items before this entry do, and no item at all is removed.

        There is none once a reference has been read, since that item can go without a change to the conversation.
        """
        entries = [(entry.is_turn, entry.pk) for entry in self._entries if before is None or entry < before]
        return None if self._referred else hashlib.sha256(repr((entries, sorted(self._removed))).encode()).hexdigest()

    @cached_property
    def _entries(self) -> list[Entry]:
        added = self._conversation.items.filter(size__isnull=False).values_list("created_at", "pk")
        # The status is tested here, so that the database follows the index of conversations and not that of statuses.
        responses = Request.objects.filter(conversation=self._conversation.public_id, blanked_at=None)
        turns = responses.values_list("finished_at", "pk", "status", "abort_reason")
        kept = (Entry(at, True, pk) for at, pk, status, reason in turns if at and _is_kept(status, reason))
        return sorted([*kept, *(Entry(at, False, pk) for at, pk in added)])

    def _entry_of(self, item_id: str, param: str | None = None) -> Entry:
        if turn := turn_of(item_id):
            request = Request.objects.filter(public_id=turn).first()
            is_here = request and request.conversation == self._conversation.public_id
            if request and is_here and request.finished_at and _is_kept(request.status, request.abort_reason):
                return Entry(request.finished_at, True, request.pk)
        elif _ITEM_ID.fullmatch(item_id):
            for at, pk in self._conversation.items.filter(public_id=item_id).values_list("created_at", "pk"):
                return Entry(at, False, pk)
        raise self._no_such_item(item_id, param)

    def _read(self, entries: list[Entry]) -> Iterator[list[Item]]:
        """Each entry's items, with those of a turn that were removed."""
        for some in database.in_batches(entries, 100):
            turns = [entry.pk for entry in some if entry.is_turn]
            requests = Request.objects.only("public_id", "status", "pieces", "blanked_at").in_bulk(turns)
            for entry in some:
                yield self._turn(requests[entry.pk]) if entry.is_turn else self._added(entry.pk)

    def _added(self, pk: int) -> list[Item]:
        text = self._conversation.items.values_list("data", flat=True).get(pk=pk)
        self._count(len(text or ""))
        return [json_text.loads(text)] if text else []

    def _turn(self, request: Request) -> list[Item]:
        return [] if request.blanked_at else [*self._input(request), *self._output(request)]

    def _input(self, request: Request) -> Iterator[Item]:
        [body] = stored_texts(request, "input")
        self._count(len(body) // SCAN_DISCOUNT)
        sent = members(body, ["input"]).get("input")
        self._count(len(json_text.dumps(sent)))
        stem = request.public_id.removeprefix("resp_")
        for index, given in enumerate(items.as_list(sent)):
            if item := self._referred_to(given["id"]) if items.is_reference(given) else given:
                yield as_listed(item, f"{stem}_in{index}")

    def _output(self, request: Request) -> list[Item]:
        self._count(4 * request.pieces)  # a token has about four characters
        output = stored_output(request, self._has_logprobs)
        if self._has_logprobs:
            self._count(len(json_text.dumps(output)))
        return output

    def _referred_to(self, item_id: str) -> Item | None:
        """Admission checked that the item was its caller's. It is None if its response was blanked or pruned."""
        source = items.response_of(item_id) or ""
        if source not in self._referred:
            request = Request.objects.filter(public_id=source, blanked_at=None).first()
            self._referred[source] = {item["id"]: item for item in self._output(request)} if request else {}
        item = self._referred[source].get(item_id)
        self._count(len(json_text.dumps(item)))
        return item

    def _visible(self, found: list[Item]) -> Iterator[Item]:
        return (item for item in found if item["id"] not in self._removed)

    @cached_property
    def _removed(self) -> set[str]:
        return set(self._conversation.items.filter(turn__isnull=False).values_list("public_id", flat=True))

    def _no_such_item(self, item_id: str, param: str | None = None) -> ApiError:
        return ApiError("not_found", f"There is no item {quoted(item_id)} in {self._conversation.public_id}.", param)


def _is_kept(status: str, abort_reason: str | None) -> bool:
    """A client's retry runs again what failed or was cut off, so such a response would put its input in twice."""
    return status == Request.Status.COMPLETED or abort_reason == Request.Reason.REQUESTED
