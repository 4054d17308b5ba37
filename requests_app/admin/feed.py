"""/ws/dashboard, which keeps an open page of the console up to date. Its frames are not part of the public API.

A frame has the HTML that has changed since the last frame. The socket's query names the kind of `page`: the `dashboard`
and the list of `requests` are made row by row, any other page gets the live `parts` of the view at its `path`, and a
page that has none gets only the `notices`. `list` is the page's own query.
"""

import asyncio
import json
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer
from django.conf import settings
from django.http import HttpRequest, QueryDict
from django.urls import set_script_prefix

from requests_app.admin import dashboard, listing, live_parts, notices
from requests_app.admin.pages import in_words
from requests_app.api.websocket.credentials import UNAUTHORIZED, handshake, signed_in
from requests_app.api.websocket.frames import WebSocketProtocol
from requests_app.auth import owners
from requests_app.auth.callers import Caller
from requests_app.core import database, sharing, threads
from requests_app.core.errors import ApiError, as_api_error, invalid
from requests_app.models.fields import compact_json
from requests_app.reporting import overview

FRAME_SECONDS = {"dashboard": 1, "requests": 1, "parts": 2, "notices": 2}  # the least time between frames, by page
HISTORY_SECONDS = {"hour": 10, "day": 60}
PROCESSOR_SHARE = 0.02  # All of a process's feeds together use about this much of a core, and slow down to keep to it.
LONGEST_WAIT = 30
MOST_KEPT = 1000

_open: Counter[sharing.Owner] = Counter()  # each user's feeds that have more than notices


class Feed:
    """What one page has been sent."""

    def __init__(self, query: QueryDict) -> None:
        self.page, self._query = query.get("page", "dashboard"), query
        self.kept: list[int] = []
        self._list_query = QueryDict(query.get("list", ""))
        self._is_fresh = "fresh" in query and self.page == "parts"
        self._rows = listing.Rows()
        self._sent: dict[str, str] = {}
        self._history_at = 0.0

    def viewer(self, http: Any) -> Caller:
        """It is asked again for each frame, so that a sign-out or a revoked key ends the feed at once."""
        if (secret := WebSocketProtocol.read_credentials(http)) is not None:
            return Caller.with_key(secret)
        http.user = user = signed_in(http)
        if not user.is_active:
            raise ApiError("invalid_api_key", "You are signed out, so this page may be out of date.")
        if self._query.get("viewer", str(user.pk)) != str(user.pk):
            raise ApiError("permission_denied", f"{user} has signed in since this page was opened. Reload it.")
        if (caller := Caller.with_login(user)) is None and self.page not in ("parts", "notices"):
            raise ApiError("invalid_api_key", "Your account may no longer use the console.")
        return caller or Caller(user, may_generate=False)

    def frame(self, http: HttpRequest) -> dict[str, Any]:
        caller = self.viewer(http)
        if self.page not in FRAME_SECONDS:
            raise invalid("page", "is not one that has a feed")
        is_login = not (caller.key or caller.token)
        if self.page == "parts" and not is_login:
            raise ApiError("permission_denied", "The console's pages need a login, and not a key.")
        if not (caller.can_somewhere("view_request") or (is_login and self.page in ("parts", "notices"))):
            caller.require("view_request")
        if self._is_fresh:  # The page was rendered a moment ago, and doing it twice would double the cost of a visit.
            self._is_fresh = False
            return {"parts": {}}
        set_script_prefix(f"{settings.REINS_PATH_PREFIX}/")  # Django keeps it for each thread
        frame: dict[str, Any] = {"now": database.now().timestamp()}
        parts = {}
        if self.page == "parts":
            parts = live_parts.read(http, self._query.get("path", ""), self._query.get("list", ""))
        with database.read_snapshot():
            state = notices.State.read(caller) if self.page == "dashboard" else None
            parts["notices"] = notices.html(caller, state)
            if self.page == "requests":
                shown = listing.Listing(self._list_query, caller)
                parts |= shown.parts()
                frame["order"], frame["rows"] = self._rows.update(shown.pks(), caller, self.kept)
            elif state:
                parts |= dashboard.parts(caller, state)
                frame["order"], frame["rows"] = self._rows.update(dashboard.live(caller), caller, self.kept)
                frame |= self._history(caller)
        frame["parts"] = {name: html for name, html in parts.items() if html != self._sent.get(name)}
        self._sent = parts
        return frame

    def forget(self) -> None:
        """Makes the next frame a whole one."""
        self._rows, self._sent, self._history_at = listing.Rows(), {}, 0.0

    def _history(self, caller: Caller) -> dict[str, Any]:
        span = dashboard.span_of(self._list_query)
        if time.time() < self._history_at + HISTORY_SECONDS[span]:
            return {}
        self._history_at = time.time()
        return {"history": overview.history(span, caller.reach("view_request"), caller.can("view_request"))}


class FeedConsumer(AsyncWebsocketConsumer):
    channel_layer_alias = ""

    async def connect(self) -> None:
        await self.accept()
        self._feed = Feed(QueryDict(self.scope["query_string"]))
        self._feeding = asyncio.create_task(self._run())

    async def disconnect(self, code: int) -> None:
        self._feeding.cancel()

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        """A page sends the numbers of its selected rows, as a list."""
        with suppress(ValueError, TypeError, RecursionError, KeyError):
            selected = json.loads((text_data or "")[: 20 * MOST_KEPT])[:MOST_KEPT]
            self._feed.kept = [pk for pk in selected if isinstance(pk, int) and 0 < pk < 2**63]

    async def _run(self) -> None:
        counted: Counter[sharing.Owner] = Counter()
        wait: float = 0
        try:
            while True:
                try:
                    await self._identify()
                    if not counted and self._feed.page != "notices":
                        _open.update(counted := Counter([sharing.owner.get()]))
                    frame, busy, lasted = await threads.reports.run(self._frame)
                    wait = self._pace(busy, lasted) if wait else 1  # The first frame has everything, so it costs more.
                    await self.send(compact_json(frame | {"wait": wait}))
                except Exception as failure:
                    error, wait = as_api_error(failure), 1
                    self._feed.forget()
                    await self.send(compact_json({"error": error.to_json() | {"message": in_words(error)}}))
                    if error.status in (401, 403):
                        await self.close(UNAUTHORIZED)
                        return
                await asyncio.sleep(wait)
        finally:
            for user in counted:
                _open[user] -= 1
                if not _open[user]:
                    del _open[user]

    async def _identify(self) -> None:
        """Charges the rest of this task to the viewer."""
        http = handshake(self.scope)
        credential = WebSocketProtocol.read_credentials(http) or http.COOKIES.get(settings.SESSION_COOKIE_NAME, "")
        await owners.identify(f"feed {credential}", lambda: self._feed.viewer(http))

    def _frame(self) -> tuple[dict[str, Any], float, float]:
        """Also returns the processor time that it took, and the time in all, which includes PostgreSQL's work."""
        busy, started = time.thread_time(), time.monotonic()
        frame = self._feed.frame(handshake(self.scope))
        return frame, time.thread_time() - busy, time.monotonic() - started

    def _pace(self, busy: float, lasted: float) -> float:
        """Users get equal parts of the share, so that one who opens many pages slows only their own."""
        feeds = max(1, len(_open) * _open[sharing.owner.get()])
        return max(FRAME_SECONDS[self._feed.page], min(LONGEST_WAIT, busy * feeds / PROCESSOR_SHARE), 5 * lasted)
