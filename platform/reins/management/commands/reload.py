from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management import CommandError

from reins.environment import data_folder_errors
from reins.supervisor import reload_requests
from requests_app.management import base


class Command(base.Command):
    help = "Have the running `reins serve` apply its changed config file, and wait until it has."

    def add_arguments(self, parser: ArgumentParser) -> None:
        base.add_note_flag(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        actor, endings = base.shell_actor(options["note"]), []
        with data_folder_errors(f"use the sockets in {reload_requests.FOLDER}"):
            for server in reload_requests.connections():
                for message in reload_requests.ask(server, actor):
                    if "line" in message:
                        self.stdout.write(message["line"])
                        self.stdout.flush()
                    else:
                        endings.append(message)
        if not endings:
            raise CommandError(
                f"No `reins serve` is running with the data folder {settings.REINS_DATA_DIR}. Set REINS_DATA_DIR if "
                "it has another. `reins web` and `reins engine` read no config file: restart an engine to change it."
            )
        # Beside a server that has a config file, one that has none is not meant.
        meant = [each for each in endings if each["has_config"]] or endings[:1]
        if errors := [each["error"] for each in meant if each["error"]]:
            raise CommandError("\n".join(errors))
