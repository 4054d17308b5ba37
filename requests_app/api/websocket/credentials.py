"""Who opened a websocket."""

from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.db import SessionStore
from django.core.handlers.asgi import ASGIRequest

from requests_app.api.websocket.frames import KEY_PREFIX, WebSocketProtocol
from requests_app.auth import local, owners
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError

SUBPROTOCOL = "reins.v1"
UNAUTHORIZED = 4401


async def identify(scope: dict[str, Any]) -> None:
    """Charges the rest of this task, and the tasks that it starts, to the socket's user."""
    await owners.identify(credential_of(scope), lambda: authenticate(scope))


def authenticate(scope: dict[str, Any]) -> Caller:
    """Returns the socket's caller. It is called again for each frame, so that a revoked key stops working at once."""
    request = handshake(scope)
    if (secret := WebSocketProtocol.read_credentials(request)) is not None:
        return Caller.with_key(secret)
    if local.is_local(scope):
        return Caller.local()

    if (caller := Caller.with_login(signed_in(request))) is None:
        raise ApiError(
            "invalid_api_key",
            f"Send an API key, as the header `Authorization: Bearer KEY` or the subprotocols `{SUBPROTOCOL}` and "
            f"`{KEY_PREFIX}KEY`.{local.explain(scope)}",
        )
    return caller


def signed_in(request: ASGIRequest) -> Any:
    """The user of a handshake's session, who may be anonymous."""
    request.session = SessionStore(request.COOKIES.get(settings.SESSION_COOKIE_NAME))
    user = auth.get_user(request)
    # A login counts only from our own pages, because a browser sends its cookies whichever site opens the socket.
    if user.is_active and not _is_own_origin(request.headers.get("Origin", ""), request.headers.get("Host")):
        raise ApiError("invalid_api_key", "A login counts only on this server's own pages. Send an API key.")
    return user


def credential_of(scope: dict[str, Any]) -> str:
    request = handshake(scope)
    presented = WebSocketProtocol.read_credentials(request) or request.COOKIES.get(settings.SESSION_COOKIE_NAME)
    return presented or (local.CREDENTIAL if local.is_local(scope) else "")


def handshake(scope: dict[str, Any]) -> ASGIRequest:
    return ASGIRequest(scope | {"method": "GET"}, BytesIO())


def _is_own_origin(origin: str, host: str | None) -> bool:
    try:
        return origin in settings.CSRF_TRUSTED_ORIGINS or (bool(host) and urlsplit(origin).netloc == host)
    except ValueError:
        return False
