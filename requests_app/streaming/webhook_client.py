"""Sends one signed event, in the form that Standard Webhooks specifies."""

import base64
import hmac
import socket
import time
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from requests_app.core import addresses
from requests_app.core.errors import first_line
from requests_app.core.threads import Threads
from requests_app.models import Delivery, Webhook
from requests_app.models.fields import compact_json
from requests_app.operations.webhooks import SECRET_PREFIX

TIMEOUT_SECONDS = 10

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


def _checked_socket(target: Any) -> socket.socket:
    """aiohttp calls this with the very address that it is about to connect to, however the URL named it."""
    family, kind, protocol, _, address = target
    if not addresses.is_allowed(address[0]):
        raise PermissionError(0, f"The address {addresses.RULE}")
    return socket.socket(family, kind, protocol)


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, resolver=_Resolver(), socket_factory=_checked_socket),
        timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        headers={"User-Agent": "reins", "Content-Type": "application/json"},
    )


async def send(session: aiohttp.ClientSession, webhook: Webhook, delivery: Delivery) -> tuple[bool, str]:
    """Returns whether the receiver took the event, and a sentence that says what happened. Its reply is not read."""
    event = {"id": delivery.event_id, "object": "event", "type": delivery.type}
    body = compact_json(event | {"created_at": int(delivery.created_at.timestamp()), "data": delivery.data})
    now, key = int(time.time()), base64.b64decode(webhook.secret.removeprefix(SECRET_PREFIX))
    signature = base64.b64encode(hmac.digest(key, f"{delivery.event_id}.{now}.{body}".encode(), "sha256")).decode()
    headers = {"webhook-id": delivery.event_id, "webhook-timestamp": str(now), "webhook-signature": f"v1,{signature}"}
    try:
        async with session.post(webhook.url, data=body.encode(), headers=headers, allow_redirects=False) as reply:
            redirect = ", and redirects are not followed" * (300 <= reply.status < 400)
            return 200 <= reply.status < 300, f"The receiver answered {reply.status}{redirect}."
    except TimeoutError:
        return False, f"The receiver did not answer within {TIMEOUT_SECONDS} s."
    except aiohttp.ClientConnectorError as error:
        cause = getattr(error.os_error, "strerror", None) or first_line(error.os_error)
        return False, f"Cannot connect: {cause[:300]}."
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return False, f"The call failed with {type(error).__name__}."
