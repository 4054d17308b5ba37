"""Puts the login form behind the throttle, and works out which browser and address an attempt comes from."""

import ipaddress
import secrets
from collections.abc import Callable
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache

from requests_app.accounts.pages import refuse
from requests_app.auth import throttle
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer

BROWSER_REMEMBERED = timedelta(days=365)
NAME_LENGTH = 1000  # It is far more than a user's name may have. Normalizing a longer text would be slow.

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def throttled(login: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    @never_cache
    def view(http: HttpRequest) -> HttpResponse:
        if http.method != "POST":
            return login(http)
        # The form reads the name in the same way, so no other spelling reaches the same user.
        name = User.normalize_username(http.POST.get("username", "").strip()[:NAME_LENGTH])
        cookie = f"reins_browser_{throttle.digest(name)[:16]}"  # Its signature covers its name, and so the user's.
        browser = http.get_signed_cookie(cookie, None, max_age=BROWSER_REMEMBERED)
        attempt = throttle.Attempt(name, client_address(http), browser)
        try:
            throttle.require_allowed(attempt)  # This only reads, so a flood that is refused delays no write.
            writer.submit(throttle.begin, attempt).result()
        except ApiError as error:
            return refuse(http, error, "Sign-in is blocked for now")
        before = http.user
        response = login(http)
        if http.user is not before:
            writer.submit(throttle.succeed, attempt).result()
            response.set_signed_cookie(
                cookie,
                browser or secrets.token_urlsafe(16),
                max_age=BROWSER_REMEMBERED,
                path=http.path,
                secure=settings.SESSION_COOKIE_SECURE,
                httponly=True,
                samesite="Strict",
            )
        return response

    return view


def client_address(http: HttpRequest) -> str | None:
    """The client's address, or its /64 network in IPv6. It is None if all that is known is a proxy's address.

    Each proxy appends its own client to X-Forwarded-For. So the header is read from its end, and only as far as trusted
    proxies wrote it.
    """
    proxies = [ipaddress.ip_network(network) for network in settings.REINS_TRUSTED_PROXIES]
    if settings.REINS_HTTPS and not proxies:
        return None
    hops = [*http.headers.get("X-Forwarded-For", "").split(","), http.META.get("REMOTE_ADDR", "")]
    for address in map(_parse, reversed(hops)):
        if address is None or not any(address in network for network in proxies):
            break
    else:
        return None
    if address is None or address.is_loopback:
        return None
    return str(address if address.version == 4 else ipaddress.IPv6Network((int(address), 64), strict=False))


def _parse(text: str) -> Address | None:
    try:
        address = ipaddress.ip_address(text.strip())
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
