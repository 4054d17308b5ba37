"""One client's view of one request. It holds little, however far behind its client is."""

import asyncio
import sys
import typing
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace

from requests_app.lifecycle.outputs import Piece, is_visible
from requests_app.streaming.snapshots import FinalState, Head, Snapshot, completed_state

PIECES_AT_ONCE = 256  # in one list of updates, which is encoded on the event loop
PIECES_KEPT = 32  # from notices, for a client that is not waiting for any. The rest stay in the database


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


class Relay(typing.Protocol):
    """Sends output to a client that is waiting for it, without waking the client's task. False asks for that task."""

    def send_text(self, text: str) -> bool:
        """Sends more plain text for the first choice."""

    def send_updates(self) -> bool:
        """Takes the subscription's updates, and sends them."""


class Subscription:
    """Gives every piece once and in order, and then the final state."""

    def __init__(self, public_id: str, offsets: list[int]) -> None:
        self.public_id = public_id
        self.offsets = array("I", offsets)
        self.piece_count = sum(offsets)  # over all choices
        self.final: FinalState | None = None  # set as the last updates are yielded
        self.weights: str | None = None  # What answers may not be what admitted. It is set before the first piece.
        self.has_ended = False  # nothing is left to read, though some updates may be left to yield
        self.wants_output = True
        self.is_waiting = False  # its client has been sent everything, and asks for more
        self.on_waiting: Callable[[Subscription], None] | None = None
        self.relay: Relay | None = None
        self._final: FinalState | None = None
        self._finish_reasons: list[str | None] = [None] * len(offsets)
        self._undelivered: dict[int, ChoiceUpdate] = {}
        self._undelivered_pieces = 0
        self._waiter: asyncio.Future[None] | None = None
        self._can_relay = False  # Its task waits, and has been left nothing to do.
        self._is_interrupted = False
        self._timer: asyncio.TimerHandle | None = None

    async def updates(self) -> AsyncIterator[list[ChoiceUpdate]]:
        """Yields what is new until the request ends."""
        while not self.final:
            await self.wait()
            if (updates := self.take()) or not self.final:
                yield updates
            if self._undelivered:
                await asyncio.sleep(0)

    async def wait(self, until: float | None = None) -> None:
        """Returns when there is something to take, and at the latest at the event loop's time `until`."""
        if self._undelivered or self.has_ended or self._is_interrupted:
            self._is_interrupted = False
            return
        loop = asyncio.get_running_loop()
        if until is not None and not self._timer:  # A timer costs more than a token, so an earlier one is left to run.
            self._timer = loop.call_at(until, self._on_timer)
        self._waiter, self.is_waiting, self._can_relay = loop.create_future(), True, True
        try:
            if self.on_waiting:
                self.on_waiting(self)
            await self._waiter
        finally:
            self._waiter = None
            self.is_waiting = self._can_relay = self._is_interrupted = False

    def take(self) -> list[ChoiceUpdate]:
        """Returns a bounded part of what is new. With the last of it, it sets `final`."""
        taken, room = [], PIECES_AT_ONCE
        while self._undelivered and room > 0:
            update = next(iter(self._undelivered.values()))
            if len(update.pieces) <= room:
                del self._undelivered[update.index]
            else:
                pieces, update.pieces = update.pieces[:room], update.pieces[room:]
                update = replace(update, pieces=pieces, offset=update.offset - len(update.pieces), finish_reason=None)
            taken.append(update)
            room -= len(update.pieces) or 1
            self._undelivered_pieces -= len(update.pieces)
        self.final = None if self._undelivered else self._final
        return taken

    def interrupt(self) -> None:
        """Makes `updates` yield an empty list when it would next wait, so that its reader can do something else."""
        self._is_interrupted = True
        self.wake()

    def close(self) -> None:
        self.relay = None
        if self._timer:
            self._timer.cancel()

    def result(self) -> FinalState:
        """Call it once `updates` is exhausted."""
        if self.final is None:
            raise RuntimeError(f"{self.public_id} has not ended")
        return self.final

    def skip_output(self) -> None:
        """From now on it only waits for the final state."""
        self.wants_output = False
        self._undelivered.clear()

    def relay_text(self, first: int, texts: list[str]) -> bool:
        """The short way for a notice of plain text for the first choice. If it returns False, apply the notice."""
        is_next = self._can_relay and first == self.offsets[0] and not (self._undelivered or self.has_ended)
        if not (is_next and self.relay and self.relay.send_text("".join(texts))):
            return False
        self.offsets[0] += len(texts)
        self.piece_count += len(texts)
        return True

    def deliver(self) -> bool:
        """Passes on what notices have brought. Returns True if that ended the reply, and only `wake` is left to do."""
        if self._undelivered or self.has_ended:
            try:
                if self._can_relay and self.relay and self.relay.send_updates():
                    self._can_relay = self.final is None
                    return not self._can_relay
            except Exception as error:  # It must end this client's stream, and not the broker.
                self.wake(error)
            self.wake()
        return False

    def wake(self, error: Exception | None = None) -> None:
        self._can_relay = False
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(error) if error else self._waiter.set_result(None)

    def apply_notice(self, index: int, first: int, pieces: list[Piece], finish_reason: str | None) -> bool:
        """Returns False if the database must be read, as an earlier notice was lost or this one could not be kept."""
        if not self.wants_output:
            return True
        if first == self.offsets[index] and (self.is_waiting or self._undelivered_pieces + len(pieces) <= PIECES_KEPT):
            self._add(index, pieces, finish_reason)
        return first + len(pieces) <= self.offsets[index]

    def apply_completion(self, counts: Sequence[int], finished_at: str) -> bool:
        """Returns False if the database must be read, as some choice has not been seen to finish."""
        if not all(self._finish_reasons):
            return False
        self._end(completed_state(self._finish_reasons, counts, finished_at))
        return True

    def apply_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.choices or snapshot.final:
            self.weights = snapshot.weights or self.weights
        for index, choice in snapshot.choices.items() if self.wants_output else ():
            # Notices may have delivered some of these pieces while the snapshot was being read.
            self._add(index, choice.pieces[self.offsets[index] - choice.first :], choice.finish_reason)
        if snapshot.final:
            self._end(snapshot.final)
        if self._undelivered or self.has_ended:
            self.wake()

    def apply_head(self, head: Head) -> bool:
        """Ends the subscription, if its request has ended and it lacks nothing else. Returns whether it did."""
        if not head.final or (self.wants_output and self.piece_count != head.pieces):
            return False
        self.weights = head.weights or self.weights
        if self.wants_output:
            self._add(0, [], head.final.finish_reasons[0])
        self._end(head.final)
        return True

    @property
    def has_updates(self) -> bool:
        return bool(self._undelivered)

    def _on_timer(self) -> None:
        self._timer = None
        self.wake()

    def _end(self, final: FinalState) -> None:
        self._final, self.has_ended = final, True

    def _add(self, index: int, pieces: list[Piece], finish_reason: str | None) -> None:
        if self._finish_reasons[index] or not (pieces or finish_reason):
            return
        self.offsets[index] += len(pieces)
        self.piece_count += len(pieces)
        self._undelivered_pieces += len(pieces)
        self._finish_reasons[index] = finish_reason and sys.intern(finish_reason)  # thousands of choices share it
        if update := self._undelivered.get(index):
            update.pieces += pieces
            update.offset, update.finish_reason = self.offsets[index], finish_reason
        else:
            self._undelivered[index] = ChoiceUpdate(index, list(pieces), self.offsets[index], finish_reason)
