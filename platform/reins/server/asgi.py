"""Routes each ASGI call to a websocket consumer, or to Django with all of its middleware or only part of it."""

import asyncio
import re
from typing import Any

from channels.routing import ProtocolTypeRouter, URLRouter
from corsheaders import middleware
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.exception import convert_exception_to_response
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.security import SecurityMiddleware
from django.urls import re_path
from django.utils.cache import patch_vary_headers

from requests_app.api.websocket.consumer import GenerateConsumer, NoSuchRouteConsumer
from requests_app.api.websocket.dashboard import DashboardConsumer

MAX_CONCURRENT_PAGES = 4  # each one takes a thread and a database connection


def protocol_router() -> ProtocolTypeRouter:
    websockets = [
        re_path(r"^ws/v1/generate/?$", GenerateConsumer.as_asgi()),
        re_path(r"^ws/dashboard$", DashboardConsumer.as_asgi()),
        re_path("", NoSuchRouteConsumer.as_asgi()),
    ]
    return ProtocolTypeRouter({"http": HttpRouter(), "websocket": URLRouter(websockets)})


class HttpRouter:
    def __init__(self) -> None:
        self._api_handler, self._full_handler = ApiHandler(), ASGIHandler()
        self._pages = asyncio.Semaphore(MAX_CONCURRENT_PAGES)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope["headers"])
        if not re.match(settings.API_PATHS, scope["path"]):
            async with self._pages:
                await self._full_handler(scope, receive, send)
        elif b"cookie" in headers and b"authorization" not in headers:  # the call may rely on an admin session
            await self._full_handler(scope, receive, send)
        else:
            await self._api_handler.handle(scope, receive, send)


class ApiHandler(ASGIHandler):
    """Runs only the CORS and security middleware, on the event loop. A call with a key needs no session or CSRF check.

    Django's own handler would give each call a thread for its whole life, and switch to it twice for each middleware.
    """

    def load_middleware(self, is_async: bool = False) -> None:
        self._view_middleware: list[Any] = []
        self._template_response_middleware: list[Any] = []
        self._exception_middleware: list[Any] = []
        self._view: Any = convert_exception_to_response(self._get_response_async)  # type: ignore[attr-defined]
        self._security = SecurityMiddleware(self._view)
        self._middleware_chain = convert_exception_to_response(CorsMiddleware(convert_exception_to_response(self._run)))

    async def _run(self, request: HttpRequest) -> HttpResponseBase:
        redirect = None
        if not request.path.startswith("/health"):  # a load balancer checks health by IP address, and without TLS
            request.get_host()  # it raises unless the host is allowed
            redirect = self._security.process_request(request)
        response = redirect or await self._view(request)
        if isinstance(response, HttpResponse):
            response["Content-Length"] = len(response.content)
        return self._security.process_response(request, response)


class CorsMiddleware(middleware.CorsMiddleware):
    """Allows whatever headers a preflight asks for, since each client library adds its own."""

    def add_response_headers(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        super().add_response_headers(request, response)
        requested = request.headers.get("Access-Control-Request-Headers")
        if requested and "Access-Control-Allow-Headers" in response:
            response["Access-Control-Allow-Headers"] = requested
            patch_vary_headers(response, ["Access-Control-Request-Headers"])
        return response
