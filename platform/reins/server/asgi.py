"""Gives each ASGI call its turn, and routes it to a websocket consumer or to one of Django's handlers."""

import re
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

from channels.routing import URLRouter
from django.conf import settings
from django.http.request import split_domain_port, validate_host
from django.urls import re_path

from reins.server import budgets, owners, static
from reins.server.budgets import Turn
from reins.server.handlers import Handler, PageHandler, QuickHandler
from reins.server.http import Request
from reins.server.owners import ANONYMOUS, Owner
from reins.server.websocket import WebSocket
from requests_app.admin.feed import FeedConsumer
from requests_app.api.health import describe_failure
from requests_app.api.websocket.consumer import GenerateConsumer, NoSuchRouteConsumer
from requests_app.api.websocket.responses import ResponsesConsumer
from requests_app.core.errors import ApiError
from requests_app.streaming.connection import ConnectionMiddleware
from requests_app.streaming.runtime import WebRuntime

WEBSOCKETS: dict[str, Any] = {
    "^ws/v1/generate/?$": GenerateConsumer,
    "^v1/responses/?$": ResponsesConsumer,
    "^ws/dashboard$": FeedConsumer,
    "": NoSuchRouteConsumer,
}
ANONYMOUS_FORM_BYTES = 2**16
_HEALTH = re.compile("/health(/live)?/?")
_PAGE_PATHS = "^/(account|admin|playground|static|ws)(/|$)"


class Application:
    """Its scope has the `protocol` that the call came on. It adds the call's `owner`, and a `cleanup` stack."""

    def __init__(self, runtime: WebRuntime) -> None:
        self._runtime = runtime
        self._quick, self._full, self._pages = QuickHandler(), Handler(), PageHandler()
        self._has_standard_middleware = tuple(settings.MIDDLEWARE) == settings.STANDARD_MIDDLEWARE
        self._static_path = static.static_path()
        static.files()
        routes = [re_path(pattern, consumer.as_asgi()) for pattern, consumer in WEBSOCKETS.items()]
        self._websockets = ConnectionMiddleware(URLRouter(routes), runtime)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        prefix, protocol = settings.REINS_PATH_PREFIX, scope.pop("protocol")
        path = without_prefix(scope["path"])
        with ExitStack() as cleanup:
            scope = scope | {"path": prefix + path, "root_path": prefix, "cleanup": cleanup, "runtime": self._runtime}
            if isinstance(protocol, WebSocket):
                await self._serve_websocket(protocol, scope, send)
            else:
                await self._serve_http(protocol, path, scope, receive, send)

    async def _serve_websocket(self, socket: WebSocket, scope: dict[str, Any], send: Any) -> None:
        scope["cleanup"].callback(socket.application_ended)
        if not self._runtime.has_started:
            socket.refuse(self._not_started())
            return
        owner = await owners.identify(dict(scope["headers"]))
        socket.connection.assign(owner)
        scope["cleanup"].callback((await _take_turn(owner, (owner, "handshakes"))).end)
        if socket.connection.is_open:
            await self._websockets(scope, socket.receive, send)

    async def _serve_http(self, request: Request, path: str, scope: dict[str, Any], receive: Any, send: Any) -> None:
        scope["cleanup"].enter_context(request.body)
        headers = dict(scope["headers"])
        owner = ANONYMOUS  # Health checks and static files need no credentials, and must work without the database.
        if _HEALTH.fullmatch(path):
            turn = await Turn.take(budgets.turns, (request.connection.owner, "health"))
        elif path.startswith(self._static_path):
            turn = await Turn.take(budgets.few_turns, (request.connection.owner, "static"))
        else:
            owner = await owners.identify(headers)
            request.connection.assign(owner)
            turn = await _take_turn(owner, owner.account(path))
        scope["cleanup"].callback(turn.end)
        if not request.connection.is_open and (owner == ANONYMOUS or scope["method"] == "GET"):
            return  # Other calls go on, because a client may send an abort and leave at once.

        async def receive_with_body() -> dict[str, Any]:
            return await receive() | {"file": request.body}

        async def send_after_turn(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                turn.end()
            await send(message)

        scope |= {"owner": owner, "refusal": request.refusal or self._refusal(path, request, owner)}
        application: Any = self._quick if scope["refusal"] else self._choose_handler(path, headers, owner)
        if self._runtime.has_started:
            application = ConnectionMiddleware(application, self._runtime)
        await application(scope, receive_with_body, send_after_turn)

    def _choose_handler(self, path: str, headers: dict[bytes, bytes], owner: Owner) -> Handler:
        if not re.match(settings.API_PATHS, path) and not path.startswith(self._static_path):
            return self._pages
        if self._has_standard_middleware:
            relies_on_login = owner.has_login and b"authorization" not in headers
            return self._full if relies_on_login else self._quick
        host, _ = split_domain_port(headers.get(b"host", b"").decode("latin-1"))
        is_probe = _HEALTH.fullmatch(path) and not validate_host(host, settings.ALLOWED_HOSTS)
        return self._quick if is_probe else self._full

    def _refusal(self, path: str, request: Request, owner: Owner) -> ApiError | None:
        if not self._runtime.has_started and not _HEALTH.fullmatch(path):
            return self._not_started()
        is_form = not owner.has_login and re.match(_PAGE_PATHS, path)
        if is_form and len(request.body.getvalue()) > ANONYMOUS_FORM_BYTES:
            return ApiError("body_too_large", f"Before login, a form may have at most {ANONYMOUS_FORM_BYTES} bytes.")
        return None

    def _not_started(self) -> ApiError:
        assert self._runtime.write_error  # the server listens only once the runtime has started, or failed to
        cause = describe_failure(self._runtime.write_error)
        return ApiError("database_unavailable", f"The database cannot be used just now: {cause}.")


def without_prefix(path: str) -> str:
    """The proxy strips the prefix. A client that reaches the server directly follows links that still have it."""
    prefix = settings.REINS_PATH_PREFIX
    if prefix and f"{path}/".startswith(f"{prefix}/") and not re.match(f"{settings.API_PATHS}|{_PAGE_PATHS}", path):
        return path.removeprefix(prefix) or "/"
    return path


async def _take_turn(owner: Owner, account: Hashable) -> Turn:
    return await Turn.take(budgets.few_turns if owner == ANONYMOUS else budgets.turns, account)
