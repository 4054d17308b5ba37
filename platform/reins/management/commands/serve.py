import logging
from argparse import ArgumentParser
from typing import Any

from channels.layers import get_channel_layer
from django.conf import settings

from reins.environment import data_folder_errors
from reins.server.listening import add_address_flags, listen, url_of
from reins.supervisor import welcome
from reins.supervisor.processes import Child, Supervisor
from requests_app.core import database
from requests_app.management import base
from requests_app.management.engine_flags import add_engine_flags, engine_arguments

log = logging.getLogger(__name__)


class Command(base.Command):
    help = "Migrate, then run and supervise one web process and one engine."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_address_flags(parser)
        add_engine_flags(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        listener = listen(options["host"], options["port"])
        log.info("Keeping records in %s", database.describe())
        get_channel_layer()  # it fails here, with a clear message, if the data folder cannot store its sockets
        with data_folder_errors(f"lock a file in {settings.REINS_DATA_DIR}"):
            base.migrate(then=welcome.create_first_credentials)
        web = Child("web", [f"--socket={listener.fileno()}"], sockets=[listener])
        engine = Child("engine", engine_arguments(options))
        url = url_of(listener) + settings.REINS_PATH_PREFIX
        with Supervisor(web, engine) as supervisor:
            supervisor.run(until=lambda: engine.is_ready and welcome.show_if_ready(url, engine.public_id))
            supervisor.run()
