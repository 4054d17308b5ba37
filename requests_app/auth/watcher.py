import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.db import DatabaseError
from django.utils import timezone

from requests_app.auth.callers import Caller, invalid_key
from requests_app.auth.sockets import authenticate
from requests_app.core import database, threads
from requests_app.core.errors import ApiError
from requests_app.models import ApiKey

ROUND_SECONDS = 1


@dataclass(frozen=True, eq=False)
class WatchedSocket:
    caller: Caller
    scope: dict[str, Any]
    show_out: Callable[[ApiError], Awaitable[None]]


class CredentialWatcher:
    """Closes the sockets whose key, token or login no longer works, even if they send nothing."""

    def __init__(self) -> None:
        self.guests: set[WatchedSocket] = set()

    async def watch(self) -> None:
        farewells: set[asyncio.Future[None]] = set()
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            with suppress(DatabaseError):  # the heartbeat reports it
                unwelcome = await threads.streaming.run(_unwelcome, list(self.guests)) if self.guests else {}
                for guest in self.guests & unwelcome.keys():
                    self.guests.remove(guest)
                    farewells.add(farewell := asyncio.ensure_future(guest.show_out(unwelcome[guest])))
                    farewell.add_done_callback(farewells.discard)


def _unwelcome(guests: list[WatchedSocket]) -> dict[WatchedSocket, ApiError]:
    """Keys are checked together, since there may be thousands."""
    working: set[int] = set()
    for some in database.in_batches(list({guest.caller.key.pk for guest in guests if guest.caller.key})):
        working.update(ApiKey.objects.working().filter(pk__in=some).values_list("pk", flat=True))
    found = {}
    for guest in guests:
        key, token = guest.caller.key, guest.caller.token
        if token and token.expires_at <= timezone.now():
            found[guest] = invalid_key("browser token")
        elif key and key.pk not in working:
            found[guest] = invalid_key()
        elif not key:
            try:
                authenticate(guest.scope)
            except ApiError as error:
                found[guest] = error
    return found
