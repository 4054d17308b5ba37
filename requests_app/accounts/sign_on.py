"""The two pages of single sign-on: one sends the browser to the provider, and the other takes it back.

What they share waits in a signed cookie. So any web process can finish a sign-on, and starting one writes nothing.
The state ties the way back to this browser, the nonce ties the ID token to it, and PKCE makes a stolen code useless.
"""

import hashlib
import json

from django.conf import settings
from django.contrib import admin, auth
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET

from requests_app.accounts import provider
from requests_app.accounts.pages import refuse
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import writer
from requests_app.operations import identities

BACKEND = "requests_app.permissions.PermissionBackend"
PENDING_SECONDS = 900  # how long a person may take at the provider
NEXT_LENGTH = 1000  # A longer path would not fit in the cookie.
FAILED = "Single sign-on failed"


@never_cache
@require_GET
def start(http: HttpRequest) -> HttpResponse:
    callback_path = reverse("sign-on-callback")
    redirect_uri = settings.REINS_OIDC_REDIRECT_URI or http.build_absolute_uri(callback_path)
    try:
        begun = provider.begin(redirect_uri)
    except ApiError as error:
        return refuse(http, error, FAILED)
    wanted = http.GET.get("next", "")
    is_ours = wanted.startswith("/") and url_has_allowed_host_and_scheme(wanted, allowed_hosts=None)
    is_plain = wanted.isascii() and wanted.isprintable() and len(wanted) <= NEXT_LENGTH
    pending = [redirect_uri, begun["code_verifier"], begun["nonce"], wanted if is_ours and is_plain else ""]
    response = HttpResponseRedirect(begun["url"])
    response.set_signed_cookie(
        _cookie(begun["state"]),
        json.dumps(pending).encode().hex(),
        max_age=PENDING_SECONDS,
        path=callback_path,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Lax",
    )
    return response


@never_cache
@require_GET
def callback(http: HttpRequest) -> HttpResponse:
    cookie = _cookie(http.GET.get("state", ""))
    response: HttpResponse
    try:
        response = HttpResponseRedirect(_sign_in(http, http.get_signed_cookie(cookie, None, max_age=PENDING_SECONDS)))
    except ApiError as error:
        response = refuse(http, error, FAILED)
    response.delete_cookie(cookie, path=http.path, samesite="Lax")
    return response


def _sign_in(http: HttpRequest, pending: str | None) -> str:
    """Returns the path to go on to."""
    # The reason is shown only with the cookie, or any link could put its own words on this page.
    if pending is None and "error" in http.GET:
        raise ApiError("permission_denied", "The identity provider did not sign you in.")
    if pending is None:
        message = "This sign-on was not started in this browser, has been used, or has taken too long. Start again."
        raise ApiError("invalid_value", message)
    if "error" in http.GET or not http.GET.get("code"):
        reason = http.GET.get("error_description") or http.GET.get("error") or "it sent no code"
        raise ApiError("permission_denied", f"The identity provider did not sign you in: {quoted(reason)}.")
    redirect_uri, code_verifier, nonce, wanted = json.loads(bytes.fromhex(pending))
    person = provider.finish(http.GET["code"], redirect_uri, code_verifier, nonce)
    if (user := writer.submit(identities.sign_in, person).result()) is None:
        raise ApiError("permission_denied", "You are in none of the groups that may use this server.")
    if not user.is_active:
        raise ApiError("permission_denied", f"The user {user} is disabled. An operator can enable them.")
    auth.login(http, user, BACKEND)
    http.session.set_expiry(settings.REINS_OIDC_SESSION_SECONDS)
    console = reverse("admin:index")
    if admin.site.has_permission(http):
        return wanted or console
    return wanted if wanted and not wanted.startswith(console) else reverse("account")


def _cookie(state: str) -> str:
    """The signature covers the cookie's name. So a valid cookie proves that this browser was given this state."""
    return f"reins_sign_on_{hashlib.sha256(state.encode(errors='replace')).hexdigest()[:32]}"
