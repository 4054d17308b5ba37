"""Delivers each request's committed output to the clients of this process that are subscribed to it."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import Any

from django.db import DatabaseError

from requests_app.core import database, notices, threads
from requests_app.core.errors import ApiError, texts_blanked
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import Piece, is_visible
from requests_app.models import Choice, Request

# Requests with no token yet are polled in rotation, so that a long queue costs no more than a short one.
WAITING_PER_POLL = 500


_ABORT_REASONS: dict[str, str] = {
    Request.Reason.REQUESTED: "by an operator",
    Request.Reason.DISCONNECT: "because its client was taken to have gone",
    Request.Reason.TIMEOUT: "because it reached its `timeout`",
    Request.Reason.SHUTDOWN: "because the server is shutting down",
}


@dataclass(frozen=True)
class FinalState:
    """How a request ended."""

    status: str
    finish_reasons: list[str | None]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    abort_reason: str | None
    error: dict[str, Any] | None  # why it failed, or was aborted without its owner asking


@dataclass(frozen=True)
class ChoiceSnapshot:
    first: int
    pieces: list[Piece]  # from `first` on
    finish_reason: str | None


@dataclass(frozen=True)
class Snapshot:
    choices: list[ChoiceSnapshot]
    final: FinalState | None


def read_snapshots(offsets: dict[str, list[int]]) -> dict[str, Snapshot]:
    """Returns what lies past each choice's offset, for the requests that have ended or have new pieces.

    Requests are read first, then choices, then chunks. So if a request is seen to have ended, its output is complete.
    """
    heads = Request.objects.filter(public_id__in=offsets).values_list("pk", "public_id", "finished_at", "pieces")
    changed = [pk for pk, public_id, finished_at, count in heads if finished_at or count != sum(offsets[public_id])]
    if not changed:
        return {}
    requests = Request.objects.in_bulk(changed)
    choices = list(Choice.objects.filter(request__in=changed).order_by("index"))
    starts = {choice.pk: offsets[requests[choice.request_id].public_id][choice.index] for choice in choices}
    stored = outputs.read(choices, starts)

    found: dict[int, list[ChoiceSnapshot]] = defaultdict(list)
    blanked = {pk for pk, request in requests.items() if request.blanked_at}
    for choice in choices:
        pieces, reason = stored[choice.pk], choice.finish_reason
        if starts[choice.pk] + len(pieces) < choice.pieces:  # it was blanked after its request was read
            blanked.add(choice.request_id)
        if requests[choice.request_id].is_live:
            reason = None if reason in ("abort", "error") else reason  # these are sent with the final state
        elif choice.held and starts[choice.pk] <= choice.pieces:
            pieces.append(outputs.held_piece(choice))
        found[choice.request_id].append(ChoiceSnapshot(starts[choice.pk], pieces, reason))
    snapshots = {}
    for pk, request in requests.items():
        final = None if request.is_live else final_state(request, [choice.finish_reason for choice in found[pk]])
        if final and pk in blanked:  # no finish reason is sent, as the text is not whole
            found[pk], final = [], replace(final, error=texts_blanked(request.public_id).to_json())
        snapshots[request.public_id] = Snapshot(found[pk], final)
    return snapshots


def final_state(request: Request, finish_reasons: list[str | None]) -> FinalState:
    return FinalState(
        status=request.status,
        finish_reasons=finish_reasons,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=request.cached_tokens,
        completion_tokens=request.completion_tokens,
        abort_reason=request.abort_reason,
        error=request.error or _abort_error(request),
    )


def _abort_error(request: Request) -> dict[str, Any] | None:
    """An abort is an error for the client, unless the request's owner asked for it."""
    if request.abort_reason is None or request.aborter_id == request.user_id:
        return None
    return ApiError("request_aborted", f"The request was aborted {_ABORT_REASONS[request.abort_reason]}.").to_json()


@dataclass(slots=True)
class ChoiceUpdate:
    """The pieces of one choice that a client has not been sent yet."""

    index: int
    pieces: list[Piece]
    offset: int  # how many of the choice's pieces have been delivered, these included
    finish_reason: str | None

    @property
    def has_output(self) -> bool:
        return any(map(is_visible, self.pieces))


class Subscription:
    """One client's view of one request: every piece once and in order, and then the final state."""

    def __init__(self, public_id: str, offsets: list[int]) -> None:
        self.public_id = public_id
        self.offsets = offsets
        self.final: FinalState | None = None
        self._finished: set[int] = set()
        self._undelivered: dict[int, ChoiceUpdate] = {}
        self._changed = asyncio.Event()

    async def updates(self, timeout: float | None = None) -> AsyncIterator[list[ChoiceUpdate]]:  # noqa: ASYNC109
        """Yields what is new until the request ends, or an empty list after `timeout` seconds with nothing new."""
        while self._undelivered or self.final is None:
            if not self._undelivered:
                self._changed.clear()
                try:
                    async with asyncio.timeout(timeout):
                        await self._changed.wait()
                except TimeoutError:
                    yield []
                continue
            updates, self._undelivered = list(self._undelivered.values()), {}
            yield updates

    def result(self) -> FinalState:
        """Call it once `updates` is exhausted."""
        if self.final is None:
            raise RuntimeError(f"{self.public_id} has not ended")
        return self.final

    def apply_notice(self, index: int, first: int, pieces: list[Piece], finish_reason: str | None) -> bool:
        """Returns False if an earlier notice was lost, so that the database must be read."""
        if first == self.offsets[index]:
            self._add(index, pieces, finish_reason)
        return first + len(pieces) <= self.offsets[index]

    def apply_snapshot(self, snapshot: Snapshot) -> None:
        for index, choice in enumerate(snapshot.choices):
            # Notices may have delivered some of these pieces while the snapshot was being read.
            self._add(index, choice.pieces[self.offsets[index] - choice.first :], choice.finish_reason)
        if snapshot.final:
            self.final = snapshot.final
            self._changed.set()

    def _add(self, index: int, pieces: list[Piece], finish_reason: str | None) -> None:
        if index in self._finished or not (pieces or finish_reason):
            return
        self.offsets[index] += len(pieces)
        if finish_reason:
            self._finished.add(index)
        update = self._undelivered.setdefault(index, ChoiceUpdate(index, [], 0, None))
        update.pieces += pieces
        update.offset, update.finish_reason = self.offsets[index], finish_reason
        self._changed.set()


class StreamBroker:
    """Feeds all of a process's subscriptions from notices. It polls the database too, as any notice may be lost."""

    def __init__(self) -> None:
        self._subscriptions: dict[str, set[Subscription]] = {}
        self._waiting: OrderedDict[str, None] = OrderedDict()  # the ids of the requests that have no output yet
        self._started: set[str] = set()  # the ids of the rest
        self._behind: set[str] = set()  # the ids to read at once
        self._wake = asyncio.Event()

    def subscribe(self, public_id: str, offsets: list[int]) -> Subscription:
        """The request need not exist yet."""
        subscription = Subscription(public_id, offsets)
        self._subscriptions.setdefault(public_id, set()).add(subscription)
        if public_id not in self._started:
            self._waiting[public_id] = None
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        others = self._subscriptions.get(subscription.public_id, set())
        others.discard(subscription)
        if not others:
            self._subscriptions.pop(subscription.public_id, None)
            self._waiting.pop(subscription.public_id, None)
            self._started.discard(subscription.public_id)

    def catch_up(self, public_id: str) -> None:
        """Read the request from the database now, and not at the next poll."""
        if public_id in self._subscriptions:
            self._behind.add(public_id)
            self._wake.set()

    async def listen(self) -> None:
        async for notice in notices.listen(notices.SUBSCRIBERS):
            self._handle(notice)

    async def poll(self) -> None:
        next_poll = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(next_poll - time.monotonic()):
                    await self._wake.wait()
            self._wake.clear()
            ids, self._behind = self._behind, set()
            if time.monotonic() >= next_poll:
                ids.update(self._started, self._next_waiting())
                next_poll = time.monotonic() + notices.POLL_SECONDS
            with suppress(DatabaseError):  # the heartbeat reports an outage
                for some in database.in_batches(list(ids)):
                    await self._read(some)

    def _handle(self, notice: dict[str, Any]) -> None:
        for public_id, index, first, texts, marks, finish_reason in notice["runs"]:
            self._mark_started(public_id)
            for subscription in self._subscriptions.get(public_id, ()):
                if not subscription.apply_notice(index, first, list(zip_longest(texts, marks or ())), finish_reason):
                    self.catch_up(public_id)
        for public_id in notice["ended"]:
            self.catch_up(public_id)

    def _next_waiting(self) -> list[str]:
        ids = list(islice(self._waiting, WAITING_PER_POLL))
        for public_id in ids:
            self._waiting.move_to_end(public_id)
        return ids

    def _mark_started(self, public_id: str) -> None:
        if public_id in self._waiting:
            del self._waiting[public_id]
            self._started.add(public_id)

    async def _read(self, ids: Sequence[str]) -> None:
        # Only the subscriptions that exist now get the result. One made during the read may need earlier pieces.
        readers = {i: open_ for i in ids if (open_ := [s for s in self._subscriptions.get(i, ()) if s.final is None])}
        if readers:
            offsets = {i: list(map(min, zip(*(s.offsets for s in each), strict=True))) for i, each in readers.items()}
            for public_id, snapshot in (await threads.streaming.run(read_snapshots, offsets)).items():
                self._mark_started(public_id)
                for subscription in readers[public_id]:
                    subscription.apply_snapshot(snapshot)
