import logging
from argparse import ArgumentParser
from contextlib import suppress
from typing import Any

from django.db import DatabaseError, connection

from reins.server.listening import add_address_flags, listen, url_of
from reins.supervisor import welcome
from reins.supervisor.processes import CannotStartError, Post, Supervisor
from requests_app.core import database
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
        log.info("Keeping records in %s", database.describe())
        base.migrate(then=welcome.create_first_credentials)
        try:
            with Supervisor() as supervisor:
                supervisor.add("web", [f"--socket={listener.fileno()}"], sockets=[listener])
                engine = supervisor.add("engine", engine_arguments(options))
                if supervisor.watch(until=lambda: _welcomed(url_of(listener), engine)):
                    supervisor.watch()
        except CannotStartError as error:
            raise SystemExit(1) from error


def _welcomed(url: str, engine: Post) -> bool:
    if engine.child and engine.child.ready_at:
        ready = Process.objects.filter(public_id=engine.child.public_id, state=Process.State.READY)
        row = None
        with suppress(DatabaseError):
            row = ready.select_related("revision").first()
        connection.close()
        if row:
            welcome.show(url, row)
            return True
    return False
