"""What every authenticated route shares: who is calling, where it runs, and how a body is read."""

import asyncio
from contextlib import suppress
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from rest_framework.authentication import BaseAuthentication, SessionAuthentication
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from requests_app.admission.context import RequestContext
from requests_app.admission.decoding import decode
from requests_app.api.failures import error_response
from requests_app.auth.callers import Caller, no_credentials
from requests_app.core import limits, threads
from requests_app.core.errors import ApiError, as_api_error


class KeyOrStaffLogin(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[Any, Caller]:
        plain: Any = request._request  # DRF's own `user` and `POST` would authenticate again and parse the body
        if header := plain.headers.get("Authorization"):
            caller = Caller.from_authorization(header)
        elif hasattr(plain, "session") and plain.user.is_active and plain.user.is_staff:
            SessionAuthentication().enforce_csrf(plain)
            caller = Caller(plain.user._wrapped)
        else:
            raise no_credentials()
        return caller.user, caller


class AlwaysJson(BaseContentNegotiation):
    """Ignores `Accept`: clients that stream send `text/event-stream`, and still expect errors as JSON."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class ApiView(APIView):
    """Its handlers run on a fixed set of threads, so any number of calls share a few database connections."""

    authentication_classes = [KeyOrStaffLogin]
    content_negotiation_class = AlwaysJson
    metadata_class = None
    view_is_async = True
    get_threads = threads.reading
    post_threads = threads.admission

    async def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        with suppress(RequestDataTooBig):
            _ = request.body  # now, since Django closes its stream when the client leaves
        try:
            return await self.respond(request, kwargs)
        except Exception as error:
            return error_response(as_api_error(error))

    async def respond(self, request: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
        if request.method not in ("POST", "PATCH", "DELETE"):
            return await self.get_threads.run(self._render, request, kwargs)
        # A client may send an abort, or a background request, and leave at once.
        return await asyncio.shield(self.post_threads.run(self._render, request, kwargs))

    def _render(self, request: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
        response = super().dispatch(request, **kwargs)
        if isinstance(response, Response):  # or Django would hand it to one more thread to render
            return HttpResponse(response.render().content, status=response.status_code, headers=response.headers)
        return response

    @property
    def caller(self) -> Caller:
        caller: Any = self.request.auth
        return caller

    def read_body(self, empty: Any = None) -> Any:
        """The body as JSON, whatever its Content-Type says: curl calls every body a form."""
        plain: HttpRequest = self.request._request
        try:
            data = plain.body
        except RequestDataTooBig:
            raise ApiError("body_too_large", f"The body may have at most {limits.BODY_BYTES} bytes.") from None
        return empty if empty is not None and not data.strip() else decode(data, plain.encoding)

    def door(self, **route: Any) -> RequestContext:
        label, key = (self._header(name) for name in ("X-Request-Id", "Idempotency-Key"))
        return RequestContext(self.caller, label=label, idempotency_key=key, **route)

    def _header(self, name: str) -> str:
        value = self.request.headers.get(name, "")
        try:
            return value.encode("latin-1").decode()  # Django reads headers as Latin-1, and clients send UTF-8
        except UnicodeError:
            return value
