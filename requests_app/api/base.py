"""The views that each API builds on. They run a Protocol over HTTP."""

import asyncio
import inspect
import io
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar
from urllib.parse import unquote

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.http.request import HttpHeaders
from rest_framework.authentication import SessionAuthentication
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.request import Request as ApiRequest
from rest_framework.response import Response
from rest_framework.views import APIView

from requests_app.admission.calls import Call, prepare_all
from requests_app.admission.requests import RequestContext
from requests_app.api import intake, replies
from requests_app.api.decoding import decode, one_call
from requests_app.api.event_streams import EventStream, build, encode_stream
from requests_app.api.protocol import Protocol
from requests_app.auth import local, owners
from requests_app.auth.callers import Caller, no_credentials
from requests_app.core import json_text, limits, threads
from requests_app.core.errors import CODES, ApiError
from requests_app.reporting import tracing
from requests_app.streaming.answering import learn_model

T = TypeVar("T")

# X-Session-Id, X-Claude-Code-Session-Id, and Codex's Session-Id
_SESSION_HEADERS = ("HTTP_X_SESSION_ID", "HTTP_X_CLAUDE_CODE_SESSION_ID", "HTTP_SESSION_ID")


class AlwaysJson(BaseContentNegotiation):
    """Ignores `Accept`, because clients that stream send `text/event-stream` and still expect errors as JSON."""

    def select_renderer(self, request: ApiRequest, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class ApiView(APIView):
    """A plain handler runs on a fixed pool of threads, so that any number of calls share a few database connections.

    An `async` handler runs on the event loop, with Django's own request and nothing of DRF's dispatch. It authenticates
    by calling `read_call`.
    """

    authentication_classes = []
    content_negotiation_class = AlwaysJson
    metadata_class = None
    view_is_async = True
    protocol: type[Protocol] = Protocol  # type: ignore[type-abstract]  # most views use only its static methods
    get_threads = threads.reading
    post_threads = threads.admission
    ends_with_client = False  # otherwise a client may send an abort or a background request, and leave at once
    takes_any_login = False  # otherwise only the logins of staff and of teams' admins count
    caller: Caller
    request: Any  # Django's, until DRF's dispatch replaces it

    async def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self._permit = AsyncExitStack()
        self._http: Any = request
        self.request = request
        answer = self._answer(request, kwargs)
        if request.method in ("POST", "PATCH", "DELETE") and not self.ends_with_client:
            return await _to_the_end(answer)
        return await answer

    async def _answer(self, http: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
        try:
            await owners.identify(self._credential(http), lambda: self._authenticate(http))
            if http.method == "POST" and inspect.iscoroutinefunction(post := getattr(self, "post", None)):
                async with self._permit:
                    return await post(http, **kwargs)
            pool = self.post_threads if http.method in ("POST", "PATCH", "DELETE") else self.get_threads
            return await pool.run(self._render, http, kwargs)
        except Exception as error:
            return self.handle_exception(error)

    def perform_authentication(self, request: Any) -> None:
        # It is given Django's request, since DRF's own `POST`, which the CSRF check reads, would parse the body.
        self.caller = self._authenticate(request._request)
        request.user, request.auth = self.caller.user, self.caller

    def _credential(self, http: HttpRequest) -> str:
        credential = self.protocol.read_credentials(http) or http.COOKIES.get(settings.SESSION_COOKIE_NAME)
        if not (credential or local.is_local(scope_of(http))):
            raise no_credentials(local.explain(scope_of(http)))
        return credential or local.CREDENTIAL

    def _authenticate(self, http: Any) -> Caller:
        try:
            if secret := self.protocol.read_credentials(http):
                return Caller.with_key(secret)
            if local.is_local(scope_of(http)):
                return Caller.local()
            if not (hasattr(http, "session") and http.user.is_active):
                raise no_credentials()
            if not ((caller := Caller.with_login(user := http.user._wrapped)) or self.takes_any_login):
                raise no_credentials()
        except ApiError:
            owners.forget(self._credential(http))
            raise
        with suppress(RequestDataTooBig):
            _ = http.body  # The CSRF check may parse the body as a form, after which it could not be read.
        SessionAuthentication().enforce_csrf(http)
        return caller or Caller(user, may_generate=False)

    def read_body(self, empty: Any = None) -> Any:
        """The body as JSON, whatever its Content-Type says, because curl calls every body a form."""
        http = self._http
        try:
            data = http.body
        except RequestDataTooBig:
            raise ApiError("body_too_large", f"The body may have at most {limits.BODY_BYTES} bytes.") from None
        http._body, http._stream = b"", io.BytesIO()  # The request lives as long as its reply, which may be hours.
        return empty if empty is not None and not data.strip() else decode(data, http.encoding)

    async def read_call(self, protocol: Protocol) -> Call:
        """Authenticates, then parses and prepares a body for generation, under a permit that `_permit` releases."""

        def read() -> Call:
            self.caller = self._authenticate(http)
            label, parent = (
                header(http, "HTTP_X_REQUEST_ID") or None,
                tracing.parent_in(header(http, "HTTP_TRACEPARENT")),
            )
            context = RequestContext(self.caller, label=label, traceparent=parent, **names_in(http))
            return prepare_all(protocol.read_call(context, self.read_body, header(http, "HTTP_IDEMPOTENCY_KEY")))

        http, size = self._http, body_size(self._http)
        if permit := scope_of(http).get("permit"):
            permit.end()  # From here on, the intake bounds what a user's calls may take.
        await self._permit.enter_async_context(intake.permit(size))
        return await intake.prepare(size, self._credential(http), read)

    def _render(self, request: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
        with one_call():
            response = super().dispatch(request, **kwargs)
        if isinstance(response, Response):  # Django would hand a response that is not rendered to one more thread
            return HttpResponse(response.render().content, status=response.status_code, headers=response.headers)
        return response


class GenerationView(ApiView):
    """Admits a request, and sends its output in the view's `protocol`. A waiting client holds no thread."""

    ends_with_client = True

    def new_protocol(self) -> Protocol:
        return self.protocol()

    async def post(self, request: Any) -> HttpResponseBase:
        protocol = self.new_protocol()
        async with self._permit:
            row, subscription = await request.scope["connection"].start(await self.read_call(protocol))
        headers = dict.fromkeys(protocol.id_headers, row.public_id)
        if protocol.streams:
            return EventStream(encode_stream(protocol, row, subscription, request.scope), headers, protocol.stream_type)

        if row.fallbacks and not row.background:
            await learn_model(row, subscription)
        reply, status = await protocol.reply(row, subscription), 200
        if not row.background and (error := protocol.error_in(subscription.result())):
            # The output so far and its usage stand beside the error.
            reply, (status, _) = reply | protocol.encode_error(error), CODES[error["code"]]
            headers["X-Should-Retry"] = "false"
        for name in "choices", "logprobs":
            if callable(reply.get(name)):
                return replies.reply_with_builder(row.user_id, reply, name, status, headers)
        size = protocol.repeated_size + subscription.piece_count
        return HttpResponse(await build(size, json_text.dumps, reply), "application/json", status, headers=headers)


def scope_of(http: HttpRequest) -> dict[str, Any]:
    """A request that a test makes without a server has none."""
    return getattr(http, "scope", {})


def header(http: HttpRequest, key: str) -> str:
    """A header's text, in UTF-8, by its key in `META`. A byte that is no part of a character is written as `\\xNN`."""
    value = http.META.get(key, "")
    return value and value.encode("latin-1").decode(errors="backslashreplace")  # Django has read it as Latin-1.


def names_in(http: HttpRequest) -> dict[str, Any]:
    """The session and the end user that a call's headers name, as fields of RequestContext."""
    sessions = (_configured(http, settings.REINS_SESSION_HEADER), *(header(http, key) for key in _SESSION_HEADERS))
    # Open WebUI percent-encodes a person's name, since a header is meant to be ASCII.
    end_user = unquote(_configured(http, settings.REINS_END_USER_HEADER), errors="backslashreplace")
    return {"session": next(filter(None, sessions), None), "named_end_user": end_user or None}


def _configured(http: HttpRequest, name: str) -> str:
    return name and header(http, HttpHeaders.to_wsgi_name(name))


def body_size(http: Any) -> int:
    if isinstance(http._stream, io.IOBase) and http._stream.seekable():  # A chunked body has no Content-Length.
        size = http._stream.seek(0, io.SEEK_END)
        http._stream.seek(0)
        return size
    return int(http.META.get("CONTENT_LENGTH") or 0)


async def _to_the_end(answer: Coroutine[Any, Any, T]) -> T:
    """A cancellation takes effect only once the work is done, because Django then closes the file that has the body."""
    task = asyncio.create_task(answer)
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])


def error_response(error: ApiError, protocol: type[Protocol] = Protocol) -> JsonResponse:
    response = JsonResponse(protocol.encode_error(error.to_json()), status=error.status)
    if error.status == 401:
        response["WWW-Authenticate"] = "Bearer"
    if error.is_final:
        response["X-Should-Retry"] = "false"
    elif error.status in (429, 503):
        response["Retry-After"] = error.retry_after
    for name in protocol.id_headers if error.request_id else ():
        response[name] = error.request_id or ""
    return response
