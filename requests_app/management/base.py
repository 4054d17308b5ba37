"""What Reins' commands have in common."""

import fcntl
import zlib
from argparse import ArgumentParser, HelpFormatter
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.management import BaseCommand, CommandError, call_command
from django.db import connection
from django.db.backends.signals import connection_created
from django.db.migrations.executor import MigrationExecutor

from requests_app import database

EXPLAINED_EXIT = 3  # the exit status of a process that has printed the line that says why


class Command(BaseCommand):
    requires_system_checks = []
    suppressed_base_arguments = {
        *("--version", "--verbosity", "--settings", "--pythonpath", "--traceback", "--no-color", "--force-color")
    }

    def create_parser(self, prog_name: str, subcommand: str, **options: Any) -> Any:
        parser: ArgumentParser = super().create_parser(prog_name, subcommand, formatter_class=HelpFormatter, **options)
        parser.allow_abbrev = False  # or every prefix of a flag would become public
        return parser

    def execute(self, *args: Any, **options: Any) -> Any:
        connection_created.connect(database.bound_session)
        return super().execute(*args, **options)


def migrate(then: Callable[[], None] = lambda: None) -> None:
    """Processes that start together take turns at it, and at what follows it."""
    with (settings.REINS_DATA_DIR / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if database.is_postgresql():
            with connection.cursor() as cursor:
                cursor.execute("SET idle_in_transaction_session_timeout = 0")
                cursor.execute("SELECT pg_advisory_lock(%s)", [zlib.crc32(b"reins migrate")])
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        then()
    connection.close()  # that unlocks, and undoes the setting


def require_migrated() -> None:
    executor = MigrationExecutor(connection)
    if executor.migration_plan(executor.loader.graph.leaf_nodes()):
        message = f"The database {database.describe()} needs migrating. Run `reins migrate`."
        raise CommandError(message, returncode=EXPLAINED_EXIT)


def save_user(user: User, refusal: str) -> User:
    """If the user is not valid, the command ends with `refusal` and Django's reasons."""
    try:
        user.full_clean()
    except ValidationError as error:
        raise CommandError(f"{refusal} {' '.join(error.messages)}") from error
    user.save()
    return user
