import logging
import socket
from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management import CommandError

from reins import welcome
from reins.listening import add_address_flags, listen, url_of
from reins.supervisor import ChildExitedError, Supervisor
from requests_app.management import base
from requests_app.management.engine_flags import add_engine_flags, engine_arguments
from requests_app.models import Process

log = logging.getLogger(__name__)


class Command(base.Command):
    help = "Migrate, then run and supervise one web process and one engine."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_address_flags(parser)
        add_engine_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        listener = listen(options["host"], options["port"])
        log.info("Keeping records in %s", settings.REINS_DATA_DIR)
        base.migrate()
        welcome.create_first_credentials()
        try:
            with Supervisor() as supervisor:
                supervisor.start("web", [f"--socket={listener.fileno()}"], sockets=[listener])
                engine_pid = supervisor.start("engine", engine_arguments(options))
                ready = Process.objects.living().filter(host=socket.gethostname(), pid=engine_pid, state="ready")
                if supervisor.watch(until=ready.exists):
                    welcome.show(url_of(listener), ready.get())
                    supervisor.watch()
        except ChildExitedError as error:
            if error.explained:
                raise SystemExit(1) from error
            raise CommandError(str(error)) from error
