"""What Reins' commands have in common."""

import fcntl
import getpass
import os
import re
import zlib
from argparse import Action, ArgumentParser, ArgumentTypeError, HelpFormatter, Namespace
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, call_command
from django.core.management.base import DjangoHelpFormatter
from django.db import connection
from django.db.backends.signals import connection_created
from django.db.migrations.executor import MigrationExecutor

from requests_app.auth.callers import Actor
from requests_app.core import database, limits
from requests_app.core.errors import ApiError, too_long
from requests_app.models import Request

EXPLAINED_EXIT = 3  # the exit status of a process that has already printed why it failed
MIGRATION_LOCK = "reins migrate"  # the name of an advisory lock
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


class Command(BaseCommand):
    requires_system_checks = []
    suppressed_base_arguments = DjangoHelpFormatter.show_last

    def create_parser(self, prog_name: str, subcommand: str, **options: Any) -> Any:
        parser: ArgumentParser = super().create_parser(prog_name, subcommand, formatter_class=HelpFormatter, **options)
        parser.allow_abbrev = False  # Otherwise every prefix of a flag would become part of the public interface.
        return parser

    def execute(self, *args: Any, **options: Any) -> Any:
        connection_created.connect(database.bound_session)
        try:
            return super().execute(*args, **options)
        except ApiError as error:
            raise CommandError(error.message) from None


class StoreOnce(Action):
    """Refuses a flag that is given twice, where argparse would silently keep the second value."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} may be given only once")
        if isinstance(value, str) and not (value and value.isprintable()):
            parser.error(f"{flag} must be a name, not {value!r}")
        setattr(namespace, self.dest, value)


def add_note_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--note", default="", help="the reason, for the audit trail")


def shell_actor(note: str = "") -> Actor:
    if len(note) > limits.NOTE_LENGTH:
        raise too_long("--note", note, limits.NOTE_LENGTH)
    try:
        name = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container may run under a user id that has no name.
        name = f"uid {os.getuid()}"
    return Actor(name, Request.Via.CLI, note)


def migrate(then: Callable[[], None] = lambda: None, before_changes: Callable[[], None] = lambda: None) -> None:
    """Migrates the database and then calls `then`, under a lock, because several processes may start together.

    `before_changes` is called only if there is something to migrate, and may raise to prevent that.
    """
    with (settings.REINS_DATA_DIR / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if database.is_postgresql():
            with connection.cursor() as cursor:
                cursor.execute("SET idle_in_transaction_session_timeout = 0")
                cursor.execute("SELECT pg_advisory_lock(%s)", [zlib.crc32(MIGRATION_LOCK.encode())])
        _require_not_newer(executor := MigrationExecutor(connection))
        if executor.migration_plan(executor.loader.graph.leaf_nodes()):
            before_changes()
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        then()
    connection.close()  # This releases the advisory lock and resets the timeout.


def migrate_if_new() -> None:
    """For a command that may be the first to be run. It never upgrades a database."""
    if not connection.introspection.table_names():
        migrate()
    require_migrated()


def require_migrated() -> None:
    """A process runs only on its own schema, so no code has to allow for another release's rows or processes."""
    _require_not_newer(executor := MigrationExecutor(connection))
    if executor.migration_plan(executor.loader.graph.leaf_nodes()):
        message = f"The database {database.describe()} needs migrating. Run `reins migrate`."
        raise CommandError(message, returncode=EXPLAINED_EXIT)


def _require_not_newer(executor: MigrationExecutor) -> None:
    unknown = executor.loader.applied_migrations.keys() - executor.loader.disk_migrations.keys()
    if names := sorted(name for app, name in unknown if app == "requests_app"):
        message = f"The database {database.describe()} has been migrated by a later release of Reins, to {names[-1]}."
        raise CommandError(f"{message} Install that release, or restore a backup.", returncode=EXPLAINED_EXIT)


def duration(text: str, needs_unit: bool = False) -> timedelta:
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd]?)", text)
    seconds = float(found[1]) * _UNITS[found[2]] if found else -1
    if not 0 <= seconds <= limits.AGE_SECONDS or (found and needs_unit and seconds and not found[2]):
        raise ArgumentTypeError(f"must be a time of up to 100 years, such as 90s, 15m, 12h or 30d, not {text!r}")
    return timedelta(seconds=seconds)
