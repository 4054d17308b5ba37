"""The socket that a web process listens on: its flags, its options and its URL."""

import math
import os
import socket
from argparse import ArgumentParser, ArgumentTypeError

from django.conf import settings
from django.core.management import CommandError


def add_address_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes any free port (default: %(default)s)")


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or "0.0.0.0", port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        lookup_failed = isinstance(error, (socket.gaierror, UnicodeError))
        cause = "it is not an address of this machine" if lookup_failed else os.strerror(getattr(error, "errno", 0))
        raise CommandError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from error
    # Connections inherit these options. Keepalives find a client that vanished while it waited for a plain reply.
    seconds = min(math.ceil(settings.REINS_PING_SECONDS), 32767)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": seconds, "TCP_KEEPALIVE": seconds}  # Linux has the first name, and macOS the second
    options |= {"TCP_KEEPINTVL": math.ceil(seconds / 4), "TCP_KEEPCNT": 4, "TCP_NODELAY": 1, "TCP_NOTSENT_LOWAT": 2**17}
    for name in options.keys() & dir(socket):
        listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f"must be a number from 0 to 65535, not {text!r}")
    return int(text)
