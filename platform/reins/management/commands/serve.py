import logging
import socket
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from channels.layers import get_channel_layer
from django.conf import settings
from django.core.management import CommandError
from django.db import connection

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from reins.environment import data_folder_errors
from reins.server import balancing
from reins.server.listening import add_address_flags, listen, url_of
from reins.supervisor import config, web_count, welcome
from reins.supervisor.children import AssignedEngine, Child, Engine, WarmParent
from reins.supervisor.hangups import Hangups
from reins.supervisor.processes import Supervisor
from reins.supervisor.reload_requests import ReloadListener
from reins.supervisor.reloading import Reloader
from requests_app.core import database
from requests_app.management import base
from requests_app.management.engine_flags import add_engine_flags, engine_arguments, engine_options, given_flags
from requests_app.operations import accounts

log = logging.getLogger(__name__)


class Command(base.Command):
    help = "Migrate, then run and supervise web processes, and an engine for each model."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_address_flags(parser)
        parser.add_argument(
            "--web-processes",
            type=_web_processes,
            metavar="N",
            help="how many serve clients, on the one address (default: by the cores that the engines leave)",
        )
        parser.add_argument("--config", type=Path, metavar="FILE", help="several models, in place of the flags below")
        add_engine_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        hangups, warm_parent = Hangups(), WarmParent()
        path = options["config"] and options["config"].expanduser().absolute()
        engines, models = _configured(path, options, warm_parent) if path else _from_flags(options, warm_parent)
        listener = listen(options["host"], options["port"])
        log.info("Keeping records in %s", database.describe())
        get_channel_layer()  # it fails here, with a clear message, if the data folder cannot store its sockets
        with ReloadListener(hangups) as requests:  # a reload that comes while this process migrates waits in it
            if any(each.warm_parent for each in engines):
                warm_parent.start()  # it imports while this process migrates
            with data_folder_errors(f"lock a file in {settings.REINS_DATA_DIR}"):
                base.migrate(then=welcome.create_first_credentials)
            accounts.create_local_user(base.shell_actor())  # so that a bad name stops this, and not each web process
            webs = _webs(listener, web_count.choose(options["web_processes"], models))
            connection.close()
            greeting = welcome.Welcome(url_of(listener) + settings.REINS_PATH_PREFIX, webs)
            with Supervisor(listener, webs, engines) as supervisor:
                reloader = Reloader(path, requests, supervisor, warm_parent)
                reloader.start()

                def is_over() -> bool:
                    if not reloader.is_busy:
                        greeting.show_if_ready(supervisor.engines)
                    return hangups.has_terminal_closed()

                supervisor.run(until=is_over)


def _from_flags(options: dict[str, Any], warm_parent: WarmParent) -> tuple[list[Engine], list[EngineOptions]]:
    try:
        model = engine_options(options)
    except ModelError as error:
        raise CommandError(str(error)) from None
    return [Engine(model.name, engine_arguments(options), warm_parent.if_useful_to(model))], [model]


def _configured(
    path: Path, options: dict[str, Any], warm_parent: WarmParent
) -> tuple[list[Engine], list[EngineOptions]]:
    if flags := given_flags(options):
        raise CommandError(
            f"--{flags[0].replace('_', '-')} cannot be used with --config. Set `{flags[0]}` in the file."
        )
    try:
        entries = config.read(path)
    except config.ConfigError as error:
        raise CommandError(str(error)) from None
    return [AssignedEngine(each, warm_parent) for each in entries], [each.options for each in entries]


def _webs(listener: socket.socket, count: int) -> list[Child]:
    flag = f"--socket={listener.fileno()}"
    if count == 1:
        return [Child("web", [flag], [listener.fileno()])]
    log.info("Starting %d web processes", count)
    table = balancing.new_table(count)
    return [
        Child("web", [flag, "--balance", str(table), str(slot)], [listener.fileno(), table]) for slot in range(count)
    ]


def _web_processes(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= web_count.MOST:
        raise ArgumentTypeError(f"must be a number from 1 to {web_count.MOST}, not {text!r}")
    return int(text)
