import logging
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from channels.layers import get_channel_layer
from django.conf import settings
from django.core.management import CommandError

from reins.environment import data_folder_errors
from reins.server.listening import add_address_flags, listen, url_of
from reins.supervisor import config, welcome
from reins.supervisor.processes import AssignedEngine, Child, Supervisor
from requests_app.core import database
from requests_app.management import base
from requests_app.management.engine_flags import add_engine_flags, engine_arguments, given_flags

log = logging.getLogger(__name__)


class Command(base.Command):
    help = "Migrate, then run and supervise one web process and an engine for each model."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_address_flags(parser)
        parser.add_argument("--config", type=Path, metavar="FILE", help="several models, in place of the flags below")
        add_engine_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        engines = _configured(options) if options["config"] else [Child("engine", engine_arguments(options))]
        listener = listen(options["host"], options["port"])
        log.info("Keeping records in %s", database.describe())
        get_channel_layer()  # it fails here, with a clear message, if the data folder cannot store its sockets
        with data_folder_errors(f"lock a file in {settings.REINS_DATA_DIR}"):
            base.migrate(then=welcome.create_first_credentials)
        web = Child("web", [f"--socket={listener.fileno()}"], sockets=[listener])
        url = url_of(listener) + settings.REINS_PATH_PREFIX
        with Supervisor(web, *engines) as supervisor:
            supervisor.run(until=welcome.Welcome(url, web, engines).show_if_ready)
            supervisor.run()


def _configured(options: dict[str, Any]) -> list[Child]:
    if flags := given_flags(options):
        raise CommandError(
            f"--{flags[0].replace('_', '-')} cannot be used with --config. Set `{flags[0]}` in the file."
        )
    try:
        engines = config.read(options["config"].expanduser())
    except config.ConfigError as error:
        raise CommandError(str(error)) from None
    return [AssignedEngine(each.options.name, each.arguments, each.assignment, each.variables) for each in engines]
