"""Finds whose share of the server a call uses. This decides only who waits: each view still checks the credentials."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from urllib.parse import unquote

from django.conf import settings
from django.contrib import auth
from django.contrib.auth.models import User
from django.db import DatabaseError
from django.http import HttpRequest, parse_cookie

from requests_app.auth import local, owners
from requests_app.auth.callers import Caller, no_credentials
from requests_app.core import sharing
from requests_app.core.errors import ApiError


@dataclass(frozen=True)
class Owner:
    user: sharing.Owner
    has_login: bool = False

    def account(self, path: str) -> str:
        """Whose share a call to the path draws on. A user's aborts never wait behind that user's other calls."""
        is_urgent = "/abort" in path or path.rstrip("/").endswith(("/cancel", "/pause", "/pause/add", "/revoke"))
        return f"{self.user}{', logged in' * self.has_login}{', urgent' * is_urgent}"


ANONYMOUS = Owner(sharing.ANONYMOUS)
UNKNOWN = Owner("unknown", has_login=True)  # the database could not say


async def identify(scope: local.Scope) -> Owner:
    headers = dict(scope["headers"])
    sharing.owner.set(sharing.ANONYMOUS)
    try:
        if session := _session(headers):
            with suppress(ApiError):
                await owners.identify(f"session {session}", lambda: _logged_in(session))
                return Owner(sharing.owner.get(), has_login=True)
        if secret := _secret(headers):
            with suppress(ApiError):
                await owners.identify(secret, lambda: Caller.with_key(secret))
                return Owner(sharing.owner.get())
        elif local.is_local(scope):
            with suppress(ApiError):
                await owners.identify(local.CREDENTIAL, Caller.local)
                return Owner(sharing.owner.get())
    except DatabaseError:
        return UNKNOWN
    return ANONYMOUS


def _secret(headers: Mapping[bytes, bytes]) -> str:
    if header := headers.get(b"authorization"):
        return header.decode("latin-1").strip().partition(" ")[2].strip()
    if key := headers.get(b"x-api-key"):
        return key.decode("latin-1").strip()
    offered = unquote(headers.get(b"sec-websocket-protocol", b"").decode("latin-1"))
    return offered.partition("bearer.")[2].partition(",")[0].strip()


def _session(headers: Mapping[bytes, bytes]) -> str:
    cookie = headers.get(b"cookie")
    return parse_cookie(cookie.decode("latin-1")).get(settings.SESSION_COOKIE_NAME, "") if cookie else ""


def _logged_in(session: str) -> Caller:
    request = HttpRequest()
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(session)
    # PostgreSQL cannot look for a NUL.
    if session.isprintable() and (user := request.session.get(auth.SESSION_KEY)):
        return Caller(User(pk=int(user)))
    raise no_credentials()
