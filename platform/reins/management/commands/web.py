import ctypes
import logging
import resource
import socket
import sys
from argparse import SUPPRESS, ArgumentParser
from contextlib import suppress
from typing import Any

from channels.layers import get_channel_layer
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import OperationalError, connection

from reins import secret_key
from reins.server.balancing import Balancer
from reins.server.listening import add_address_flags, listen, url_of
from requests_app.management import base
from requests_app.operations import accounts
from requests_app.reporting import tracing

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

log = logging.getLogger(__name__)


class Command(base.Command):
    help = "Run one web process: the API, the websocket and the admin."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_address_flags(parser)
        parser.add_argument("--socket", type=int, help=SUPPRESS)  # `serve` opens the socket, and passes it down
        parser.add_argument("--balance", type=int, nargs=2, help=SUPPRESS)  # and these, the arguments of a Balancer

    def handle(self, *args: Any, **options: Any) -> None:
        _raise_open_file_limit()
        _return_large_blocks()
        tracing.start()
        is_supervised = options["socket"] is not None
        if not is_supervised:
            _prepare()
            connection.close()
            listener = listen(options["host"], options["port"])
            log.info("Listening on %s", url_of(listener))
        else:
            listener = socket.socket(fileno=options["socket"])

        from reins.server.web_server import WebServer  # importing Daphne installs its reactor

        balancer = Balancer(*options["balance"]) if options["balance"] else None
        # The supervisor keeps the socket open, so if this process exited, its clients would wait with no answer.
        WebServer(listener, _prepare_again if is_supervised else lambda: None, balancer).run()


def _prepare() -> None:
    base.require_migrated()
    get_channel_layer()  # it fails here, with a clear message, if the data folder cannot store its sockets
    settings.SECRET_KEY = secret_key.share()
    accounts.create_local_user(base.shell_actor())


def _prepare_again() -> None:
    """The supervisor has found the data folder usable and has migrated, so what fails now may pass, as a full disk."""
    try:
        _prepare()
    except ImproperlyConfigured as error:
        raise OperationalError(
            f"the data folder cannot be written ({getattr(error.__cause__, 'strerror', '')})"
        ) from None
    except CommandError:
        raise OperationalError("it needs migrating") from None


def _raise_open_file_limit() -> None:
    """Each client takes a file descriptor, and the usual soft limit is 1,024 on Linux and 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (max(soft, 10_240), hard):  # macOS may refuse its own hard limit, and then the first one stays
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def _return_large_blocks() -> None:
    """By default glibc keeps freed blocks of up to 32 MiB, for each thread, so large bodies would add up."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**22)
