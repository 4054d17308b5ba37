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
from requests_app.lifecycle.changes import Lease
from requests_app.models import Request
from requests_app.streaming.runtime import WebRuntime
from requests_app.streaming.subscription import Subscription


class ClientConnection:
    def __init__(self, runtime: WebRuntime, protocol: str) -> None:
        self._runtime = runtime
        self._protocol = protocol
        self._followers: dict[Subscription, Lease | None] = {}
        self._inserts: dict[Lease, Future[list[Request]]] = {}  # of the foreground requests

    @property
    def owes_an_answer(self) -> bool:
        return self._protocol == "http" or bool(self._inserts)

    async def start(self, call: Call) -> tuple[Request, Subscription]:
        """Admit a call's request, or join the earlier one that it repeats, and follow it."""
        self._runtime.require_open()
        hold = None if call.door.background else self._runtime.holds.take()
        insert = writer.submit(call.enter, hold)
        if hold:
            self._inserts[hold] = insert
        # Before the insert, so that no notice is missed.
        early = {d.public_id: self._follow(d.public_id, [0] * d.choice_count) for d in call.drafts}
        try:
            [request] = await asyncio.wrap_future(insert)
            subscription = early.pop(request.public_id, None) or self.attach(
                request.public_id, [0] * request.choice_count
            )
        except Exception as error:
            self._forget(hold)
            if isinstance(error, ApiError):
                await threads.admission.run(call.record_refusal, error)
            raise
        finally:
            for unused in early.values():
                self.release(unused)
        self._followers[subscription] = hold
        return request, subscription

    def attach(self, public_id: str, offsets: list[int]) -> Subscription:
        """Follow a request without holding it."""
        subscription = self._follow(public_id, offsets)
        self._runtime.broker.catch_up(public_id)
        return subscription

    def release(self, subscription: Subscription) -> None:
        self._runtime.broker.unfollow(subscription)
        hold = self._followers.pop(subscription, None)
        if subscription.ending:
            self._forget(hold)

    def cut(self) -> None:
        """The client has gone: abort what it held."""
        for subscription in list(self._followers):
            self.release(subscription)
        while self._inserts:
            self._drop(*self._inserts.popitem())

    def _follow(self, public_id: str, offsets: list[int]) -> Subscription:
        subscription = self._runtime.broker.follow(public_id, offsets)
        self._followers[subscription] = None
        return subscription

    def _forget(self, hold: Lease | None) -> None:
        if hold and self._inserts.pop(hold, None):
            self._runtime.holds.forget(hold)

    def _drop(self, hold: Lease, insert: Future[list[Request]]) -> None:
        if insert.cancel():
            self._runtime.holds.forget(hold)
        else:
            insert.add_done_callback(lambda _: self._runtime.holds.drop(hold))


class ConnectionMiddleware:
    """Gives each connection a Tether, as `scope["tether"]`."""

    def __init__(self, inner: Callable[..., Awaitable[None]], runtime: WebRuntime) -> None:
        self._inner = inner
        self._runtime = runtime

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        tether = ClientConnection(self._runtime, scope["type"])
        self._runtime.tethers.add(tether)
        try:
            await self._inner(scope | {"tether": tether, "runtime": self._runtime}, receive, send)
        finally:
            self._runtime.tethers.discard(tether)
            tether.cut()
