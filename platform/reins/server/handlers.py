"""The ways in which Django handles a call: on the event loop, on a pool of threads, or in its own usual way."""

import asyncio
import logging
import tempfile
from contextlib import suppress
from functools import lru_cache
from typing import IO, Any

from asgiref.sync import ThreadSensitiveContext
from corsheaders.middleware import CorsMiddleware as BaseCorsMiddleware
from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.exception import convert_exception_to_response
from django.db import close_old_connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.middleware.security import SecurityMiddleware
from django.urls import ResolverMatch, get_resolver, set_script_prefix
from django.utils.cache import patch_vary_headers

from reins.server import limiters, middleware
from reins.server.static import read_chunks
from requests_app.api.event_streams import EventStream
from requests_app.api.failures import refuse
from requests_app.core import sharing
from requests_app.core.errors import ApiError
from requests_app.core.threads import Threads

LARGE_REPLY_BYTES = 2**18
SHORT_PATH = 32  # characters

log = logging.getLogger(__name__)


class Handler(ASGIHandler):
    """Runs all of the middleware, and gives each call a thread for that."""

    async def read_body(self, receive: Any) -> Any:
        return (await receive())["file"]

    async def run_get_response(self, request: Any) -> HttpResponseBase:
        response = await self._respond(request)
        if isinstance(response, HttpResponse) and len(response.content) > LARGE_REPLY_BYTES:
            return await _within_share(request, response)
        return response

    async def _respond(self, request: Any) -> HttpResponseBase:
        return await super().run_get_response(request)


class QuickHandler(Handler):
    """Runs only the CORS and security middleware, on the event loop. A call with a key needs no session or CSRF check.

    Django's own handler would give each call a thread for its whole life, and switch to it twice for each middleware.
    It would also switch threads to send `request_started` and `request_finished`, whose receivers look after that
    thread's database connection. These calls use the database only on pools, so this sends neither signal.
    """

    _middleware_chain: Any

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        call = scope["protocol"]
        call.end_with_client()
        set_script_prefix(scope["root_path"])
        request, response = self.create_request(scope, call.body)
        response = response or await self.run_get_response(request)
        if isinstance(response, EventStream) and response.is_unchanged:
            scope["outlet"] = call
        await self.send_response(response, send)

    def resolve_request(self, request: Any) -> ResolverMatch:
        if len(request.path_info) > SHORT_PATH or hasattr(request, "urlconf"):
            return super().resolve_request(request)
        request.resolver_match = _resolve(request.path_info)
        return request.resolver_match

    def make_view_atomic(self, view: Any) -> Any:
        return view  # The settings may not have ATOMIC_REQUESTS.

    async def _respond(self, request: Any) -> HttpResponseBase:
        return await self._middleware_chain(request)

    def load_middleware(self, is_async: bool = False) -> None:
        self._view_middleware: list[Any] = []
        self._template_response_middleware: list[Any] = []
        self._exception_middleware: list[Any] = []
        self._view: Any = convert_exception_to_response(self._get_response_async)  # type: ignore[attr-defined]
        self._security = SecurityMiddleware(self._view)
        self._middleware_chain = convert_exception_to_response(CorsMiddleware(convert_exception_to_response(self._run)))

    async def _run(self, request: Any) -> HttpResponseBase:
        response: Any = None
        if not request.path_info.startswith("/health"):  # a load balancer checks health by IP address, and without TLS
            request.get_host()  # it raises unless the host is allowed
            response = self._security.process_request(request)
        if refusal := request.scope.get("refusal"):
            response = response or refuse(request, refusal)
        response = response or await self._view(request)
        if isinstance(response, HttpResponse):
            response["Content-Length"] = len(response.content)
        return self._security.process_response(request, response)


class ExtendedHandler(QuickHandler):
    """Runs all of a changed MIDDLEWARE on the event loop."""

    def load_middleware(self, is_async: bool = False) -> None:
        super().load_middleware(is_async)
        self._middleware_chain = middleware.chain(self._view)

    async def _respond(self, request: Any) -> HttpResponseBase:
        async with (
            ThreadSensitiveContext()
        ):  # A middleware that asks for a thread gets its own, and waits for no other.
            return await super()._respond(request)


class PageHandler(Handler):
    """Computes a page, with all of the middleware, on a pool of threads. Sending the page holds no thread."""

    def __init__(self) -> None:
        super().__init__()
        self._signed_in = Threads("pages", 4, per_owner=3)
        self._anonymous = Threads("anonymous pages", 1)
        self._logins = Threads("logins", 1)  # checking a password takes a good part of a second
        self._sign_ons = Threads("sign-ons", 8, per_owner=4)  # these wait for the identity provider

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self.handle(scope, receive, send)

    def load_middleware(self, is_async: bool = False) -> None:
        super().load_middleware(is_async=False)

    async def _respond(self, request: Any) -> HttpResponseBase:
        with suppress(RequestDataTooBig):
            _ = request.body  # it must be read now, since Django closes its stream when the client leaves
        owner = request.scope["owner"]
        if request.path_info.startswith("/account/sign-on/"):
            return await self._sign_ons.run_unchecked(self._compute, request)
        if not owner.has_login:
            threads = self._logins if request.method == "POST" else self._anonymous
            return await threads.run_unchecked(self._compute, request)
        sharing.owner.set(owner.account(request.path_info))
        return await self._signed_in.run_unchecked(self._compute, request)

    def _compute(self, request: HttpRequest) -> HttpResponseBase:
        set_script_prefix(request.META["SCRIPT_NAME"])  # Django keeps it for each thread
        try:
            return self.get_response(request)
        finally:
            close_old_connections()


class CorsMiddleware(BaseCorsMiddleware):
    """Allows whatever headers a preflight asks for, since each client library adds its own."""

    def add_response_headers(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        if "HTTP_ORIGIN" not in request.META and request._cors_enabled:  # type: ignore[attr-defined]
            # That is all that the library would do, after parsing every header.
            patch_vary_headers(response, ["origin"])
            return response
        super().add_response_headers(request, response)
        requested = request.headers.get("Access-Control-Request-Headers")
        if requested and "Access-Control-Allow-Headers" in response:
            response["Access-Control-Allow-Headers"] = requested
            patch_vary_headers(response, ["Access-Control-Request-Headers"])
        return response


def handler_for_keys(quick: QuickHandler, full: Handler) -> Handler:
    """The quickest handler that can run the MIDDLEWARE of the settings, for API calls with a key."""
    if tuple(settings.MIDDLEWARE) == settings.STANDARD_MIDDLEWARE:
        return quick
    if not (slow := middleware.needing_threads()):
        return ExtendedHandler()
    log.warning(
        "Every API call is slower, and holds a thread while it is open, because of the middleware %s. Write it as an "
        "`async` function or `__call__`, with `async_capable = True` and no `process_` methods, to avoid that.",
        ", ".join(slow),
    )
    return full


@lru_cache(maxsize=256)
def _resolve(path: str) -> ResolverMatch:
    return get_resolver().resolve(path)


async def _within_share(request: Any, response: HttpResponse) -> HttpResponseBase:
    """Moves a large reply to a temporary file, where it waits for its client to read it."""
    cleanup, size = request.scope["cleanup"], len(response.content)
    file = await asyncio.to_thread(_spool, response.content)
    if file:
        cleanup.enter_context(file)
    limiter = limiters.replies_on_disk if file else limiters.replies_in_memory
    claim = limiter.claim(request.scope["owner"].account(request.path_info), size)
    cleanup.callback(claim.release)
    sent: HttpResponseBase
    if not claim.granted.is_set():
        message = f"One user may have {limiter.share // limiters.MEGABYTE} MiB of replies unread. Read those first."
        refusal = refuse(request, ApiError("too_many_requests", message, is_final=request.method != "GET"))
        sent, size = refusal, len(refusal.content)
    elif file:
        sent = StreamingHttpResponse(read_chunks(file), status=response.status_code, headers=response.headers)
    else:
        return response
    for name, value in response.items():
        sent.setdefault(name, value)
    sent["Content-Length"], sent.cookies = size, response.cookies
    response.content = b""
    return sent


def _spool(content: bytes) -> IO[bytes] | None:
    with suppress(OSError):  # the disk is full
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if file.write(content) == len(content):
            file.seek(0)
            return file
    return None
