import logging
import socket
from argparse import SUPPRESS, ArgumentParser
from typing import Any

from reins.listening import add_address_flags, listen, url_of
from requests_app.management import base

log = logging.getLogger(__name__)


class Command(base.Command):
    help = "Run one web process: the API, the websocket and the admin."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_address_flags(parser)
        parser.add_argument("--socket", type=int, help=SUPPRESS)  # `serve` opens the socket, and passes it down

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_migrated()
        if options["socket"] is None:
            listener = listen(options["host"], options["port"])
            log.info("Listening on %s", url_of(listener))
        else:
            listener = socket.socket(fileno=options["socket"])

        from reins.server import WebServer  # importing Daphne installs its reactor

        WebServer(listener).run()
