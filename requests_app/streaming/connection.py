"""Ties requests to their client's connection.

The tie is cut outside Django, when the ASGI call returns. So it holds wherever a disconnect lands: in a view, in
middleware, in a stream that has not started, or in the middle of the insert.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from requests_app.admission.calls import Call
from requests_app.core import threads
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer
from requests_app.lifecycle.changes import Hold
from requests_app.models import Request
from requests_app.streaming.runtime import Station
from requests_app.streaming.subscription import Follower


class Tether:
    def __init__(self, station: Station, protocol: str) -> None:
        self._station = station
        self._protocol = protocol
        self._followers: dict[Follower, Hold | None] = {}
        self._inserts: dict[Hold, Future[list[Request]]] = {}  # of the foreground requests

    @property
    def owes_an_answer(self) -> bool:
        return self._protocol == "http" or bool(self._inserts)

    async def start(self, call: Call) -> tuple[Request, Follower]:
        """Admit a call's request, or join the earlier one that it repeats, and follow it."""
        self._station.require_open()
        hold = None if call.door.background else self._station.holds.take()
        insert = writer.submit(call.enter, hold)
        if hold:
            self._inserts[hold] = insert
        # Before the insert, so that no notice is missed.
        early = {d.public_id: self._follow(d.public_id, [0] * d.choice_count) for d in call.drafts}
        try:
            [request] = await asyncio.wrap_future(insert)
            follower = early.pop(request.public_id, None) or self.attach(request.public_id, [0] * request.choice_count)
        except Exception as error:
            self._forget(hold)
            if isinstance(error, ApiError):
                await threads.admission.run(call.record_refusal, error)
            raise
        finally:
            for unused in early.values():
                self.release(unused)
        self._followers[follower] = hold
        return request, follower

    def attach(self, public_id: str, offsets: list[int]) -> Follower:
        """Follow a request without holding it."""
        follower = self._follow(public_id, offsets)
        self._station.hub.catch_up(public_id)
        return follower

    def release(self, follower: Follower) -> None:
        self._station.hub.unfollow(follower)
        hold = self._followers.pop(follower, None)
        if follower.ending:
            self._forget(hold)

    def cut(self) -> None:
        """The client has gone: abort what it held."""
        for follower in list(self._followers):
            self.release(follower)
        while self._inserts:
            self._drop(*self._inserts.popitem())

    def _follow(self, public_id: str, offsets: list[int]) -> Follower:
        follower = self._station.hub.follow(public_id, offsets)
        self._followers[follower] = None
        return follower

    def _forget(self, hold: Hold | None) -> None:
        if hold and self._inserts.pop(hold, None):
            self._station.holds.forget(hold)

    def _drop(self, hold: Hold, insert: Future[list[Request]]) -> None:
        if insert.cancel():
            self._station.holds.forget(hold)
        else:
            insert.add_done_callback(lambda _: self._station.holds.drop(hold))


class TetherMiddleware:
    """Gives each connection a Tether, as `scope["tether"]`."""

    def __init__(self, inner: Callable[..., Awaitable[None]], station: Station) -> None:
        self._inner = inner
        self._station = station

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        tether = Tether(self._station, scope["type"])
        self._station.tethers.add(tether)
        try:
            await self._inner(scope | {"tether": tether, "station": self._station}, receive, send)
        finally:
            self._station.tethers.discard(tether)
            tether.cut()
