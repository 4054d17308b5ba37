"""Ties requests to their client's connection.

The tie is cut outside Django, when the ASGI call returns. So it holds wherever a disconnect lands: in a view, in
middleware, in a stream that has not started, or in the middle of the insert.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from requests_app import lifecycle
from requests_app.access import Caller
from requests_app.changes import Cause, Draft, Stopped
from requests_app.following.follower import Follower
from requests_app.following.station import Station
from requests_app.models import Request
from requests_app.writer import writer

RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class Tether:
    def __init__(self, station: Station, protocol: str) -> None:
        self._station = station
        self._protocol = protocol
        self._followers: set[Follower] = set()
        self._held: dict[Follower, Future[list[Request]]] = {}  # foreground requests, with their inserts

    @property
    def owes_an_answer(self) -> bool:
        return self._protocol == "http" or bool(self._held)

    async def start(self, draft: Draft, caller: Caller) -> Follower:
        """Admit a request and follow it."""
        insert = self._station.admit([draft], caller)
        follower = self._follow(draft.public_id, [0] * draft.choice_count)
        if not draft.background:
            self._held[follower] = insert
        try:
            await asyncio.wrap_future(insert)
        except Exception:
            self.release(follower)
            raise
        return follower

    def attach(self, public_id: str, offsets: list[int]) -> Follower:
        """Follow a request without holding it."""
        follower = self._follow(public_id, offsets)
        self._station.hub.catch_up(public_id)
        return follower

    def release(self, follower: Follower) -> None:
        self._station.hub.unfollow(follower)
        self._followers.discard(follower)
        self._held.pop(follower, None)

    def cut(self) -> None:
        """The client has gone: abort what it held."""
        inserted = []
        for follower, insert in self._held.items():
            if follower.ending or insert.cancel():
                continue
            if insert.done():
                inserted.append(follower.public_id)
            else:
                insert.add_done_callback(partial(_abandon, [follower.public_id]))
        if inserted:
            _abandon(inserted)
        for follower in list(self._followers):
            self.release(follower)

    def _follow(self, public_id: str, offsets: list[int]) -> Follower:
        follower = self._station.hub.follow(public_id, offsets)
        self._followers.add(follower)
        return follower


class TetherMiddleware:
    """Gives each connection a Tether, as `scope["tether"]`."""

    def __init__(self, inner: Callable[..., Awaitable[None]], station: Station) -> None:
        self._inner = inner
        self._station = station

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        tether = Tether(self._station, scope["type"])
        self._station.tethers.add(tether)
        try:
            await self._inner(scope | {"tether": tether}, receive, send)
        finally:
            self._station.tethers.discard(tether)
            tether.cut()


def _abandon(ids: list[str], insert: object = None) -> None:
    def report(abort: Future[list[Stopped]]) -> None:
        if error := abort.exception():
            log.warning("Could not abort %s, whose client has gone; trying again: %s", " ".join(ids), error)
            retry = threading.Timer(RETRY_SECONDS, _abandon, [ids])
            retry.daemon = True
            retry.start()
        elif stopped := abort.result():
            log.info("400 Client disconnected: aborted %s", " ".join(request.public_id for request in stopped))

    requests = Request.objects.filter(public_id__in=ids)
    writer.submit(lifecycle.abort, requests, Cause(Request.Reason.DISCONNECT), urgent=True).add_done_callback(report)
