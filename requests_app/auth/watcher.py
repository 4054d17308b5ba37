"""Closes the websockets whose key, token or login no longer works, even if they send nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from django.db import DatabaseError
from django.utils import timezone

from requests_app.auth.callers import Caller, invalid_key
from requests_app.core import database, threads
from requests_app.core.errors import ApiError
from requests_app.models import ApiKey

CHECK_SECONDS = 1


@dataclass(frozen=True, eq=False)
class WatchedSocket:
    caller: Caller
    authenticate: Callable[[], Caller]  # checks the socket's credentials again, and raises if they have stopped working
    close: Callable[[ApiError], Awaitable[None]]


class CredentialWatcher:
    def __init__(self) -> None:
        self.sockets: set[WatchedSocket] = set()

    async def run(self) -> None:
        closing: set[asyncio.Future[None]] = set()  # the event loop keeps only weak references to its tasks
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with suppress(DatabaseError):  # the heartbeat reports an outage
                errors = await threads.streaming.run(_find_invalid, list(self.sockets)) if self.sockets else {}
                for socket in self.sockets & errors.keys():
                    self.sockets.remove(socket)
                    closing.add(task := asyncio.ensure_future(socket.close(errors[socket])))
                    task.add_done_callback(closing.discard)


def _find_invalid(sockets: list[WatchedSocket]) -> dict[WatchedSocket, ApiError]:
    """The sockets whose credentials no longer work. Keys are checked in bulk, since there may be thousands."""
    working: set[int] = set()
    for some in database.in_batches(list({socket.caller.key.pk for socket in sockets if socket.caller.key})):
        working.update(ApiKey.objects.working().filter(pk__in=some).values_list("pk", flat=True))
    errors = {}
    for socket in sockets:
        key, token = socket.caller.key, socket.caller.token
        if token and token.expires_at <= timezone.now():
            errors[socket] = invalid_key("browser token")
        elif key and key.pk not in working:
            errors[socket] = invalid_key()
        elif not key:
            try:
                socket.authenticate()
            except ApiError as error:
                errors[socket] = error
    return errors
