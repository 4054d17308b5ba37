"""An HTTP client for URLs that users give. Every connection that it makes obeys the rule in `addresses`."""

import socket
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from requests_app.core import addresses
from requests_app.core.errors import first_line
from requests_app.core.threads import Threads

_lookups = Threads("names", 16, per_owner=2)


class _Resolver(AbstractResolver):
    """Users share its threads fairly. aiohttp's own would let one slow name server hold all of the event loop's."""

    async def resolve(self, host: str, port: int = 0, family: Any = socket.AF_INET) -> list[ResolveResult]:
        found = await _lookups.run_unchecked(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(hostname=host, host=str(address[0]), port=port, family=kind, proto=protocol, flags=flags)
            for kind, _, protocol, _, address in found
        ]

    async def close(self) -> None:
        pass


def new_session(setting: str, seconds: float | None, headers: dict[str, str]) -> aiohttp.ClientSession:
    """`setting` lists the private networks that it may reach."""

    def checked_socket(target: Any) -> socket.socket:
        """aiohttp calls this with the very address that it is about to connect to, however the URL named it."""
        family, kind, protocol, _, address = target
        if not addresses.is_allowed(address[0], setting):
            raise PermissionError(0, f"The address {addresses.RULE.format(setting)}")
        return socket.socket(family, kind, protocol)

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, resolver=_Resolver(), socket_factory=checked_socket),
        timeout=aiohttp.ClientTimeout(seconds),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        # Via says that the call is on another's behalf, so a URL that leads back to Reins is not REINS_LOCAL_USER's.
        headers={"User-Agent": "reins", "Via": "1.1 reins"} | headers,
    )


def cause_of(error: aiohttp.ClientConnectorError) -> str:
    return (getattr(error.os_error, "strerror", None) or first_line(error.os_error))[:300]
