"""Two ways through Django: a short one for programs, and the whole middleware for pages and logins."""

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


class CorsMiddleware(middleware.CorsMiddleware):
    """Allows whatever headers a preflight asks for, since each client library adds its own."""

    def add_response_headers(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        super().add_response_headers(request, response)
        asked = request.headers.get("Access-Control-Request-Headers")
        if asked and "Access-Control-Allow-Headers" in response:
            response["Access-Control-Allow-Headers"] = asked
            patch_vary_headers(response, ["Access-Control-Request-Headers"])
        return response


PAGES_AT_ONCE = 4  # each has a thread and a database connection


class HttpRouter:
    def __init__(self) -> None:
        self._short, self._whole = ShortHandler(), ASGIHandler()
        self._pages = asyncio.Semaphore(PAGES_AT_ONCE)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if not re.match(settings.API_PATHS, scope["path"]):
            async with self._pages:
                await self._whole(scope, receive, send)
        elif _may_use_a_login(dict(scope["headers"])):
            await self._whole(scope, receive, send)
        else:
            await self._short.handle(scope, receive, send)


def _may_use_a_login(headers: dict[bytes, bytes]) -> bool:
    return b"cookie" in headers and b"authorization" not in headers


class ShortHandler(ASGIHandler):
    """Django's own way gives each call a thread for as long as it lasts, and crosses to it twice for each middleware.

    A call with a key needs no session, CSRF check or messages, and the API's views bring their own threads.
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
        if not request.path.startswith("/health"):  # a load balancer asks by address, and without TLS
            request.get_host()  # it raises unless the host is allowed
            redirect = self._security.process_request(request)
        response = redirect or await self._view(request)
        if isinstance(response, HttpResponse):
            response["Content-Length"] = len(response.content)
        return self._security.process_response(request, response)


sockets = [
    re_path(r"^ws/v1/generate/?$", GenerateConsumer.as_asgi()),
    re_path(r"^ws/dashboard$", DashboardConsumer.as_asgi()),
    re_path("", NoSuchRouteConsumer.as_asgi()),
]
protocols = ProtocolTypeRouter({"http": HttpRouter(), "websocket": URLRouter(sockets)})
