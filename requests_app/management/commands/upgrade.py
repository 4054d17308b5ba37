import logging
import time
from argparse import ArgumentParser
from datetime import timedelta
from typing import Any

from django.core.management import CommandError
from django.db import connection

from requests_app.core import database
from requests_app.lifecycle.heartbeat import BEAT_SECONDS
from requests_app.management import base
from requests_app.models import Process

log = logging.getLogger(__name__)


class Command(base.Command):
    help = "Migrate the database, unless there is something to migrate and a web process or an engine is running."

    def add_arguments(self, parser: ArgumentParser) -> None:
        meaning = "how long to wait for the processes to stop, as in 90s (default: not at all)"
        parser.add_argument("--wait", type=base.duration, default=timedelta(), metavar="TIME", help=meaning)

    def handle(self, *args: Any, **options: Any) -> None:
        base.migrate(before_changes=lambda: _require_stopped(options["wait"]))
        self.stdout.write(f"The database {database.describe()} is up to date.")


def _require_stopped(patience: timedelta) -> None:
    deadline = time.monotonic() + patience.total_seconds()
    if patience and (running := _running()):
        log.info("The database needs migrating. Waiting for these to stop: %s", running)
    while running := _running():
        if time.monotonic() >= deadline:
            raise CommandError(
                f"The database needs migrating, but these still use it: {running}. Nothing has been changed. "
                "Stop every process, and try again."
            )
        time.sleep(BEAT_SECONDS)


def _running() -> str:
    """The schema is an earlier release's, so this reads only columns that every release has."""
    if Process._meta.db_table not in connection.introspection.table_names():
        return ""
    living = Process.objects.living().order_by("pk").values_list("public_id", "host")
    return ", ".join(f"{name} on {host}" for name, host in living)
