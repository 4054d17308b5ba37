"""Which calls count as REINS_LOCAL_USER's: those that a program on this machine sends straight to the server.

A browser and a proxy connect from loopback too, but on someone else's behalf, so any sign of either rules a call out.
"""

import secrets
from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from typing import Any

from django.conf import settings
from django.http.request import split_domain_port

Scope = Mapping[str, Any]  # an ASGI scope, of which `client`, `server`, `http_version` and `headers` are read

# It stands for a local call where shares are kept by credential. It is random, so that no other call can present it.
CREDENTIAL = secrets.token_hex(16)

# Not all of 127.0.0.0/8: a program gets one of these by itself, and a service mesh's proxy chooses 127.0.0.6.
_PEERS = ("127.0.0.1", "::1")
_HOSTS = ("localhost", "127.0.0.1", "[::1]")
# Each matches the start of a header's name.
_FROM_BROWSERS = (b"origin", b"referer", b"cookie", b"sec-fetch-", b"sec-ch-", b"sec-purpose", b"ping-")
_FROM_PROXIES = (
    *(b"forwarded", b"via", b"x-forwarded", b"x-real-ip", b"x-original-", b"x-client-ip", b"true-client-ip"),
    *(b"proxy-", b"cdn-loop", b"cf-connecting-ip", b"x-envoy-", b"tailscale-"),
)
# Node's `fetch` sends this one alone. A browser sends Sec-Fetch-Site beside it.
_FROM_NODE = (b"sec-fetch-mode", b"cors")


def is_local(scope: Scope) -> bool:
    """The caller must have found that the call has no key, since a wrong key is never passed over."""
    return bool(settings.REINS_LOCAL_USER) and _is_from_loopback(scope) and not _obstacle(scope)


def explain(scope: Scope) -> str:
    """A sentence on why a call from this machine is not local. Other machines learn nothing of the setting."""
    if settings.REINS_LOCAL_USER and _is_from_loopback(scope) and (obstacle := _obstacle(scope)):
        return f" This call does not count as local, because {obstacle}."
    return ""


def _is_from_loopback(scope: Scope) -> bool:
    return (client := scope.get("client")) is not None and client[0] in _PEERS


def _obstacle(scope: Scope) -> str | None:
    peer, headers = ip_address(scope["client"][0]), dict(scope["headers"])
    if settings.REINS_HTTPS:
        return "REINS_HTTPS says that calls come through a proxy"
    if any(peer in ip_network(network) for network in settings.REINS_TRUSTED_PROXIES):
        return f"REINS_TRUSTED_PROXIES says that {peer} is a proxy"
    for name, value in headers.items():
        if name.startswith(_FROM_PROXIES):
            return "it has a header that proxies add"
        if name.startswith(_FROM_BROWSERS) and (name, value) != _FROM_NODE:
            return "it has a header that browsers add, such as Origin"
    # An old browser sends none of those with a form or an image, but a page cannot change what it calls itself.
    if headers.get(b"user-agent", b"").startswith(b"Mozilla/"):
        return "its User-Agent is a browser's"
    if scope.get("http_version") == "1.0":
        return "it uses HTTP/1.0, as nginx does"
    # A page whose name has been pointed at 127.0.0.1 still sends that name, and a tunnel's client sends its own port.
    host, port = split_domain_port(headers.get(b"host", b"").decode("latin-1"))
    if host not in _HOSTS or (port or "80") != str(scope["server"][1]):
        return "its Host is not localhost, 127.0.0.1 or [::1], with the port that Reins listens on"
    return None
