"""What every authenticated route shares: who is calling, and how a body is read."""

from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest
from rest_framework.authentication import BaseAuthentication, SessionAuthentication
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.request import Request
from rest_framework.views import APIView

from requests_app.access import Caller, no_credentials
from requests_app.admission.decoding import decode
from requests_app.errors import ApiError


class KeyOrStaffLogin(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[Any, Caller]:
        plain: Any = request._request  # DRF's own `user` and `POST` would authenticate again and parse the body
        if header := plain.headers.get("Authorization"):
            caller = Caller.from_authorization(header)
        elif plain.user.is_active and plain.user.is_staff:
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
    authentication_classes = [KeyOrStaffLogin]
    content_negotiation_class = AlwaysJson
    metadata_class = None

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
            limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
            raise ApiError("body_too_large", f"The body may have at most {limit} bytes.") from None
        return empty if empty is not None and not data.strip() else decode(data, plain.encoding)

    def header_label(self) -> str | None:
        label = self.request.headers.get("X-Request-Id", "")
        try:
            return label.encode("latin-1").decode()  # Django reads headers as Latin-1, and clients send UTF-8
        except UnicodeError:
            return label
