"""The pages that check a password. Both are behind the throttle, which counts by browser and by address."""

import ipaddress
import secrets
from collections.abc import Callable
from datetime import timedelta

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.forms import PasswordChangeForm
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters

from requests_app.accounts.pages import own_caller, refuse, render, signed_in
from requests_app.auth import throttle
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer
from requests_app.operations import accounts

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
        try:
            attempt = _begin(http, name, browser)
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


@never_cache
@sensitive_post_parameters()
@signed_in
def change(http: HttpRequest) -> HttpResponse:
    """Where every user changes their own password."""
    caller, title = own_caller(http), "Change your password"
    if not (user := caller.user).has_usable_password():
        return refuse(http, ApiError("invalid_value", "Your account has no password. An operator can set one."), title)
    form = PasswordChangeForm(user, http.POST if http.method == "POST" else None, label_suffix="")
    if form.is_bound:
        try:
            # A session counts as a known browser, so failures elsewhere cannot keep its user from a new password.
            attempt = _begin(http, user.get_username(), http.session.session_key)
        except ApiError as error:
            return refuse(http, error, title)
        if not form.has_error("old_password"):
            writer.submit(throttle.succeed, attempt).result()
    if not form.is_valid():
        return render(http, "password", 400 if form.errors else 200, title=title, form=form)
    writer.submit(accounts.save_password, form.save(commit=False), caller.as_actor()).result()
    update_session_auth_hash(http, user)
    messages.success(http, "Your password was changed, and your other browsers are signed out.")
    return redirect("account")


def _begin(http: HttpRequest, name: str, browser: str | None) -> throttle.Attempt:
    attempt = throttle.Attempt(name, client_address(http), browser)
    throttle.require_allowed(attempt)  # This only reads, so a flood that is refused delays no write.
    writer.submit(throttle.begin, attempt).result()
    return attempt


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
