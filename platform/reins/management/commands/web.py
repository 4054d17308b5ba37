import logging
import os
import resource
import socket
from argparse import SUPPRESS, ArgumentParser
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.db import connection

from reins.server.listening import add_address_flags, listen, url_of
from requests_app.core import database
from requests_app.management import base
from requests_app.models import Secret

log = logging.getLogger(__name__)


class Command(base.Command):
    help = "Run one web process: the API, the websocket and the admin."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_address_flags(parser)
        parser.add_argument("--socket", type=int, help=SUPPRESS)  # `serve` opens the socket, and passes it down

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        _share_secret_key()
        connection.close()
        _allow_many_clients()
        if options["socket"] is None:
            listener = listen(options["host"], options["port"])
            log.info("Listening on %s", url_of(listener))
        else:
            listener = socket.socket(fileno=options["socket"])

        from reins.server.web_server import WebServer  # importing Daphne installs its reactor

        WebServer(listener).run()


def _share_secret_key() -> None:
    """Machines with no shared disk each generate a key. All take the first one's, so a login works on any of them."""
    if database.is_postgresql() and not os.environ.get("REINS_SECRET_KEY"):
        settings.SECRET_KEY = Secret.objects.get_or_create({"value": settings.SECRET_KEY}, name="secret key")[0].value


def _allow_many_clients() -> None:
    """Each takes a file descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
