"""A web process's foreground requests: each runs only for as long as its client holds on to it."""

import logging
import secrets
import threading
from concurrent.futures import Future

from django.db import DatabaseError

from requests_app.core.writer import writer
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import AbortCause, EndedRequest, Lease
from requests_app.models import Process, Request

AT_ONCE = 2000

log = logging.getLogger(__name__)


class Leases:
    def __init__(self, web: Process) -> None:
        self._web = web
        self._tokens: set[str] = set()
        self._lock = threading.Lock()
        self._next_abort: tuple[list[str], Future[list[EndedRequest]]] | None = None

    def take(self) -> Lease:
        hold = Lease(self._web, secrets.token_hex(8))
        self._tokens.add(hold.token)
        return hold

    def forget(self, hold: Lease) -> None:
        self._tokens.discard(hold.token)

    def drop(self, hold: Lease) -> None:
        """The client has gone."""
        self.forget(hold)
        self._abort(hold.token)

    def reconcile(self) -> None:
        """Abort what nobody holds. An abort may have failed, or an insert been committed after its answer was lost."""
        for token in Request.objects.held_by(self._web).values_list("hold", flat=True):
            if token and token not in self._tokens:
                self._abort(token)

    def _abort(self, token: str) -> None:
        """Clients that leave together share one write, so an operator's abort does not wait behind a thousand."""
        with self._lock:
            if self._next_abort:
                tokens, write = self._next_abort
                if not write.running() and not write.done() and len(tokens) < AT_ONCE:
                    tokens.append(token)
                    return
            tokens = [token]
            write = writer.submit(self._write, tokens, urgent=True)
            self._next_abort = tokens, write
        write.add_done_callback(_report)

    def _write(self, tokens: list[str]) -> list[EndedRequest]:
        with self._lock:
            held = Request.objects.held_by(self._web).filter(hold__in=tokens)
        return transitions.abort(held, AbortCause(Request.Reason.DISCONNECT))


def _report(write: Future[list[EndedRequest]]) -> None:
    if not isinstance(write.exception(), DatabaseError):  # the heartbeat reports that, and `square` makes up for it
        for request in write.result():
            log.info("400 Client disconnected: aborted %s", request.public_id)
