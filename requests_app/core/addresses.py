"""The rule for where Reins connects at a user's word, which keeps users from reaching the server's own network."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from django.conf import settings

from requests_app.core import limits

# The settings that list the private networks which are allowed for each purpose.
WEBHOOKS, IMAGES = "REINS_WEBHOOK_NETWORKS", "REINS_IMAGE_NETWORKS"
RULE = "must be a public address, or one in a network that an operator has listed in {}"
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")


def is_allowed(text: str, setting: str = WEBHOOKS) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):  # Some of these are only a way to write an IPv4 address.
        translated = IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in ip_network(network) for network in getattr(settings, setting)):
        return True
    return address.is_global and not address.is_multicast and (address.version == 4 or address in _GLOBAL_UNICAST)


def check_url(url: str) -> str:
    """Raises ValueError if the URL may not be called.

    A name's addresses can change, so they are checked at each connection instead.
    """
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.port != 0 and (parts.hostname or "").encode("idna")
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url or "\\" in url or len(url) > limits.URL_LENGTH:
        raise ValueError(f"must be an http or https URL of up to {limits.URL_LENGTH} characters")
    host = (parts.hostname or "").removesuffix(".")
    with suppress(socket.gaierror):  # the host is a name, and not an address
        host = "127.0.0.1" if f".{host}".endswith(".localhost") else host
        if not is_allowed(str(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])):
            raise ValueError(RULE.format(WEBHOOKS))
    return url
