"""Ties each foreground request to its client's connection, so that a client that leaves takes its work with it.

The tie is a lease: a random token that is stored in the request's row, beside the web process that issued it.
"""

import asyncio
import logging
import secrets
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Self

from django.db import DatabaseError

from requests_app.admission import calls
from requests_app.core.errors import ApiError
from requests_app.core.sharing import ANONYMOUS, owner
from requests_app.core.writer import writer
from requests_app.lifecycle import transitions, vectors
from requests_app.lifecycle.changes import AbortCause, EndedRequest, Lease
from requests_app.models import Process, Request
from requests_app.operations import expiry
from requests_app.streaming.broker import StreamBroker, Subscription

LEASES_PER_ABORT = 2000

log = logging.getLogger(__name__)


class Clients:
    """The open connections of one web process, and the leases that they have."""

    def __init__(self, broker: StreamBroker, web: Process) -> None:
        self.broker = broker
        self.connections: set[ClientConnection] = set()
        self.is_draining = False  # the process is stopping, and admits nothing more
        self._web = web
        self._tokens: set[str] = set()
        self._lock = threading.Lock()
        self._next_abort: tuple[list[str], Future[list[EndedRequest]]] | None = None

    @property
    def are_waiting(self) -> bool:
        return any(connection.is_waiting for connection in self.connections)

    def issue_lease(self) -> Lease:
        lease = Lease(self._web, secrets.token_hex(8))
        self._tokens.add(lease.token)
        return lease

    def release_lease(self, lease: Lease, abort: bool) -> None:
        self._tokens.discard(lease.token)
        if abort:
            self._abort(lease.token)

    def reconcile(self) -> None:
        """Abort the live requests of released leases. An abort may have failed, or an insert only seemed to fail."""
        for token in Request.objects.held_by(self._web).values_list("hold", flat=True).distinct():
            if token and token not in self._tokens:
                self._abort(token)

    def unwanted_vectors(self) -> list[int]:
        return vectors.unwanted(self._web, self._tokens)

    def unwanted_texts(self) -> list[int]:
        return expiry.unstored(self._web, self._tokens)

    def _abort(self, token: str) -> None:
        """Clients that leave together share one write, so that an operator's abort never waits behind a thousand."""
        with self._lock:
            if self._next_abort:
                tokens, write = self._next_abort
                if not write.running() and not write.done() and len(tokens) < LEASES_PER_ABORT:
                    tokens.append(token)
                    return
            tokens = [token]
            write = writer.submit(self._write_abort, tokens, urgent=True)
            self._next_abort = tokens, write
        write.add_done_callback(_log_abort)

    def _write_abort(self, tokens: list[str]) -> list[EndedRequest]:
        with self._lock:
            abandoned = Request.objects.held_by(self._web).filter(hold__in=tokens)
        return transitions.abort(abandoned, AbortCause(Request.Reason.DISCONNECT))


def _log_abort(write: Future[list[EndedRequest]]) -> None:
    if not isinstance(write.exception(), DatabaseError):  # the heartbeat reports that, and `reconcile` tries again
        for request in write.result():
            log.info("400 Client disconnected: aborted %s", request.public_id)


class ClientConnection:
    """One HTTP call or one websocket, with its subscriptions and leases."""

    def __init__(self, clients: Clients, is_http: bool) -> None:
        self._clients, self._broker, self._is_http = clients, clients.broker, is_http
        self._subscriptions: dict[Subscription, Lease | None] = {}
        self._admitting: set[Lease] = set()
        self._kept: list[Lease] = []  # of ended requests, whose texts must stay until it closes
        clients.connections.add(self)

    def __enter__(self) -> Self:
        """Enter it outside Django, so that it closes wherever a disconnect lands: in middleware, a view or a stream."""
        owner.set(ANONYMOUS)  # Each call has a task of its own, and so a context of its own.
        return self

    def __exit__(self, *error: Any) -> None:
        self._clients.connections.discard(self)
        self.close()

    @property
    def is_waiting(self) -> bool:
        """Whether its client waits for a reply, so that a server that is stopping should wait too."""
        return self._is_http or bool(self._admitting) or any(self._subscriptions.values())

    async def start(self, call: calls.Call) -> tuple[Request, Subscription]:
        """Admit a call that has one request, or join the earlier request that it repeats, and subscribe to it."""
        if self._clients.is_draining:
            raise ApiError("shutting_down", "This server is shutting down. Try again.")
        # Subscribing before the insert means that no notice is missed.
        early = {r.context.public_id: self._subscribe(r.context.public_id, [0] * r.choice_count) for r in call.requests}
        lease = None if call.context.background else self._clients.issue_lease()
        self._admitting.update([lease] if lease else [])
        try:
            [request] = await calls.admit(call, lease)
            public_id = request.public_id
            subscription = early.pop(public_id, None) or self.attach(public_id, [0] * request.choice_count)
        except BaseException as error:
            if lease:  # a client that left during the insert may have a row by now
                self._clients.release_lease(lease, abort=isinstance(error, asyncio.CancelledError))
            raise
        finally:
            self._admitting.discard(lease)
            for unused in early.values():
                self.release(unused)
        self._subscriptions[subscription] = lease
        if not lease:  # no engine knows yet that this process serves it
            self._broker.catch_up(public_id)
        return request, subscription

    def attach(self, public_id: str, offsets: list[int]) -> Subscription:
        """Subscribe to a request with no lease, so that leaving aborts nothing."""
        subscription = self._subscribe(public_id, offsets)
        self._broker.catch_up(public_id)
        return subscription

    def release(self, subscription: Subscription) -> None:
        """Unsubscribe. If this connection has the request's lease and the request is still live, it is aborted."""
        self._broker.unsubscribe(subscription)
        if lease := self._subscriptions.pop(subscription, None):
            self._clients.release_lease(lease, abort=subscription.final is None)

    def keep_texts(self, subscription: Subscription) -> None:
        """Keeps the lease of an ended request, so that `store: false` does not blank it while the client is here."""
        if subscription.final and (lease := self._subscriptions.pop(subscription, None)):
            self._kept.append(lease)

    def close(self) -> None:
        while self._kept:
            self._clients.release_lease(self._kept.pop(), abort=False)
        for subscription in list(self._subscriptions):
            self.release(subscription)

    def _subscribe(self, public_id: str, offsets: list[int]) -> Subscription:
        subscription = self._broker.subscribe(public_id, offsets)
        self._subscriptions[subscription] = None
        return subscription


class ConnectionMiddleware:
    """Gives each websocket a ClientConnection, as `scope["connection"]`, and closes it when the consumer returns."""

    def __init__(self, inner: Callable[..., Awaitable[None]], runtime: Any) -> None:
        self._inner = inner
        self._runtime = runtime  # the process's WebRuntime

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        with ClientConnection(self._runtime.clients, is_http=False) as connection:
            await self._inner(scope | {"connection": connection}, receive, send)
