"""What each API builds on: a Protocol translates one wire format, and the base views run it over HTTP."""

import asyncio
import inspect
import io
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse, StreamingHttpResponse
from rest_framework.authentication import SessionAuthentication
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.request import Request as ApiRequest
from rest_framework.response import Response
from rest_framework.views import APIView

from requests_app.admission.calls import Call, prepare_all
from requests_app.admission.idempotency import Retry
from requests_app.admission.requests import AnyRequest, RequestContext
from requests_app.api import intake, replies
from requests_app.api.decoding import decode, one_call
from requests_app.auth import owners
from requests_app.auth.callers import Caller, no_credentials
from requests_app.core import json_text, limits, threads
from requests_app.core.errors import CODES, ApiError
from requests_app.models import Request
from requests_app.reporting import tracing
from requests_app.streaming.broker import ChoiceUpdate, Subscription

T = TypeVar("T")
Json = dict[str, Any]

SESSION_HEADERS = ("X-Session-Id", "X-Claude-Code-Session-Id", "Session-Id")  # the last is Codex's
INLINE_SIZE = 300  # about a millisecond of encoding, in the units of `size_of`


class Protocol(ABC):
    """One call in one wire format. An instance parses the call's body, and then encodes its request's output.

    It only translates. Admitting, streaming and aborting are the same for every format.
    """

    endpoint: str | None = None  # None if the body decides
    repeated_size = 0  # of what a reply repeats from the body, in the units of `size_of`
    streams = False  # whether the body asked for events, and not for one reply
    id_headers: tuple[str, ...] = ("X-Request-Id",)  # the reply's headers that have the request's id

    @staticmethod
    def read_credentials(http: HttpRequest) -> str | None:
        """The secret of the API key or browser token that the call presents, if it presents one."""
        if not (header := http.headers.get("Authorization")):
            return http.headers.get("X-Api-Key", "").strip() or None
        scheme, _, secret = header.strip().partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise no_credentials()
        return secret.strip()

    @staticmethod
    def encode_error(error: Json) -> Json:
        """The reply's body for an error, which is given as `ApiError.to_json` returns it."""
        return {"error": error}

    def read_call(self, context: RequestContext, read_body: Callable[[], Any], idempotency_key: str = "") -> Call:
        """A call that cannot be read carries its error, so that admission records the refusal like any other."""
        call = Call(self.identify(context, None))
        try:
            with one_call():
                call.context = self.identify(context, read_body())
                if idempotency_key:
                    call.retry = Retry.of(idempotency_key, self.endpoint, call.context.body)
                self.add_requests(call, context)
        except ApiError as error:
            call.error = error.detached()
        return call

    def add_requests(self, call: Call, context: RequestContext) -> None:
        """A protocol whose body can hold several requests overrides this, and identifies each from `context`."""
        call.add(self.parse(call.context))

    @abstractmethod
    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        """Add the body, a new id and the names that the body gives. It must not raise, whatever the body is."""

    @abstractmethod
    def parse(self, context: RequestContext) -> AnyRequest:
        """Validate and translate `context.body`."""

    # A stream is made of the frames that these return: `begin`, then `encode` for each batch of updates, then `finish`.

    def begin(self, request: Request) -> list[str]:
        return []

    def encode(self, subscription: Subscription, updates: list[ChoiceUpdate]) -> list[str]:
        return []

    def keep_alive(self) -> list[str]:
        """What to send when a stream has been silent for long."""
        return []

    def finish(self, subscription: Subscription) -> list[str]:
        return []

    async def reply(self, request: Request, subscription: Subscription) -> Json:
        """The body of a reply that is not streamed. Its `choices` may be a `replies.Builder`."""
        raise NotImplementedError


class AlwaysJson(BaseContentNegotiation):
    """Ignores `Accept`, because clients that stream send `text/event-stream` and still expect errors as JSON."""

    def select_renderer(self, request: ApiRequest, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class ApiView(APIView):
    """A plain handler runs on a fixed pool of threads, so that any number of calls share a few database connections.

    An `async` handler runs on the event loop. It authenticates by calling `read_call`.
    """

    authentication_classes = []
    content_negotiation_class = AlwaysJson
    metadata_class = None
    view_is_async = True
    protocol: type[Protocol] = Protocol  # type: ignore[type-abstract]  # most views use only its static methods
    get_threads = threads.reading
    post_threads = threads.admission
    ends_with_client = False  # otherwise a client may send an abort or a background request, and leave at once
    caller: Caller

    async def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self._turn = AsyncExitStack()
        self.request = self.initialize_request(request)
        answer = self._answer(request, kwargs)
        if request.method in ("POST", "PATCH", "DELETE") and not self.ends_with_client:
            return await _to_the_end(answer)
        return await answer

    async def _answer(self, http: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
        try:
            await owners.identify(self._credential(http), lambda: self._authenticate(http))
            if http.method == "POST" and inspect.iscoroutinefunction(post := getattr(self, "post", None)):
                async with self._turn:
                    return await post(self.request, **kwargs)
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
        if not credential:
            raise no_credentials()
        return credential

    def _authenticate(self, http: Any) -> Caller:
        try:
            if secret := self.protocol.read_credentials(http):
                return Caller.with_key(secret)
            if not (
                hasattr(http, "session") and http.user.is_active and (caller := Caller.with_login(http.user._wrapped))
            ):
                raise no_credentials()
        except ApiError:
            owners.forget(self._credential(http))
            raise
        with suppress(RequestDataTooBig):
            _ = http.body  # The CSRF check may parse the body as a form, after which it could not be read.
        SessionAuthentication().enforce_csrf(http)
        return caller

    def read_body(self, empty: Any = None) -> Any:
        """The body as JSON, whatever its Content-Type says, because curl calls every body a form."""
        http: Any = self.request._request
        try:
            data = http.body
        except RequestDataTooBig:
            raise ApiError("body_too_large", f"The body may have at most {limits.BODY_BYTES} bytes.") from None
        http._body, http._stream = b"", io.BytesIO()  # The request lives as long as its reply, which may be hours.
        return empty if empty is not None and not data.strip() else decode(data, http.encoding)

    async def read_call(self, protocol: Protocol) -> Call:
        """Authenticate, then parse and prepare a body for generation. The user has the turn until `_turn` is closed."""

        def read() -> Call:
            self.initial(self.request)
            session = next(filter(None, map(self._header, SESSION_HEADERS)), None)
            label, parent = self._header("X-Request-Id") or None, tracing.parent_in(self._header("Traceparent"))
            context = RequestContext(self.caller, label=label, session=session, traceparent=parent)
            return prepare_all(protocol.read_call(context, self.read_body, self._header("Idempotency-Key")))

        await self._turn.enter_async_context(intake.turn(body_size(self.request._request)))
        return await threads.admission.run(read)

    def _render(self, request: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
        with one_call():
            response = super().dispatch(request, **kwargs)
        if isinstance(response, Response):  # Django would hand a response that is not rendered to one more thread
            return HttpResponse(response.render().content, status=response.status_code, headers=response.headers)
        return response

    def _header(self, name: str) -> str:
        value = self.request.headers.get(name, "")
        try:
            return value.encode("latin-1").decode()  # Django reads headers as Latin-1, and clients send UTF-8
        except UnicodeError:
            return value


class GenerationView(ApiView):
    """Admits a request, and sends its output in the view's `protocol`. A waiting client holds no thread."""

    ends_with_client = True

    def new_protocol(self) -> Protocol:
        return self.protocol()

    async def post(self, request: Any) -> HttpResponseBase:
        protocol = self.new_protocol()
        async with self._turn:
            row, subscription = await request.scope["connection"].start(await self.read_call(protocol))
        headers = dict.fromkeys(protocol.id_headers, row.public_id)
        if protocol.streams:
            return event_stream(encode_stream(protocol, row, subscription), headers)

        reply, status = await protocol.reply(row, subscription), 200
        if not row.background and (error := subscription.result().error):
            # The output so far and its usage stand beside the error.
            reply, (status, _) = reply | protocol.encode_error(error), CODES[error["code"]]
            headers["X-Should-Retry"] = "false"
        if callable(reply.get("choices")):
            return replies.reply_with_builder(row.user_id, reply, "choices", status, headers)
        size = protocol.repeated_size + subscription.piece_count
        return HttpResponse(await build(size, json_text.dumps, reply), "application/json", status, headers=headers)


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


def event_stream(events: AsyncIterator[bytes], headers: dict[str, str]) -> StreamingHttpResponse:
    headers = headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingHttpResponse(events, content_type="text/event-stream; charset=utf-8", headers=headers)


async def encode_stream(protocol: Protocol, request: Request, subscription: Subscription) -> AsyncIterator[bytes]:
    total = protocol.repeated_size + request.choice_count
    yield "".join(await build(total, protocol.begin, request)).encode()  # even an empty chunk sends the headers
    interval, sent_at = settings.REINS_KEEPALIVE_SECONDS, time.monotonic()
    last: list[str] = []
    async for updates in subscription.updates(timeout=interval):
        total += (size := size_of(updates))
        frames = await build(size, protocol.encode, subscription, updates)
        if subscription.final:  # these share a write with the closing frames
            last = frames
            continue
        # There is nothing to send while the request is queued, or in the middle of a tool call.
        if not frames and (not updates or time.monotonic() - sent_at >= interval):
            frames = protocol.keep_alive()
        if frames:
            sent_at = time.monotonic()
            yield "".join(frames).encode()
    yield "".join(last + await build(total, protocol.finish, subscription)).encode()


def size_of(updates: list[ChoiceUpdate]) -> int:
    """How many pieces and logprobs there are to encode."""
    size = len(updates)
    for update in updates:
        for _, marks in update.pieces:
            logprobs = marks and marks.get("logprobs")
            size += len(logprobs) * (1 + len(logprobs[-1][2])) if logprobs else 1
    return size


async def build(size: int, make: Callable[..., T], *args: Any) -> T:
    """Builds a small part of a reply at once, and a large one off the event loop, in its user's turn."""
    return make(*args) if size <= INLINE_SIZE else await threads.encoding.run_unchecked(make, *args)
