"""Gives each ASGI call its permit, and routes it to a websocket consumer or to one of Django's handlers."""

from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

from channels.routing import URLRouter
from django.conf import settings
from django.http.request import split_domain_port, validate_host
from django.urls import re_path

from reins.server import limiters, owners, paths, static
from reins.server.exchange import Exchange
from reins.server.handlers import Handler, PageHandler, QuickHandler, handler_for_keys
from reins.server.limiters import Permit
from reins.server.owners import ANONYMOUS, Owner
from reins.server.websocket import WebSocket
from requests_app.admin.feed import FeedConsumer
from requests_app.api.health import describe_failure
from requests_app.api.websocket.consumer import GenerateConsumer, NoSuchRouteConsumer
from requests_app.api.websocket.responses import ResponsesConsumer
from requests_app.core.errors import ApiError
from requests_app.streaming.connection import ClientConnection, ConnectionMiddleware
from requests_app.streaming.runtime import WebRuntime

WEBSOCKETS: dict[str, Any] = {
    "^ws/v1/generate/?$": GenerateConsumer,
    "^v1/responses/?$": ResponsesConsumer,
    "^ws/dashboard$": FeedConsumer,
    "": NoSuchRouteConsumer,
}
ANONYMOUS_FORM_BYTES = 2**16


class Application:
    """Its scope has the `protocol` that the call came on. It adds an `owner`, a `permit` and a `cleanup` stack."""

    def __init__(self, runtime: WebRuntime) -> None:
        self._runtime = runtime
        self._quick, self._full, self._pages = QuickHandler(), Handler(), PageHandler()
        self._with_key = handler_for_keys(self._quick, self._full)
        self._static_path = static.static_path()
        static.files()
        routes = [re_path(pattern, consumer.as_asgi()) for pattern, consumer in WEBSOCKETS.items()]
        self._websockets = ConnectionMiddleware(URLRouter(routes), runtime)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        prefix, protocol = settings.REINS_PATH_PREFIX, scope["protocol"]
        path = paths.without_prefix(scope["path"])
        with ExitStack() as cleanup:
            scope |= {"path": prefix + path, "root_path": prefix, "cleanup": cleanup, "runtime": self._runtime}
            if isinstance(protocol, WebSocket):
                await self._serve_websocket(protocol, scope, send)
            else:
                await self._serve_http(protocol, path, scope, receive, send)

    async def _serve_websocket(self, socket: WebSocket, scope: dict[str, Any], send: Any) -> None:
        scope["cleanup"].callback(socket.application_ended)
        if not self._runtime.has_started:
            socket.refuse(self._not_started())
            return
        owner = await owners.identify(scope)
        socket.connection.assign(owner)
        scope["cleanup"].callback((await _take_permit(owner, (owner, "handshakes"))).end)
        if socket.connection.is_open:
            await self._websockets(scope, socket.receive, send)

    async def _serve_http(self, call: Exchange, path: str, scope: dict[str, Any], receive: Any, send: Any) -> None:
        scope["cleanup"].push(call.body.__exit__)
        owner = ANONYMOUS  # Health checks and static files need no credentials, and must work without the database.
        if paths.HEALTH.fullmatch(path):
            permit = await Permit.take(limiters.permits, (call.connection.owner, "health"))
        elif path.startswith(self._static_path):
            permit = await Permit.take(limiters.few_permits, (call.connection.owner, "static"))
        else:
            owner = await owners.identify(scope)
            call.connection.assign(owner)
            permit = await _take_permit(owner, owner.account(path))
        call.permit = permit
        if not call.connection.is_open and (owner == ANONYMOUS or scope["method"] == "GET"):
            return  # Other calls go on, because a client may send an abort and leave at once.

        scope |= {"owner": owner, "permit": permit, "refusal": call.refusal or self._refusal(path, call, owner)}
        handler: Any = self._quick if scope["refusal"] else self._choose_handler(path, call.headers, owner)
        if not self._runtime.has_started:
            await handler(scope, receive, send)
            return
        with ClientConnection(self._runtime.clients, is_http=True) as scope["connection"]:
            await handler(scope, receive, send)

    def _choose_handler(self, path: str, headers: dict[bytes, bytes], owner: Owner) -> Handler:
        if not paths.API.match(path) and not path.startswith(self._static_path):
            return self._pages
        if paths.HEALTH.fullmatch(path):
            host, _ = split_domain_port(headers.get(b"host", b"").decode("latin-1"))
            if not validate_host(host, settings.ALLOWED_HOSTS):  # A load balancer asks by IP address.
                return self._quick
        relies_on_login = owner.has_login and b"authorization" not in headers
        return self._full if relies_on_login else self._with_key

    def _refusal(self, path: str, call: Exchange, owner: Owner) -> ApiError | None:
        if not self._runtime.has_started and not paths.HEALTH.fullmatch(path):
            return self._not_started()
        is_form = not owner.has_login and paths.PAGES.match(path)
        if is_form and call.body_size > ANONYMOUS_FORM_BYTES:
            return ApiError("body_too_large", f"Before login, a form may have at most {ANONYMOUS_FORM_BYTES} bytes.")
        return None

    def _not_started(self) -> ApiError:
        assert self._runtime.write_error  # the server listens only once the runtime has started, or failed to
        cause = describe_failure(self._runtime.write_error)
        return ApiError("database_unavailable", f"The database cannot be used just now: {cause}.")


async def _take_permit(owner: Owner, account: Hashable) -> Permit:
    return await Permit.take(limiters.few_permits if owner == ANONYMOUS else limiters.permits, account)
